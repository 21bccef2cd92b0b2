"""Reading and replacing the variables of a running function."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from truecast.capture.lessons import Slot
from truecast.capture.rewrites.sizes import always_equal

_DEPTH = 4
_LONGEST = 256
_MODEL = "<model>"
_NUMBER_TYPES: dict[type, torch.dtype] = {
    bool: torch.bool,
    torch.SymBool: torch.bool,
    int: torch.int64,
    torch.SymInt: torch.int64,
    float: torch.float64,
    torch.SymFloat: torch.float64,
}


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.scalar_tensor(value, dtype=_NUMBER_TYPES[type(value)])


def form_of(value: Any) -> Any:
    """What has to stay the same for a value to be carried; None if it cannot be."""
    if isinstance(value, Tensor):
        return value.dtype, value.ndim
    return _NUMBER_TYPES.get(type(value))


def is_same(before: Any, after: Any) -> bool:
    plain = type(before) in (bool, int, float) and type(after) is type(before)
    return before is after or (plain and before == after)


def differing_axes(a: Any, b: Any) -> set[int]:
    sizes = zip(getattr(a, "shape", ()), getattr(b, "shape", ()), strict=True)
    return {axis for axis, (left, right) in enumerate(sizes) if not always_equal(left, right)}


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value[:]))
    is_record = not (callable(value) or isinstance(value, Tensor))
    is_foreign = type(value).__module__.startswith(("torch.", "truecast.", "builtins"))
    return getattr(value, "__dict__", {}) if is_record and not is_foreign else {}


def _walk(slot: Slot, value: Any) -> Iterator[tuple[Slot, Any]]:
    yield slot, value
    members = _members(value)
    if len(slot) < _DEPTH and len(members) <= _LONGEST:
        for key, member in members.items():
            if isinstance(key, str | int) and key not in ("_parameters", "_modules"):
                yield from _walk((*slot, key), member)


def _replaced(container: Any, keys: Slot, value: Any) -> Any:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(container, tuple):
        items = _replaced(list(container), keys, value)
        return getattr(type(container), "_make", tuple)(items)
    members = container if isinstance(container, list) else _members(container)
    members[key] = _replaced(members[key] if rest else None, rest, value)
    return container


class Variables:
    """A frame's locals and the model's attributes, with all that they contain."""

    def __init__(self, frame: FrameType | None, model: nn.Module) -> None:
        self._frame = frame
        self._attributes: dict[Any, Any] = {
            (_MODEL, path): vars(each) for path, each in model.named_modules()
        }

    def read(self) -> dict[Slot, Any]:
        roots: dict[Any, Any] = {**self._frame.f_locals, **self._attributes} if self._frame else {}
        return dict(each for name, value in roots.items() for each in _walk((name,), value))

    def write(self, slot: Slot, value: Any) -> None:
        if slot[0] in self._attributes:
            _replaced(self._attributes[slot[0]], slot[1:], value)
            return
        assert self._frame is not None
        variables = self._frame.f_locals
        variables[slot[0]] = _replaced(variables[slot[0]], slot[1:], value)
