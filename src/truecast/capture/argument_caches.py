"""Distinguish scratch entries and lazy caches in arguments from state, by a second call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truecast.capture.argument_writes import RecordedCall, StoredEntry, create_mutation_error
from truecast.capture.data_flow import DataFlowTracker
from truecast.capture.signature import to_array
from truecast.checks.exact import compare
from truecast.checks.values import TYPICAL, Style, ValueMaker
from truecast.spec import Array, Arrays, InputSpec, free_axes, sizes_of

type RecordFunction = Callable[[Arrays, Mapping[str, StoredEntry]], RecordedCall | None]

_OTHER_RANGE = Style(
    "another range of values",
    floats=lambda values, _: values * 3 - 1,
    masks=lambda values, rng: rng.random(values.shape) < 0.5,
    integers=lambda values, _: values // 2,
)


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        arrays = (
            to_array(torch.view_as_real(t) if t.is_complex() else t.to_dense())
            for t in (first, second)
        )
        return not compare(next(arrays), next(arrays)).problem
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    return first is second or (type(first) is type(second) and bool(first == second))


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(_is_equal, first, second, strict=True))


def _generate_input_groups(
    specs: Sequence[InputSpec], inputs: Arrays
) -> Iterator[tuple[bool, Iterator[list[Array]]]]:
    """Yield whether the sizes are those of `inputs`, and alternative inputs to try in order."""
    values = ValueMaker(specs, inputs, seed=0)
    sizes = sizes_of(specs, [array.shape for array in inputs])
    yield True, values.attempts(sizes, TYPICAL)
    yield True, values.attempts(sizes, _OTHER_RANGE)
    for name, axis in free_axes(specs).items():
        size = sizes[name]
        if other_size := next(filter(axis.allows, (size * 2, size + axis.multiple, axis.low)), 0):
            yield False, values.attempts({**sizes, name: other_size}, TYPICAL)


def _require_same_entries(
    expected: Mapping[str, StoredEntry], actual: Mapping[str, StoredEntry]
) -> None:
    for name, entry in actual.items():
        if name not in expected or not _are_equal(expected[name].leaves, entry.leaves):
            raise create_mutation_error(name)


def require_stateless_entries(
    specs: Sequence[InputSpec],
    inputs: Arrays,
    record_call: RecordFunction,
    restore_state: Callable[[], AbstractContextManager[None]],
) -> None:
    """Raise `ExportError` if the unreturned entries of a call on `inputs` affect a later call.

    `record_call` takes inputs and the entries to pass in the dicts, and returns None if the model
    rejects them. `restore_state` restores the model and the object arguments on exit.
    """

    def check_second_call(other_inputs: Arrays, has_same_sizes: bool) -> bool:
        """Return False if the model rejects `other_inputs` even without the entries."""
        with restore_state():
            if (expected := record_call(other_inputs, {})) is None:
                return False
        with restore_state():
            first = record_call(inputs, {})
            if first is None or not (entries := first.find_unreturned_entries()):
                return True
            if has_same_sizes:  # otherwise the argument is an output parameter
                caches = {name: entry for name, entry in entries.items() if not entry.is_scratch}
                _require_same_entries({**caches, **expected.entries}, caches)
            scratch = [entry.leaves for entry in entries.values() if entry.is_scratch]
            with DataFlowTracker(scratch) as tracker:
                actual = record_call(other_inputs, entries)
            if actual is not None:
                _require_same_entries({**entries, **expected.entries}, actual.entries)
            if (
                actual is None
                or tracker.get_nodes(actual.outputs)
                or not _are_equal(expected.outputs, actual.outputs)
            ):
                raise create_mutation_error(next(iter(entries)))
        return True

    check_second_call(inputs, has_same_sizes=True)
    for has_same_sizes, alternatives in _generate_input_groups(specs, inputs):
        for other_inputs in alternatives:
            if check_second_call(other_inputs, has_same_sizes):
                break
