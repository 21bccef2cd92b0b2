"""Conditions on the batch size, which a trace of one sample at a time cannot see.

The eager model runs with sizes that record how they derive from the batch size. Each comparison
that has another outcome at some allowed batch size than at 1 then gets a probe there.
"""

import builtins
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from truecast.capture.bytecode import expression_at
from truecast.capture.eager import Eager, Rejected
from truecast.capture.frames import (
    Place,
    caller,
    is_model_file,
    line_of,
    model_frames,
    works_for_model,
)
from truecast.capture.lookups import find_reachable_keys
from truecast.capture.probing import Probe, Prober
from truecast.capture.syntax import goes_on_after_errors, is_assertion
from truecast.checks.sizes import LARGEST
from truecast.errors import ExportError
from truecast.spec import Array, Axis, batch_axis

Formula = Callable[[Any], Any]
"""From an array of batch sizes to the values of an expression."""
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "eq", "ne", "ge", "gt")
_ROUNDINGS: dict[str, Formula] = {
    "__int__": np.trunc,
    "__trunc__": np.trunc,
    "__floor__": np.floor,
    "__ceil__": np.ceil,
    "__round__": np.round,
}
_SIZE_METHODS = ("__get__", "size", "numel")
_MAX_PROBE_SECONDS = 30.0
_MAX_PROBE_ELEMENTS = 2**27


class _Size:
    """Mixed into `int` and `float`. `key` identifies the expression that `formula` computes."""

    real: float
    formula: Formula
    key: Hashable
    recorder: _Recorder


def _define_operator(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
    function = getattr(operator, name)

    def apply(size: Any, other: Any) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        left, right = (other, size) if is_reflected else (size, other)
        result = function(_get_plain(left), _get_plain(right))
        key = name, *(getattr(operand, "key", operand) for operand in (left, right))

        def formula(batches: Any) -> Any:
            return function(_evaluate(left, batches), _evaluate(right, batches))

        if name in _COMPARISONS or name == "floordiv":  # `n // 5000` is constant for small batches
            size.recorder.add_condition(key, formula)
        return result if name in _COMPARISONS else size.recorder.create_size(result, key, formula)

    return apply


def _define_rounding(name: str) -> Callable[..., Any]:
    def apply(size: Any, *digits: int) -> Any:
        size.recorder.add_condition((name, size.key), lambda n: _ROUNDINGS[name](size.formula(n)))
        return getattr(float, name)(size, *digits)

    return apply


def _define_range() -> type:
    """Return a substitute for `range` that records its length as a condition."""
    original = range

    class RangeType(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

        def __call__(cls, *bounds: Any) -> Any:
            result = original(*bounds)
            if any(isinstance(bound, _Size) for bound in bounds):
                start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
                operator.gt(-((start - stop) // step), 0)
            return result

    return RangeType("range", (), {})


def _hash_size(size: Any) -> int:
    """A dict or a set compares only keys of equal hash, so compare `size` with all of them."""
    frame = caller()
    for key in find_reachable_keys(frame, expression_at(frame.f_code, frame.f_lasti)) or ():
        operator.eq(size, key)
    return hash(_get_plain(size))


def _get_plain(number: Any) -> Any:
    return number.real if isinstance(number, _Size) else number


def _evaluate(number: Any, batches: Any) -> Any:
    return number.formula(batches) if isinstance(number, _Size) else float(number)


def _define_size_type(base: type) -> type:
    methods: dict[str, Any] = {
        f"__{prefix}{name}__": _define_operator(name, bool(prefix))
        for names, prefixes in ((_ARITHMETIC, ("", "r")), (_COMPARISONS, ("",)))
        for name in names
        for prefix in prefixes
    }
    methods |= {
        "__hash__": _hash_size,
        "__bool__": lambda size: size != 0,
        "__neg__": lambda size: size * -1,
        "__abs__": lambda size: -size if size < 0 else size,
        "__divmod__": lambda size, divisor: (size // divisor, size % divisor),
        "__rdivmod__": lambda size, dividend: (dividend // size, dividend % size),
    }
    if base is int:
        methods["__rshift__"] = lambda size, bits: size // (1 << bits)
    if base is float:
        methods |= {name: _define_rounding(name) for name in _ROUNDINGS}
    return type(base.__name__, (_Size, base), methods)


_SIZE_TYPES = {base: _define_size_type(base) for base in (int, float)}


class _Recorder(TorchFunctionMode):
    """A size derives from the batch if one instruction reads the same multiple of two batches."""

    def __init__(self) -> None:
        super().__init__()
        self.conditions: dict[Hashable, tuple[Formula, Place]] = {}
        self._batch_size = 0
        self._batches_by_read: dict[Hashable, set[int]] = defaultdict(set)

    def create_size(self, value: Any, key: Hashable, formula: Formula) -> Any:
        if type(value) not in _SIZE_TYPES:
            return value
        size = _SIZE_TYPES[type(value)](value)
        size.formula, size.key, size.recorder = formula, key, self
        return size

    def add_condition(self, key: Hashable, formula: Formula) -> None:
        frames = model_frames()
        if frames and works_for_model(caller()):
            place = Place(*line_of(frames[0]))
            if not is_assertion(place) or goes_on_after_errors(frames):
                self.conditions.setdefault(key, (formula, place))

    def _track_read(self, value: int, frame: FrameType, axis: int = 0) -> Any:
        factor, rest = divmod(value, self._batch_size)
        if rest or not factor or not is_model_file(frame.f_code.co_filename):
            return value
        batches = self._batches_by_read[frame.f_code, frame.f_lasti, axis, factor]
        batches.add(self._batch_size)
        if len(batches) < 2:
            return value
        return self.create_size(value, ("batch", factor), lambda sizes: sizes * factor)

    def _record_row_limits(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Compare the row count with the bounds of `x[start:stop]` or the size of `x.split`."""
        frames = model_frames()
        if not (frames and len(args) > 1 and isinstance(args[0], torch.Tensor) and args[0].ndim):
            return
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        limits = [index.start, index.stop] if isinstance(index, slice) else []
        if name == "split" and (args[2] if len(args) > 2 else kwargs.get("dim", 0)) == 0:
            limits = [args[1]]
        row_count = self._track_read(args[0].shape[0], frames[0])
        for limit in limits:
            if type(limit) is int and isinstance(row_count, _Size):
                self._add_row_limit(row_count, abs(limit), frames[0])

    def _add_row_limit(self, row_count: _Size, limit: int, frame: FrameType) -> None:
        condition = (lambda batches: row_count.formula(batches) > limit), Place(*line_of(frame))
        self.conditions.setdefault(("gt", row_count.key, limit), condition)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, frame = func(*args, **(kwargs or {})), sys._getframe(1)
        name = getattr(func, "__name__", "")
        if name in ("split", "__getitem__", "__setitem__"):
            self._record_row_limits(name, args, kwargs or {})
        if name not in _SIZE_METHODS:
            return result
        if isinstance(result, torch.Size):
            return torch.Size([self._track_read(n, frame, axis) for axis, n in enumerate(result)])
        return self._track_read(result, frame) if type(result) is int else result

    def run_model(self, eager: Eager, inputs: Sequence[Array]) -> None:
        self._batch_size = len(inputs[0])
        original_len, original_enumerate = len, enumerate

        def get_length(value: Any) -> Any:
            length, frame = original_len(value), sys._getframe(1)
            is_model = is_model_file(frame.f_code.co_filename)
            return self._track_read(length, frame) if is_model else length

        def count_items(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[Any, Any]]:
            """The last index stands for all: it takes each value at some batch size."""
            frame = sys._getframe(1)
            if not (is_model_file(frame.f_code.co_filename) and hasattr(iterable, "__len__")):
                return original_enumerate(iterable, start)
            last = self._track_read(original_len(iterable), frame) + (start - 1)  # type: ignore[arg-type]
            pairs = original_enumerate(iterable, start)
            return ((last if k == _get_plain(last) else k, item) for k, item in pairs)

        with (
            patch.multiple(builtins, len=get_length, enumerate=count_items, range=_define_range()),
            self,
        ):
            eager(inputs)


def _repeat_rows(probe: Probe, batch_size: int) -> list[Array]:
    return [np.resize(array, (batch_size, *array.shape[1:])) for array in probe.inputs]


def _find_witnesses(formula: Formula, axis: Axis) -> list[int]:
    """Return the first allowed batch size at which `formula` differs from its value at 1.

    And the next one, since `n >= limit` may guard a step that does nothing at `limit`.
    """
    batches = np.arange(axis.low, (axis.high or LARGEST) + 1, axis.multiple, dtype=np.float64)
    with np.errstate(all="ignore"):
        differs = formula(batches) != formula(np.ones(1))
    return [int(size) for size in batches[differs][:2]]


def probe_batch_conditions(eager: Eager, prober: Prober) -> None:
    """Add a probe for the other outcome of each condition, or raise if one is too large to run."""
    axis = batch_axis(eager.inputs)
    assert axis is not None
    batched = (probe for probe in prober.probes if probe.sizes[axis.name] > 1)
    probe = min(batched, key=lambda probe: prober.elements(probe.sizes) / probe.sizes[axis.name])
    recorder = _Recorder()
    for batch_size in (axis.low + axis.multiple, axis.low + 2 * axis.multiple):
        with suppress(Rejected):
            recorder.run_model(eager, _repeat_rows(probe, batch_size))
    row_seconds = probe.seconds / probe.sizes[axis.name]
    for formula, place in recorder.conditions.values():
        for batch_size in _find_witnesses(formula, axis):
            sizes = {**probe.sizes, axis.name: batch_size}
            is_slow = row_seconds * batch_size > _MAX_PROBE_SECONDS
            if is_slow or prober.elements(sizes) > _MAX_PROBE_ELEMENTS:
                raise ExportError(
                    f"the condition at {place} changes at {axis.name}={batch_size}, which is too "
                    f"large to check.\nTo fix it: limit {axis.name} to less than {batch_size}."
                )
            prober.probe(sizes, given=_repeat_rows(probe, batch_size))
