"""Running on the CPU code that names a GPU, as in `.cuda()` or `device="cuda:0"`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_restore_location: Any = torch.serialization.default_restore_location


def _on_cpu(value: Any) -> Any:
    is_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return type(value)("cpu") if is_gpu else value


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.type and "cuda" in (kind := str([*args[1:], None][0])):
            name = kind.rpartition(".")[2].removesuffix("'>")
            return args[0].to(getattr(torch, name).dtype)
        if "autocast" in getattr(func, "__name__", ""):
            return func(*args, **(kwargs or {}))
        placed = {key: _on_cpu(value) for key, value in (kwargs or {}).items()}
        return func(*map(_on_cpu, args), **placed)


@contextmanager
def without_cuda() -> Iterator[None]:
    """Tensors are made, moved and loaded onto the CPU wherever a GPU is asked for."""
    with (
        patch.object(
            torch.serialization,
            "default_restore_location",
            lambda storage, _: _restore_location(storage, "cpu"),
        ),
        _Redirect(),
    ):
        yield


def is_about_cuda(error: BaseException) -> bool:
    return any(word in str(error).lower() for word in ("cuda", "nvidia"))
