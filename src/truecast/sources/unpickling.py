"""PyTorch's files of weights, read so that nothing in them can run.

A pickle calls whatever it names. Here it can name only what rebuilds a tensor or an ordered dict;
any other name gives an inert stand-in, so a config or an optimiser beside the weights does no harm.
"""

import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zipfile import ZipFile, is_zipfile

import torch

from truecast.errors import UsageError

_ACTING_MODULES = {
    "os",
    "posix",
    "nt",
    "subprocess",
    "sys",
    "runpy",
    "socket",
    "shutil",
    "importlib",
}
_ACTING_BUILTINS = {"eval", "exec", "compile", "open", "__import__"}


class Inert(dict[Any, Any]):
    """Takes any arguments, items and state, and keeps the last two as its own items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __call__(self, *_: Any) -> Inert:
        return Inert()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def append(self, item: Any) -> None:
        self[len(self)] = item


def _rebuild_tensor(rebuild: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    """Drop `requires_grad` and the hooks; keep the dtype and the conjugate and negative bits."""
    return rebuild(*arguments[:4], False, OrderedDict(), *arguments[6:])


_REBUILDERS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": partial(_rebuild_tensor, torch._utils._rebuild_tensor_v2),
    "torch._utils._rebuild_tensor_v3": partial(_rebuild_tensor, torch._utils._rebuild_tensor_v3),
    "torch._utils._rebuild_sparse_tensor": torch._utils._rebuild_sparse_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, dtype, *_: data.to(dtype),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if rebuilder := _REBUILDERS.get(f"{module}.{name}"):
            return partial(rebuilder)  # a fresh object, since a pickle can set attributes on it
        is_builtin = module in ("builtins", "__builtin__")
        if module.split(".")[0] in _ACTING_MODULES or (is_builtin and name in _ACTING_BUILTINS):
            raise UsageError(f"it would run {module}.{name} when loaded; nothing was run")
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == "torch.storage" and name == "UntypedStorage":
            return SimpleNamespace(dtype=torch.uint8)
        return type("Inert", (Inert,), {})


_PICKLE = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **how: _Unpickler(file, **how).load()
)


def is_torchscript(path: Path) -> bool:
    if not is_zipfile(path):
        return False
    with ZipFile(path) as archive:
        return any(name.lower().endswith("constants.pkl") for name in archive.namelist())


def read_pickled_weights(path: Path) -> Any:
    if is_torchscript(path):  # `torch.load` would hand it to TorchScript's own loader
        raise UsageError("it is a TorchScript program; save the model's state_dict() instead")
    can_map = is_zipfile(path) and sys.platform != "win32"
    with torch.sparse.check_sparse_tensor_invariants():  # a bad index would read out of bounds
        return torch.load(path, "cpu", _PICKLE, weights_only=False, mmap=can_map)
