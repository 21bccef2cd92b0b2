"""Probes that the eager model accepts, with its answers to them."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path as FilePath

import numpy as np

from truecast import memory
from truecast.capture.conditions import SizeExpression
from truecast.capture.eager import Eager, Rejected
from truecast.capture.program import Path
from truecast.checks.exact import compare
from truecast.checks.sizes import SizeSpace
from truecast.checks.store import load_arrays, save_arrays
from truecast.checks.values import TYPICAL, Style, ValueMaker
from truecast.errors import ExportError, UsageError
from truecast.spec import (
    Array,
    Arrays,
    InputSpec,
    OutputSpec,
    Sizes,
    batch_axis,
    describe_sizes,
    sizes_of,
)

_LONGEST_PROBE_SECONDS = 8.0
_QUICK_SECONDS = 0.25
_PROBING_SECONDS = 100.0
_LIVE_TENSORS = 12  # how many of the largest tensor a runtime may hold at once
_FAST_BYTES = 200e6  # any model gets through this much in no time
_GROWTH_BEFORE_CAPTURE = 16
_SHARE_OF_MEMORY = 0.4  # of what is free, since a runtime has to run the probe too
_MOST_TRIES = 48
_MOST_ELEMENTS = 2**31  # in the inputs of a trace


@dataclass(frozen=True, eq=False)
class Probe:
    """Its arrays are stored once, on disk, where workers read them too."""

    sizes: Sizes
    style: str
    inputs_file: FilePath
    outputs_file: FilePath
    output_shapes: list[tuple[int, ...]]
    seconds: float
    is_sample: bool = False
    """Its inputs are a sample of the user's data."""
    has_identifiers: bool = False
    """Its outputs depend on the low bits of large integers in its inputs."""

    @property
    def inputs(self) -> list[Array]:
        return load_arrays(self.inputs_file)

    @property
    def outputs(self) -> list[Array]:
        return load_arrays(self.outputs_file)

    def __str__(self) -> str:
        return self.style + (f" at {describe_sizes(self.sizes)}" if self.sizes else "")


def _taken_at(sizes: Sizes, paths: Sequence[Path]) -> Path:
    return next((each for each in paths if each.takes(sizes)), paths[0])


class Prober:
    def __init__(self, eager: Eager, folder: FilePath, seed: int) -> None:
        self.space = SizeSpace(eager.axes, eager.example_sizes)
        self.values = ValueMaker(eager.inputs, eager.example, seed)
        self.probes: list[Probe] = []
        self.rejections: list[str] = []
        self.integer_bases: set[Probe] = set()
        """The probes that have been varied with large and negative integers."""
        self._shape_counts = Counter(
            InputSpec(name="", dtype="", shape=spec.shape) for spec in eager.inputs
        )
        self._out_of_memory: list[Sizes] = []
        self._eager = eager
        self._numbers = count()
        self._folder = folder
        self._made: dict[tuple[object, ...], Probe | None] = {}
        self._pools: dict[frozenset[int], list[Sizes]] = {}
        self.left_out = 0
        """How many probes there was no time for."""
        if eager.first_seconds > _LONGEST_PROBE_SECONDS / 2:  # too slow for a warm-up to matter
            found = eager.example_outputs, eager.first_seconds
            self.example = self._kept(eager.example, eager.example_sizes, "the example", *found)
        else:
            self.example = self._run(eager.example, eager.example_sizes, "the example")

    @property
    def generated_probes(self) -> list[Probe]:
        """The example and the generated probes, without the user's samples."""
        return [probe for probe in self.probes if not probe.is_sample]

    @property
    def call_seconds(self) -> float:
        """At the example's sizes. The quickest, since a busy moment can stall PyTorch for long."""
        return min(each.seconds for each in self.probes if each.sizes == self.example.sizes)

    def has_time(self) -> bool:
        """For one more probe that nothing depends on."""
        has_time = sum(probe.seconds for probe in self.generated_probes) < _PROBING_SECONDS
        self.left_out += not has_time
        return has_time

    def _run(
        self, inputs: Arrays, sizes: Sizes, style: str, sample_file: FilePath | None = None
    ) -> Probe:
        start = time.perf_counter()
        outputs = self._eager(inputs)
        return self._kept(inputs, sizes, style, outputs, time.perf_counter() - start, sample_file)

    def _kept(
        self,
        inputs: Arrays,
        sizes: Sizes,
        style: str,
        outputs: Arrays,
        seconds: float,
        sample_file: FilePath | None = None,
    ) -> Probe:
        """`sample_file` already holds `inputs`, if they are a sample of the user's data."""
        stem = self._folder / f"probe-{next(self._numbers)}"
        inputs_file = sample_file or save_arrays(stem.with_suffix(".in"), inputs)
        files, shapes = (inputs_file, save_arrays(stem, outputs)), [each.shape for each in outputs]
        self.probes.append(Probe(dict(sizes), style, *files, shapes, seconds, bool(sample_file)))
        return self.probes[-1]

    def probe(self, sizes: Sizes, style: Style = TYPICAL, given: Arrays = ()) -> Probe | None:
        """None if the eager model rejects it, or needs too much memory for it."""
        key = (style.name, *sorted(sizes.items()))
        if key not in self._made:
            self._made[key] = None
            for inputs in [given] if given else self.values.attempts(sizes, style):
                try:
                    with memory.ceiling(_SHARE_OF_MEMORY):
                        self._made[key] = self._run(inputs, sizes, style.name)
                    break
                except Rejected as rejection:
                    if memory.ran_out(rejection.__cause__):
                        self._out_of_memory.append(sizes)
                        break
                    reason = f"{describe_sizes(sizes)}: {rejection}"
            else:
                self.rejections.append(reason)
        return self._made[key]

    def add_probe(self, inputs: Arrays, style: str, has_identifiers: bool = False) -> Probe | None:
        """Add a probe of exactly `inputs`. If the model rejects them, that is not recorded."""
        try:
            with memory.ceiling(_SHARE_OF_MEMORY):
                probe = self._run(inputs, self._get_sizes(inputs), style)
        except Rejected, ExportError:
            return None
        self.probes[-1] = replace(probe, has_identifiers=has_identifiers)
        return self.probes[-1]

    def add_sample(self, name: str, inputs_file: FilePath) -> Probe | None:
        """Add a sample of the user's data as a probe, unless it needs too much memory."""
        inputs, style = load_arrays(inputs_file), f"the sample {name!r}"
        try:
            with memory.ceiling(_SHARE_OF_MEMORY):
                probe = self._run(inputs, self._get_sizes(inputs), style, inputs_file)
        except Rejected as rejection:
            if memory.ran_out(rejection.__cause__):
                return None
            raise UsageError(f"the model itself fails on {style}: {rejection}") from rejection
        return probe

    def _get_sizes(self, inputs: Arrays) -> Sizes:
        return sizes_of(self._eager.inputs, [values.shape for values in inputs])

    def first(self, choices: Iterable[Sizes], paths: Sequence[Path] = ()) -> Probe | None:
        affordable = (sizes for sizes in choices if self.can_afford(sizes, paths))
        return next(filter(None, map(self.probe, islice(affordable, _MOST_TRIES))), None)

    def first_accepted(self, choices: Sequence[Sizes], paths: Sequence[Path]) -> Sizes | None:
        """If all are too large to run, the first is traced without a probe."""
        if probe := self.first(choices, paths):
            return probe.sizes
        if not choices or any(self.can_afford(sizes, paths) for sizes in choices):
            return None
        return choices[0]

    def for_tracing(self) -> Probe:
        return self.first(self.space.for_tracing()) or self.example

    def nearest(self, sizes: Sizes) -> Probe:
        return next((each for each in self.generated_probes if each.sizes == sizes), self.example)

    def pool(self, landmarks: Collection[int]) -> list[Sizes]:
        key = frozenset(number for number in landmarks if number > 64)
        if key not in self._pools:
            self._pools[key] = [
                sizes for sizes in self.space.pool(key) if self.elements(sizes) <= _MOST_ELEMENTS
            ]
        return self._pools[key]

    def search(self, start: Sizes, *conditions: SizeExpression) -> Iterator[Sizes]:
        """More to try, where the pool lacks a side. `start` may be far from the example."""
        landmarks = {number for each in conditions for number in each.constants}
        crossings = (sizes for each in conditions for sizes in each.crossings(start, landmarks))
        for sizes in chain(self.space.around(start, landmarks), self.space.valid(crossings)):
            if self.elements(sizes) <= _MOST_ELEMENTS:
                yield sizes

    def elements(self, sizes: Sizes) -> int:
        return sum(n * math.prod(spec.shape_at(sizes)) for spec, n in self._shape_counts.items())

    def _growth(self, sizes: Sizes) -> float:
        return math.prod(sizes.values()) / math.prod(self.example.sizes.values())

    def is_quick(self, sizes: Sizes, paths: Sequence[Path]) -> bool:
        """Enough so for a probe that is made on the off chance."""
        path = _taken_at(sizes, paths)
        computed = path.bytes_computed(sizes)
        slowdown = max(self._growth(sizes), computed / path.bytes_computed(self.example.sizes))
        if path.has_loops:  # they may be nested
            slowdown *= self._growth(sizes)
        elif computed < _FAST_BYTES:
            return True
        return self.call_seconds * slowdown < _QUICK_SECONDS

    def can_afford(self, sizes: Sizes, paths: Sequence[Path]) -> bool:
        example = self.example.sizes
        growth = self._growth(sizes)
        if growth <= 1:
            return True
        if any(all(sizes[name] >= each[name] for name in sizes) for each in self._out_of_memory):
            return False
        if not paths:
            return growth <= _GROWTH_BEFORE_CAPTURE
        path = _taken_at(sizes, paths)
        inputs = 8 * self.elements(sizes)
        largest = max(inputs, path.largest_tensor(sizes))
        if largest * _LIVE_TENSORS > memory.available() / 2:
            return False
        quickest = self.call_seconds
        slowdown = path.bytes_computed(sizes) / path.bytes_computed(example)
        if path.has_loops:  # its one iteration says nothing of their number
            return bool(quickest * max(growth, slowdown) <= _LONGEST_PROBE_SECONDS)
        is_small = path.bytes_computed(sizes) + inputs < _FAST_BYTES
        return is_small or growth <= 3 or quickest * slowdown <= _LONGEST_PROBE_SECONDS

    def rows_are_independent(self) -> bool:
        """Whether a batch's answer is its samples' answers, one after the other."""
        axis = batch_axis(self._eager.inputs)
        probe = axis and next((p for p in self.generated_probes if p.sizes[axis.name] > 1), None)
        if not probe:
            return False
        inputs = probe.inputs
        try:
            rows = [
                self._eager([each[k : k + 1] for each in inputs]) for k in range(len(inputs[0]))
            ]
            joined = [np.concatenate(each) for each in zip(*rows, strict=True)]
        except Rejected, ValueError:
            return False
        return not any(compare(*pair).problem for pair in zip(probe.outputs, joined, strict=True))

    def require_free_axes(self) -> None:
        for name, size in self.example.sizes.items():
            if all(probe.sizes[name] == size for probe in self.probes):
                reasons = (each for each in self.rejections if f"{name}={size}" not in each)
                raise ExportError(
                    f"the axis {name!r} was asked to be free, but the model itself takes no size "
                    f"that was tried but {size}; at {next(reasons, 'larger sizes: out of memory')}"
                    f"\nTo fix it: leave {name!r} fixed."
                )

    def outputs(self) -> list[OutputSpec]:
        specs = []
        dtypes = [str(each.dtype) for each in self.example.outputs]
        for position, name in enumerate(self._eager.output_names):
            shapes = [probe.output_shapes[position] for probe in self.probes]
            rank = max(map(len, shapes))
            columns = zip(*(shape for shape in shapes if len(shape) == rank), strict=True)
            dims = tuple(column[0] if len(set(column)) == 1 else None for column in columns)
            specs.append(OutputSpec(name=name, dtype=dtypes[position], shape=dims))
        return specs
