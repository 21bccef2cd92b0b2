"""Builtins, `math` and NumPy in forms that keep sizes and values symbolic.

They stand in for the real ones only in the modules where a trace was seen to need them.
"""

import builtins
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from truecast.capture.arrays import (
    SYMBOLS,
    TracedArray,
    arrays_mixing_with_tensors,
    numpy_function,
    traced_numpy,
)
from truecast.capture.frames import caller
from truecast.capture.iterators import advance_iterator, zip_iterables
from truecast.capture.sequences import Collected, SymbolicSequence, symbolic_range
from truecast.capture.state import Snapshot
from truecast.capture.variables import as_tensor

if TYPE_CHECKING:
    from truecast.capture.trace import Trace

_PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, FakeTensor: Tensor}
_CONSTRUCTORS = {
    "from_numpy": None,
    "Tensor": torch.float32,
    "FloatTensor": torch.float32,
    "LongTensor": torch.int64,
    "BoolTensor": torch.bool,
}
_MATH_BY_TENSOR = ("log", "log2", "log10", "log1p", "exp", "sin", "cos", "tan", "tanh", "atan")


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor | TracedArray) else value


def _is_symbolic(*values: Any) -> bool:
    leaves = tree_leaves(tree_map_only(torch.Size, tuple, values))
    return any(isinstance(each, (Tensor, TracedArray, *SYMBOLS)) for each in leaves)


def _type_shadow(real: type, convert: Callable[[Any], Any], *symbolic: type) -> type:
    class Shadow(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, (real, *symbolic))

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return convert(*args) if len(args) == 1 and not kwargs else real(*args, **kwargs)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

    # NumPy reads `dtype` off a type that it does not know, as in `astype(int)`.
    return Shadow(real.__name__, (), {"dtype": np.dtype(real)} if real in (int, float) else {})


def _to_int(value: Any) -> Any:
    number = _number(value.long() if isinstance(value, Tensor) else value)
    if isinstance(number, torch.SymBool):
        return as_tensor(number).long().item()
    return torch.sym_int(number) if _is_symbolic(number) else int(number)


def _to_float(value: Any) -> Any:
    number = _number(value.double() if isinstance(value, Tensor) else value)
    return torch.sym_float(number) if _is_symbolic(number) else float(number)


def _type_of(value: Any) -> Any:
    """As the asking module knows it, where `int` and the like may be shadows."""
    kind = _PLAIN_TYPES.get(type(value), type(value))
    names = caller().f_globals
    if kind is Tensor and "Tensor" not in names:
        return getattr(names.get("torch"), "Tensor", kind)
    is_shadowed = kind in (int, float, list, tuple)
    return names.get(kind.__name__, kind) if is_shadowed else kind


def _extreme(name: str, of_two: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def shadow(*values: Any, **options: Any) -> Any:
        are_numbers = all(
            isinstance(v, int | float | torch.SymInt | torch.SymFloat) for v in values
        )
        if options or len(values) < 2 or not (are_numbers and _is_symbolic(values)):
            return getattr(builtins, name)(*values, **options)
        if not all(isinstance(each, int | torch.SymInt) for each in values):
            values = tuple(map(torch.sym_float, values))
        return functools.reduce(of_two, values)

    return shadow


def range_of(trace: Trace, *bounds: Any) -> SymbolicSequence:
    return symbolic_range(trace, *map(_number, bounds))


def _builtins(trace: Trace) -> dict[str, Any]:
    collector = trace.collector

    def length(value: Any) -> Any:
        if isinstance(value, SymbolicSequence):
            return value.length
        if isinstance(value, Collected) and value.loop in trace.running:
            return value.count_items()
        if collector.repeats(value):
            return collector.count(value)
        return (
            value.shape[0] if isinstance(value, Tensor | TracedArray) and value.ndim else len(value)
        )

    def counted(items: Iterable[Any], start: int = 0) -> Iterator[tuple[Any, Any]]:
        iterator = iter(items)
        for position in itertools.count():
            trace.latest_index = None
            try:
                item = next(iterator)
            except StopIteration:
                return
            yield start + (position if trace.latest_index is None else trace.latest_index), item

    def total(items: Iterable[Any], start: Any = 0) -> Any:
        if isinstance(items, Collected):
            items.check_read()
        listed = list(iter(items))
        return (
            start + collector.stack(listed).sum(0)
            if collector.repeats(listed)
            else sum(listed, start)
        )

    def listed_as(kind: type) -> type:
        def convert(items: Any) -> Any:
            has_unknown_length = isinstance(items, Tensor) and _is_symbolic(items.shape[0])
            sequence = trace.rows(items) if has_unknown_length else items
            return sequence if isinstance(sequence, SymbolicSequence) else kind(items)

        return _type_shadow(kind, convert)

    return {
        "int": _type_shadow(int, _to_int, torch.SymInt),
        "float": _type_shadow(float, _to_float, torch.SymFloat),
        "list": listed_as(list),
        "tuple": listed_as(tuple),
        "type": _type_shadow(type, _type_of),
        "len": length,
        "range": lambda *ends: range_of(trace, *ends) if _is_symbolic(ends) else range(*ends),
        "enumerate": counted,
        "sum": total,
        "zip": functools.partial(zip_iterables, trace),
        "next": functools.partial(advance_iterator, trace),
        "min": _extreme("min", torch.sym_min),
        "max": _extreme("max", torch.sym_max),
    }


def _math_function(name: str) -> Callable[..., Any] | None:
    if name == "sqrt":
        return lambda x: torch.sym_sqrt(_to_float(x))
    if name == "isqrt":
        return lambda x: _to_int(torch.sym_sqrt(_to_float(x)))
    if name in ("ceil", "floor"):
        return lambda x: getattr(math, name)(_number(x))
    if name in ("isnan", "isinf", "isfinite"):
        return lambda x: bool(getattr(as_tensor(x), name)())
    if name not in _MATH_BY_TENSOR:
        return None

    def by_tensor(x: Any, base: Any = None) -> Any:
        result = getattr(as_tensor(x).double(), name)().item()
        return result if base is None else result / math.log(base)

    return by_tensor


def _either(real: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kw: (symbolic if _is_symbolic(args, kw) else real)(*args, **kw)


class _Library:
    def __init__(self, real: ModuleType, symbolic: Callable[[str], Any]) -> None:
        self._real, self._symbolic = real, symbolic

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        if isinstance(real, ModuleType):
            traced = getattr(traced_numpy, name, None)
            return _Library(real, lambda inner: getattr(traced, inner, None))
        symbolic = self._symbolic(name)
        return _either(real, symbolic) if symbolic else real


class _Torch:
    """`torch`, with constructors that take traced arrays."""

    _real = torch

    def __getattr__(self, name: str) -> Any:
        real = getattr(torch, name)
        if name not in _CONSTRUCTORS:
            return real

        def convert(values: Any) -> Any:
            if isinstance(values, list | tuple) and _is_symbolic(values):
                return torch.tensor(values, dtype=_CONSTRUCTORS[name])
            if not isinstance(values, TracedArray):
                return real(values)
            return values.tensor.to(_CONSTRUCTORS[name] or values.tensor.dtype)

        return vars(self).setdefault(name, _type_shadow(real, convert))


class _Numbers:
    """`numbers`, with types that symbols belong to."""

    _real = numbers

    def __getattr__(self, name: str) -> Any:
        real = getattr(numbers, name)
        symbols = [symbol for symbol, plain in _PLAIN_TYPES.items() if issubclass(plain, real)]
        return _type_shadow(real, real, *symbols)


_LIBRARIES: tuple[Any, ...] = (
    _Torch(),
    _Numbers(),
    _Library(math, _math_function),
    _Library(np, numpy_function),
)


def _stand_in(value: Any) -> Any:
    if isinstance(value, functools._lru_cache_wrapper):  # it would keep a fake tensor for good
        return value.__wrapped__
    for library in _LIBRARIES:
        if value is library._real:
            return library
        name = getattr(value, "__name__", None) if callable(value) else None
        if isinstance(name, str) and value is not Tensor and vars(library._real).get(name) is value:
            return getattr(library, name)
    return value


@contextmanager
def shadowed(trace: Trace, functions: dict[CodeType, dict[str, Any]]) -> Iterator[None]:
    shadows = _builtins(trace)
    with ExitStack() as stack:
        for code, namespace in functions.items():
            own = {name: value for name, value in namespace.items() if not name.startswith("__")}
            stack.callback(Snapshot([own], depth=1).restore)
            used = {*code.co_names, "enumerate", "sum", "len"}
            replaced = {name: shadows[name] for name in (used & shadows.keys()) - own.keys()}
            replaced |= {name: _stand_in(value) for name, value in own.items()}
            for name, value in replaced.items():
                if name not in own:
                    stack.callback(namespace.pop, name)
                elif value is not own[name]:
                    stack.callback(namespace.__setitem__, name, own[name])
                namespace[name] = value
            for owner in filter(lambda value: isinstance(value, type), own.values()):
                for name, member in list(vars(owner).items()):
                    inner = member.__func__ if isinstance(member, staticmethod) else member
                    if isinstance(inner, functools._lru_cache_wrapper):
                        bare: Any = inner.__wrapped__
                        bare = staticmethod(bare) if member is not inner else bare
                        stack.enter_context(patch.object(owner, name, bare))
        stack.enter_context(arrays_mixing_with_tensors())
        yield
