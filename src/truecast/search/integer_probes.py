"""Probes with negative integers, and with integers that float32 or int32 cannot hold.

OpenVINO computes int64 in 32 bits, and some kernels compute integers in floats. The probes vary
only those inputs for which such values are meaningful: identifiers, counts and timestamps, but not
indices, sizes, masks or lengths.
"""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise, permutations
from math import isclose
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from truecast import memory
from truecast.capture.eager import Eager, Rejected
from truecast.capture.negating import time_limit
from truecast.capture.probing import Probe, Prober
from truecast.checks.exact import compare
from truecast.checks.values import is_mask
from truecast.errors import ExportError
from truecast.spec import Array, Arrays

_MAX_EXACT_FLOAT32 = 2**24
_MAX_SEARCH_SECONDS = 10.0
_MIN_TRIAL_COUNT = 12
_BASE_TIMEOUT_SECONDS, _MAX_SLOWDOWN = 2.0, 20
_MAX_MEMORY_FRACTION = 0.1
_MAX_OUTPUT_GROWTH = 1000
_ROUNDING_ERROR = 2e-6
_RAMP_VALUES = (2**8, 2**12, 2**16, 2**20)
_TIMING_NOISE_SECONDS = 0.2
_MAX_THRESHOLD_COUNT = 4
_MAX_SCALE_RATIO = 8
_LENGTH_FACTOR, _MAX_STRIDE = 16, 4096
_INT32_LIMIT, _MAX_THRESHOLD = 2**31, 2**62
_MAGNITUDES = (2**30, 2**40, 2**52)  # their squares fit in float32
_COMPARES = re.compile("::(gt|ge|lt|le|eq|ne|bucketize|searchsorted)_?$")
_SUBTRACTS = re.compile("::(r?sub|add|clamp(_min|_max)?|minimum|maximum)_?$")
_TAKES_SIZES = re.compile(
    "::(_local_scalar_dense|repeat_interleave|bincount|one_hot|_pack_padded_sequence|_sparse.*)$"
)


@dataclass(frozen=True)
class _IntegerRange:
    name: str
    low: int
    high: int


_NEGATIVE = _IntegerRange("negative integers", -100, -1)
_PAST_FLOAT32 = _IntegerRange("integers past 2^24", 2**24, 2**26)
# Truncation to 32 bits flips the sign of every value in these two, so one element shows it.
_PAST_INT32 = _IntegerRange("integers past 2^32", 2**40 + 2**31, 2**40 + 2**32 - 1)
_NEGATIVE_PAST_INT32 = _IntegerRange("integers below -2^32", -(2**40), -(2**40) + 2**31 - 1)


def _is_large_integer(value: object) -> bool:
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        return False
    return bool(((value >= _MAX_EXACT_FLOAT32) | (value <= -_MAX_EXACT_FLOAT32)).any())


class _LargeIntegerMode(TorchDispatchMode):
    """Raises before a large integer becomes a size, and scales the floats computed from one."""

    def __init__(self, relative_error: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_rounded = False
        self._relative_error = relative_error

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        has_large_integer = any(map(_is_large_integer, tree_leaves((args, kwargs))))
        if has_large_integer and _TAKES_SIZES.search(func._schema.name):
            raise OverflowError(f"{func} takes a large integer as a size")
        result = func(*args, **(kwargs or {}))
        if has_large_integer and isinstance(result, Tensor) and result.is_floating_point():
            self.has_rounded = True
            result.mul_(1 + self._relative_error)
        return result


class _ThresholdMode(_LargeIntegerMode):
    """Records the constants past `min_threshold` that an input full of `value` is compared with."""

    def __init__(self, value: int, min_threshold: int) -> None:
        super().__init__(0.0)
        self.thresholds: set[int] = set()
        self._value = value
        self._min_threshold = min_threshold

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func._schema.name
        if _COMPARES.search(name):
            self._record_thresholds(
                args, self._min_threshold, takes_table="search" in name or "bucket" in name
            )
        elif _SUBTRACTS.search(name):  # small offsets are common in arithmetic on lengths
            self._record_thresholds(args, _INT32_LIMIT, takes_table=False)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _record_thresholds(self, args: Sequence[Any], minimum: int, takes_table: bool) -> None:
        operands = [torch.as_tensor(x) for x in args if isinstance(x, Tensor | int | float)]
        operands = [x for x in operands if x.numel() and not x.is_complex()]
        for variable, constant in permutations(operands, 2):
            # Several values are positions, with which a length is compared.
            if constant.numel() > 1 and not takes_table:
                continue
            actual, threshold = float(variable.double().max()), float(constant.double().max())
            # The input may have been divided, as milliseconds are to give seconds.
            is_input = _MAX_EXACT_FLOAT32 <= actual <= self._value
            if is_input and minimum < threshold != actual and threshold < _MAX_THRESHOLD:
                self.thresholds.add(min(round(threshold * self._value / actual), _MAX_THRESHOLD))


def _have_similar_scale(left: Array, right: Array) -> bool:
    """Return False where one is far larger, as after weighting with a larger mask."""
    low, high = sorted(float(np.abs(x.astype(np.float64)).max(initial=0)) for x in (left, right))
    return low == 0 or high <= _MAX_SCALE_RATIO * low


def _is_mask_or_length(values: Array, dimension_limit: int) -> bool:
    """Return whether `values` could be a mask, or one length or offset for each row."""
    is_one_per_row = values.ndim <= 1 or values.shape[1:] == (1,)
    return is_mask(values) or bool(
        is_one_per_row and values.min() >= 0 and values.max() <= dimension_limit
    )


def _find_changed_outputs(reference: Arrays, outputs: Arrays) -> dict[int, Array]:
    pairs = enumerate(zip(reference, outputs, strict=True))
    return {
        index: expected for index, (expected, actual) in pairs if compare(expected, actual).problem
    }


class _IntegerSearch:
    """Finds the inputs that accept each range, by bisection from all of them together."""

    def __init__(self, eager: Eager, prober: Prober, base: Probe) -> None:
        self._eager = eager
        self._prober = prober
        self._base = base
        self._base_inputs = base.inputs
        self._base_outputs = base.outputs
        self._dimension_limit = max(max(values.shape, default=0) for values in eager.example)
        self._size_limit = max(values.size for values in (*self._base_inputs, *self._base_outputs))
        self._trial_count = 0
        self._deadline = time.monotonic() + _MAX_SEARCH_SECONDS

    def _draw_inputs(self, indices: Sequence[int], bounds: _IntegerRange) -> list[Array]:
        inputs = list(self._base_inputs)
        for index in indices:
            rng, base = np.random.default_rng(index), inputs[index]
            inputs[index] = rng.integers(bounds.low, bounds.high, base.shape, base.dtype, True)
        return inputs

    def _fill_inputs(self, indices: Sequence[int], value: int) -> list[Array]:
        return self._draw_inputs(indices, _IntegerRange("", value, value))

    def _run(self, inputs: Arrays, mode: AbstractContextManager[object]) -> list[Array] | None:
        """Return None if the model fails on `inputs`, or takes them as sizes or loop counts."""
        timeout_seconds = _BASE_TIMEOUT_SECONDS + _MAX_SLOWDOWN * self._base.seconds
        try:
            with memory.ceiling(_MAX_MEMORY_FRACTION), time_limit(timeout_seconds), mode:
                outputs = self._eager(inputs)
        except Rejected, ExportError, MemoryError:
            return None
        for base, output in zip(self._base_outputs, outputs, strict=True):
            if output.size > _MAX_OUTPUT_GROWTH * (base.size + 1):
                return None
            if np.isfinite(base).all() and not np.isfinite(output).all():
                return None
        return outputs

    def _run_if_well_conditioned(self, inputs: Arrays) -> list[Array] | None:
        """Return None too where rounding the integers to floats decides the outputs, as in sin."""
        outputs = self._run(inputs, mode := _LargeIntegerMode(0.0))
        if outputs is None or not mode.has_rounded:
            return outputs
        perturbed = self._run(inputs, _LargeIntegerMode(_ROUNDING_ERROR))
        return None if perturbed is None or _find_changed_outputs(outputs, perturbed) else outputs

    def _find_low_bit_outputs(self, inputs: Arrays, indices: Sequence[int]) -> dict[int, Array]:
        """Return the outputs that depend on the low bits of these inputs, as a hash's do."""
        shifted = list(inputs)
        for index in indices:
            shifted[index] = np.asarray(inputs[index] + 6)  # even, since `mask & 1` reads bit 0
        outputs = self._run_if_well_conditioned(inputs)
        shifted_outputs = outputs and self._run(shifted, _LargeIntegerMode(0.0))
        if outputs is None or shifted_outputs is None:
            return {}
        return _find_changed_outputs(outputs, shifted_outputs)

    def _start_trial(self) -> bool:
        self._trial_count += 1
        return self._trial_count <= _MIN_TRIAL_COUNT or time.monotonic() < self._deadline

    def _select_accepted(
        self, indices: Sequence[int], is_accepted: Callable[[Sequence[int]], bool]
    ) -> list[int]:
        """Return a maximal subset of `indices` for which `is_accepted` holds."""
        accepted: list[int] = []
        groups = [list(indices)] if indices else []
        for group in groups:  # which grows meanwhile
            if not self._start_trial():
                break
            if is_accepted([*accepted, *group]):
                accepted += group
            elif middle := len(group) // 2:
                groups += [group[:middle], group[middle:]]
        return accepted

    def _select_fitting(self, indices: Sequence[int], bounds: _IntegerRange) -> list[int]:
        limits = {index: np.iinfo(self._base_inputs[index].dtype) for index in indices}
        return [
            index
            for index, limit in limits.items()
            if limit.min <= bounds.low and bounds.high <= limit.max
        ]

    def _is_identifier(self, index: int) -> bool:
        bounds = _PAST_INT32 if self._select_fitting([index], _PAST_INT32) else _PAST_FLOAT32
        if not (self._select_fitting([index], bounds) and self._start_trial()):
            return False
        changed = self._find_low_bit_outputs(self._draw_inputs([index], bounds), [index])
        return any(not self._is_output_length(index, output_index) for output_index in changed)

    def _is_output_length(self, index: int, output_index: int) -> bool:
        """Return whether this output could be the length or mask of another output.

        Such an output is small on the example, and proportional to the input at `index`.
        """
        base = self._base_outputs[output_index]
        if base.dtype.kind not in "iu" or base.max(initial=0) > self._size_limit:
            return False
        if len(self._base_outputs) == 1:
            return False
        # Both types must hold the values, which should still exceed the modulus of a hash.
        is_64_bit = base.itemsize == self._base_inputs[index].itemsize == 8
        value = 2**36 if is_64_bit else 2**14
        smaller, larger = (
            self._run(self._fill_inputs([index], value * factor), _LargeIntegerMode(0.0))
            for factor in (1, _LENGTH_FACTOR)
        )
        if smaller is None or larger is None:
            return False
        expected = _LENGTH_FACTOR * int(smaller[output_index].max(initial=0))
        actual = int(larger[output_index].max(initial=0))
        return actual * _MAX_STRIDE >= value * _LENGTH_FACTOR and isclose(
            actual, expected, rel_tol=0.25
        )

    def _find_thresholds(self, indices: Sequence[int]) -> list[int]:
        """Return the largest constants, past any length, that these inputs are compared with."""
        value = (
            _PAST_INT32.low
            if self._select_fitting(indices, _PAST_INT32) == list(indices)
            else _PAST_FLOAT32.high
        )
        mode = _ThresholdMode(value, self._dimension_limit)
        if self._run(self._fill_inputs(indices, value), mode) is None:
            return []
        return sorted(mode.thresholds)[-_MAX_THRESHOLD_COUNT:]

    def _is_quantity(self, index: int, is_opaque: bool) -> bool:
        """Return whether an output tells large values apart, as a threshold or a logarithm does.

        With a mask or a length it saturates, or else scales with the input or its reciprocal.
        """
        if not (self._select_fitting([index], _PAST_INT32) and self._start_trial()):
            return False
        if self._find_thresholds([index]):
            return True
        results = (
            self._run_if_well_conditioned(self._fill_inputs([index], x)) for x in _MAGNITUDES
        )
        return any(
            # In a file, a float that changes cannot be told from one that rounding decides.
            (output.dtype.kind == "b" or not is_opaque)
            and _have_similar_scale(output, larger[k])
            and not self._is_output_length(index, k)
            for smaller, larger in pairwise(results)
            if smaller and larger
            for k, output in _find_changed_outputs(smaller, larger).items()
        )

    def _shows_truncation(self, inputs: Arrays, indices: Sequence[int]) -> bool:
        """Return whether the outputs change when these inputs are truncated to 32 bits."""
        if (outputs := self._run_if_well_conditioned(inputs)) is None:
            return False
        truncated = list(inputs)
        for index in indices:
            truncated[index] = inputs[index].astype(np.int32).astype(inputs[index].dtype)
        actual = self._run(truncated, _LargeIntegerMode(0.0))
        return actual is None or bool(_find_changed_outputs(outputs, actual))

    def _add_threshold_probe(self, indices: Sequence[int]) -> None:
        """Add a probe beyond a threshold of the model, which `_PAST_INT32` may not reach."""
        thresholds = self._find_thresholds(indices)
        if not thresholds and self._shows_truncation(
            self._draw_inputs(indices, _PAST_INT32), indices
        ):
            return
        # The margin is wider than float32 rounds, and narrower than a window between thresholds.
        values = [value for x in thresholds for value in (x + x // 10_000, x)]
        values += [value + _INT32_LIMIT for value in (_MAGNITUDES[-1], _MAX_THRESHOLD // 2)]
        for value in values:
            inputs = self._fill_inputs(indices, value)
            if value >= _INT32_LIMIT and self._shows_truncation(inputs, indices):
                self._prober.add_probe(inputs, _PAST_INT32.name, has_identifiers=True)
                return

    def _add_probe(self, indices: Sequence[int], bounds: _IntegerRange) -> list[int]:
        """Add a probe with `bounds` in those of `indices` that accept it, and return those."""

        def is_accepted(group: Sequence[int]) -> bool:
            return self._run_if_well_conditioned(self._draw_inputs(group, bounds)) is not None

        if accepted := self._select_accepted(self._select_fitting(indices, bounds), is_accepted):
            inputs = self._draw_inputs(accepted, bounds)
            is_large = bounds is not _NEGATIVE
            has_identifiers = is_large and bool(self._find_low_bit_outputs(inputs, accepted))
            self._prober.add_probe(inputs, bounds.name, has_identifiers)
        return accepted

    def _is_loop_count(self, index: int) -> bool:
        """Return whether the call slows down as this input grows. No timeout can stop a runtime."""
        for value in _RAMP_VALUES:
            if not self._select_fitting([index], bounds := _IntegerRange("", value, value)):
                break
            start = time.perf_counter()
            outputs = self._run(self._draw_inputs([index], bounds), nullcontext())
            seconds = time.perf_counter() - start
            if seconds > _TIMING_NOISE_SECONDS + _MAX_SLOWDOWN * self._base.seconds:
                return True
            if outputs is None:
                break
        return False

    def add_probes(self, indices: Sequence[int], is_opaque: bool) -> None:
        example = self._eager.example
        ambiguous = {i for i in indices if _is_mask_or_length(example[i], self._dimension_limit)}
        if is_opaque:
            indices = [i for i in indices if self._start_trial() and not self._is_loop_count(i)]
            ambiguous = set(indices)
        elif len(example) == 1 and not (is_mask(example[0]) and example[0].std()):
            ambiguous = set()  # a mask or a length describes another input
        indices = [
            i
            for i in indices
            if i not in ambiguous or self._is_identifier(i) or self._is_quantity(i, is_opaque)
        ]
        large = self._add_probe(self._add_probe(indices, _PAST_FLOAT32), _PAST_INT32)
        if large:
            self._add_threshold_probe(large)
        negative = self._add_probe(indices, _NEGATIVE)
        self._add_probe(sorted({*large} & {*negative}), _NEGATIVE_PAST_INT32)


def probe_integer_ranges(
    eager: Eager, prober: Prober, base: Probe, is_opaque: bool = False
) -> None:
    """Add variants of `base` with large and negative integers, where the model accepts them.

    With `is_opaque` the model may be a file, whose operators cannot be watched, so only inputs
    that prove to be identifiers are varied.
    """
    indices = [
        index
        for index, values in enumerate(eager.example)
        if values.dtype.kind in "iu" and values.size
    ]
    if indices and base not in prober.integer_bases:
        prober.integer_bases.add(base)
        # A dispatch mode imports this on first use, and a timeout must not interrupt the import.
        import_module("torch._dynamo")
        _IntegerSearch(eager, prober, base).add_probes(indices, is_opaque)
