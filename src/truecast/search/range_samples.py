"""Samples at sizes across the declared ranges, made from the real ones, for judging lossy files."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import numpy as np

from truecast import memory
from truecast.capture.eager import Rejected
from truecast.capture.probing import Prober
from truecast.capture.program import Path as TracedPath
from truecast.checks.resampling import Resampler
from truecast.checks.store import save_arrays
from truecast.data.samples import digest
from truecast.search.evidence import Stored
from truecast.search.reference_outputs import ReferenceOutputs
from truecast.search.sample_batches import SECOND_BATCH_SIZE
from truecast.spec import Array, Axis, Sizes, batch_axis, describe_sizes, sizes_of

_TYPICAL_PERCENTILES = (5, 95)
_MAX_SOURCE_COUNT = 64
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 2, 32
_MAX_REJECTION_COUNT = 4
_MAX_ALTERNATIVE_COUNT = 6
_SECONDS_PER_SIZE = 3.0
_BYTES_PER_SIZE = 32e6
_MEMORY_FRACTION = 0.4
# An axis without an upper bound is followed until a call passes one of these limits.
_MAX_UNBOUNDED_SIZE = 16384
_MAX_UNBOUNDED_ELEMENTS = 1 << 23
_MAX_SLOWDOWN, _QUICK_CALL_SECONDS = 20, 1.0
_LARGE_BATCH_SIZES = (256, 64, 16, 8)
_USUAL_BATCH_SIZE = 16


@dataclass(frozen=True, eq=False)
class SizePoint:
    sizes: Sizes
    """The axes that are not named keep each source sample's size."""
    samples: Sequence[Stored]
    """Empty if none could be made or run, so that nothing is known of these sizes."""
    is_required: bool = False


@dataclass(frozen=True)
class RangeSamples:
    typical: dict[str, tuple[int, int]]
    """For each dynamic axis, the sizes that the test split covers itself."""
    reached: dict[str, tuple[int, int | None]]
    """For each dynamic axis, the sizes that `points` span."""
    points: Sequence[SizePoint]


class RangeSampler:
    def __init__(
        self,
        references: ReferenceOutputs,
        sources: Sequence[Stored],
        prober: Prober,
        paths: Sequence[TracedPath],
        directory: Path,
        axes: Mapping[str, Axis] | None = None,
    ) -> None:
        """`axes` are the ranges to span, by default the model's."""
        self._references = references
        self._specs = references.reference.inputs
        self._prober = prober
        self._paths = paths
        self._stems = (directory / f"range-{index}" for index in count())
        self._axes = axes or prober.space.axes
        self._source_sizes = [sizes_of(self._specs, source.shapes) for source in sources]
        self._resampler = Resampler(self._specs, [s.inputs for s in sources[:_MAX_SOURCE_COUNT]])
        self._median_sizes = {
            name: sorted(sizes[name] for sizes in self._source_sizes)[len(sources) // 2]
            for name in self._axes
        }
        self._typical = {name: self._compute_typical_range(name) for name in self._axes}
        self._largest_call = prober.example.sizes, prober.call_seconds
        if math.prod(self._median_sizes.values()) > 2 * math.prod(prober.example.sizes.values()):
            self._accepts(self._median_sizes)
        self._max_call_seconds = max(_MAX_SLOWDOWN * self._largest_call[1], _QUICK_CALL_SECONDS)

    def _compute_typical_range(self, name: str) -> tuple[int, int]:
        """Return the sizes at which the test split has enough samples to speak for itself."""
        median = self._median_sizes[name]
        sizes = [s[name] for s in self._source_sizes if median / 2 <= s[name] <= 2 * median]
        low, high = np.percentile(sizes, _TYPICAL_PERCENTILES, method="nearest").tolist()
        return low, high

    def _accepts(self, sizes: Sizes) -> bool:
        return self._run_reference(next(self._resampler.generate_inputs(sizes)), sizes) is not None

    def _run_reference(self, inputs: list[Array], sizes: Sizes) -> list[Array] | None:
        start = time.perf_counter()
        try:
            with memory.ceiling(_MEMORY_FRACTION):
                outputs = self._references.reference(inputs)
        except Rejected:
            return None
        full_sizes, seconds = self._median_sizes | dict(sizes), time.perf_counter() - start
        if full_sizes == self._largest_call[0]:  # the quickest, since a busy moment stalls a call
            self._largest_call = full_sizes, min(seconds, self._largest_call[1])
        elif math.prod(full_sizes.values()) > math.prod(self._largest_call[0].values()):
            self._largest_call = full_sizes, seconds
        return outputs

    def build_point(self, sizes: Sizes, is_required: bool = False) -> SizePoint:
        """Make as many different samples at `sizes` as the limits on time and bytes allow."""
        samples: dict[str, Stored] = {}
        deadline, total_bytes, rejection_count = time.monotonic() + _SECONDS_PER_SIZE, 0, 0
        for inputs in islice(self._resampler.generate_inputs(sizes), _MAX_SAMPLE_COUNT):
            if (key := digest(inputs)) in samples:
                continue
            if (outputs := self._run_reference(inputs, sizes)) is None:
                if (rejection_count := rejection_count + 1) >= _MAX_REJECTION_COUNT:
                    break
                continue
            name, shapes = f"made at {describe_sizes(sizes)}", tuple(a.shape for a in inputs)
            file = save_arrays(next(self._stems), inputs)
            samples[key] = Stored(name, file, shapes, (), key, (key,))
            self._references.store_outputs(samples[key], outputs)
            total_bytes += sum(array.nbytes for array in (*inputs, *outputs))
            is_spent = total_bytes > _BYTES_PER_SIZE or time.monotonic() > deadline
            if is_spent and len(samples) >= _MIN_SAMPLE_COUNT:
                break
        return SizePoint(sizes, list(samples.values()), is_required)

    def _can_afford(self, sizes: Sizes) -> bool:
        full_sizes = self._median_sizes | dict(sizes)
        if not self._prober.can_afford(full_sizes, self._paths):
            return False
        grown = [name for name, size in sizes.items() if size > self._typical[name][1]]
        if all(self._axes[name].high for name in grown):
            return True
        last_sizes, last_seconds = self._largest_call
        growth = math.prod(full_sizes.values()) / math.prod(last_sizes.values())
        return (
            last_seconds * growth <= self._max_call_seconds
            and self._prober.elements(full_sizes) <= _MAX_UNBOUNDED_ELEMENTS
        )

    def _build_nearest_point(self, sizes: Sizes) -> SizePoint | None:
        """Try `sizes`, then rounder and square ones, for a model that takes only those."""
        rounded = islice(self._prober.space.near(sizes), _MAX_ALTERNATIVE_COUNT)
        alternatives = ({name: choice[name] for name in sizes} for choice in rounded)
        choices = {tuple(choice.values()): choice for choice in (sizes, *alternatives)}
        points = map(self.build_point, filter(self._can_afford, choices.values()))
        return next((point for point in points if point.samples), None)

    def _scale_sizes(self, start: Sizes, factor: float) -> dict[str, int]:
        return {
            name: self._axes[name].at_most(round(size * factor)) for name, size in start.items()
        }

    def _bisect_limit(self, accepted: Sizes, rejected: Sizes) -> Sizes:
        """Return the sizes nearest to `rejected` that the model accepts."""
        is_upward = sum(rejected.values()) > sum(accepted.values())
        while not is_upward or self._largest_call[1] < _QUICK_CALL_SECONDS:
            middle = {
                name: self._axes[name].at_most((size + rejected[name]) // 2)
                for name, size in accepted.items()
            }
            if middle in (accepted, rejected):
                break
            if self._accepts(middle):
                accepted = middle
            else:
                rejected = middle
        return accepted

    def _follow_axes(self, names: Sequence[str], is_upward: bool) -> Iterator[SizePoint]:
        """Double or halve all of `names`, from the typical sizes to their bounds."""
        start = previous = {name: self._typical[name][is_upward] for name in names}
        for step in count(1):
            # Far from the data the errors change slowly, and the calls cost most.
            factor = 2.0 ** (max(step, 2 * step - 3) * (1 if is_upward else -1))
            sizes = self._scale_sizes(start, factor)
            for name in (name for name in names if not self._axes[name].high):
                limit = max(_MAX_UNBOUNDED_SIZE, 4 * start[name])
                sizes[name] = self._axes[name].at_most(min(sizes[name], limit))
            if sizes == previous or not self._can_afford(sizes):
                return
            point = self._build_nearest_point(sizes)
            if point:
                yield point
            # A rounder size nearby stands for `sizes`; one far short of them is the model's limit.
            if not point or abs(math.log2(sum(point.sizes.values()) / sum(sizes.values()))) > 0.5:
                accepted = point.sizes if point else previous
                if (limit_sizes := self._bisect_limit(accepted, sizes)) != accepted:
                    yield self.build_point(limit_sizes)
                return
            previous = sizes

    def _build_known_end(
        self, names: Sequence[str], known_sizes: Sequence[Sizes], is_upward: bool
    ) -> Iterator[SizePoint]:
        """Yield a point at the largest or smallest sizes of the user's own inputs."""
        select = max if is_upward else min
        typical = {name: self._typical[name][is_upward] for name in names}
        ends = {name: select(typical[name], *(s[name] for s in known_sizes)) for name in names}
        if (sizes := self._scale_sizes(ends, 1)) != typical:
            point = self.build_point(sizes)
            yield from [point] if point.samples else []

    def _build_large_batch(self, name: str) -> Iterator[SizePoint]:
        """Independent rows interact only through dynamic quantization, which one size shows."""
        for size in map(self._axes[name].at_most, _LARGE_BATCH_SIZES):
            is_quick = self._prober.call_seconds * size < _QUICK_CALL_SECONDS
            full_sizes = self._median_sizes | {name: size}
            is_small = self._prober.elements(full_sizes) <= _MAX_UNBOUNDED_ELEMENTS
            if size > self._typical[name][1] and is_quick and is_small:
                yield from (
                    self.build_point({name: n})
                    for n in {size, min(size, self._axes[name].at_most(_USUAL_BATCH_SIZE))}
                )
                return

    def _build_branch_points(self, points: Sequence[SizePoint]) -> Iterator[SizePoint]:
        """Cover each branch on sizes that the typical sizes and `points` leave out."""
        made = [sizes_of(self._specs, sample.shapes) for p in points for sample in p.samples]
        for path in self._paths:
            taking_count = sum(map(path.takes, self._source_sizes))
            if taking_count < len(self._source_sizes) / 10 and not any(map(path.takes, made)):
                is_affordable = self._prober.can_afford(path.sizes, self._paths)
                yield self.build_point(path.sizes) if is_affordable else SizePoint(path.sizes, ())

    def build_samples(
        self, required_sizes: Sequence[Sizes], data: Sequence[Stored]
    ) -> RangeSamples:
        """Return samples that span each range, as far as the model, time and memory allow.

        They reach at least the sizes of the example and of `data`.
        """
        known_sizes = [self._prober.example.sizes, *(sizes_of(self._specs, s.shapes) for s in data)]
        batch = batch_axis(self._specs) if self._prober.rows_are_independent() else None
        names = [name for name in self._axes if not (batch and name == batch.name)]
        points = [self.build_point(sizes, is_required=True) for sizes in required_sizes]
        for is_upward in (False, True) if names else ():
            joint = [point for point in self._follow_axes(names, is_upward) if point.samples]
            points += joint
            made_sizes = [point.sizes for point in points]
            known_end = self._build_known_end(names, known_sizes, is_upward)
            points += [point for point in known_end if point.sizes not in made_sizes]
            for name in names if joint and len(names) > 1 else ():
                alone = self._build_nearest_point({name: joint[-1].sizes[name]})
                points += [alone] if alone and alone.sizes[name] == joint[-1].sizes[name] else []
        reached: dict[str, tuple[int, int | None]] = {}
        for name in names:
            sizes = [p.sizes[name] for p in points if p.samples and name in p.sizes]
            reached[name] = min(*self._typical[name], *sizes), max(*self._typical[name], *sizes)
        if batch:
            low, high = self._typical[batch.name]
            self._typical[batch.name] = low, max(high, batch.at_most(SECOND_BATCH_SIZE))
            reached[batch.name] = batch.low, batch.high
            points += self._build_large_batch(batch.name)
        points += list(self._build_branch_points(points))
        return RangeSamples(self._typical, reached, points)
