"""Leaving the caller's model and PyTorch's global state as they were."""

import operator
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from truecast.capture.devices import Placement, other_tensors
from truecast.quiet import quiet


def _containers(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, dict | list | set | deque):
        yield value
        for each in (value.values() if isinstance(value, dict) else value) if depth else ():
            yield from _containers(each, depth - 1)
    elif depth and hasattr(value, "__dict__") and not (callable(value) or torch.is_tensor(value)):
        yield from _containers(vars(value), depth - 1)


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values in turn, read past any `__getitem__` of its own."""
    return list(chain(*container.items()) if isinstance(container, dict) else container)


class Snapshot:
    """The contents of some dicts and of the containers in them. Nothing is deep-copied."""

    def __init__(self, namespaces: Iterable[Any], depth: int = 2) -> None:
        found = {id(each): each for space in namespaces for each in _containers(space, depth)}
        self._saved = [(each, _contents(each)) for each in found.values()]

    def restore(self) -> None:
        for container, contents in self._saved:
            now = _contents(container)
            if len(now) == len(contents) and all(map(operator.is_, now, contents, strict=True)):
                continue
            container.clear()
            if isinstance(container, dict):
                container.update(zip(contents[::2], contents[1::2], strict=True))
            else:
                (container.update if isinstance(container, set) else container.extend)(contents)

    @classmethod
    def of(cls, model: nn.Module) -> Snapshot:
        return cls(vars(module) for module in nn.Module.modules(model))


def _shared_caches(model: nn.Module) -> Iterator[dict[Any, Any]]:
    """Dicts of tensors that belong to the model's classes or to their files."""
    for kind in {type(module) for module in nn.Module.modules(model)}:
        file = sys.modules.get(kind.__module__)
        if file and not kind.__module__.startswith("torch."):
            for name, value in (*vars(kind).items(), *vars(file).items()):
                is_dict = isinstance(value, dict) and not name.startswith("__")
                if is_dict and all(map(torch.is_tensor, tree_leaves(value))):
                    yield value


class ModelState:
    """A model's attributes, and the values of the tensors in it that are not weights."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = Snapshot.of(model)
        self._caches = Snapshot(_shared_caches(model), depth=0)
        self._values = [(tensor, tensor.detach().clone()) for tensor in other_tensors(model)]

    def restore(self) -> None:
        self._attributes.restore()
        self._caches.restore()
        with torch.no_grad():
            for tensor, value in self._values:
                if tensor.shape != value.shape:
                    tensor.data = value.clone()
                elif not torch.equal(tensor, value):
                    tensor.data.copy_(value)


@contextmanager
def preserved(model: nn.Module, threads: int, seed: int) -> Iterator[None]:
    """Within it PyTorch is quiet, seeded and uncompiled, and the model is in eval mode."""
    with ExitStack() as stack:
        stack.callback(ModelState(model).restore)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(Placement(model, "cpu").in_place())
        backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
        for backend in backends if torch.cuda.is_available() else ():
            stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            backend.allow_tf32 = False
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(quiet())
        torch.set_num_threads(threads)
        torch.default_generator.manual_seed(seed)
        model.eval()
        yield


@contextmanager
def without_autocast(entered: list[str]) -> Iterator[None]:
    """Autocast blocks run in full precision. `entered` collects the devices that they name."""

    def enter(block: Any) -> Any:
        entered.append(block.device)
        return block

    with (
        patch.object(torch.autocast, "__enter__", enter),
        patch.object(torch.autocast, "__exit__", lambda *_: False),
    ):
        yield
