"""The user's data, shuffled and split into calibration, choice and verdict samples on disk."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from truecast.bundle.manifest import DataUse
from truecast.checks.store import load_arrays, save_arrays
from truecast.data.samples import (
    Data,
    Sample,
    batch_key,
    batched,
    digest,
    read_checked,
    smallest_batch,
)
from truecast.search.rare_samples import RareSampleCollector, ReadSample, compute_input_magnitude
from truecast.spec import Array, InputSpec

FEWEST = 64
ASSUMED_PIXEL_RANGE = (0, 1)
_FEWEST_BATCHES = 32
_ENOUGH = 150
_MOST = 1000
_MOST_READ = 50_000
_MOST_FOR_CHOICE = 128
_SCAN_SECONDS = 4  # after the draw: so long for extreme values, and as long again for rare labels

Use = Literal["verdict", "calibration", "choice"]
"""What the samples are needed for. Each includes those before it."""


@dataclass(frozen=True)
class Stored:
    name: str
    inputs_file: Path
    shapes: tuple[tuple[int, ...], ...]
    labels: tuple[int, ...]
    """One for each row, or none."""
    group: str
    digests: tuple[str, ...]
    magnitude: float = 0.0

    @property
    def inputs(self) -> list[Array]:
        return load_arrays(self.inputs_file)


def _take(groups: Iterator[list[Stored]], count: int) -> list[Stored]:
    part: list[Stored] = []
    while len(part) < count and (group := next(groups, None)):
        part += group
    return part


class Evidence:
    """Samples are read one at a time, and at most a thousand are kept, drawn evenly."""

    def __init__(
        self,
        data: Data,
        specs: Sequence[InputSpec],
        folder: Path,
        seed: int,
        use: Use,
        unwanted: Collection[str] = (),
        most_for_calibration: int = _MOST_FOR_CHOICE,
    ) -> None:
        self.is_demonstration = data.is_demonstration
        self.assumed_pixel_range = ASSUMED_PIXEL_RANGE if data.guesses_pixels else None
        self.count = self._batches = 0
        self._specs = specs
        self._padding = data.padding
        self.is_padded = bool(data.padding)
        self._folder = folder
        self._rng = np.random.default_rng(seed)
        self._rows = smallest_batch(specs)
        self._seen = set(unwanted)
        self._fewest = FEWEST // 2 if use == "verdict" else FEWEST
        self.calibration: list[Stored] = []
        self.choice: list[Stored] = []
        self.unused: list[Stored] = []
        """Samples that no split needs. They may hold a rare class."""
        self.is_verdict_held_out = True
        if use == "verdict":
            self.verdict = self._stored(data.held_out, "held-out", _MOST)
            is_split = len(self.verdict) >= FEWEST // 2
            rare, self.unused = self.unused, []
            rest = self._stored(data.samples, "sample", _MOST)
            self.unused += rest
            self.verdict += rare
            if not is_split:
                self.verdict, self.unused = self.verdict + self.unused, []
        else:
            self._split(data, use == "choice", most_for_calibration)

    def _split(self, data: Data, has_choice: bool, wanted: int) -> None:
        held_out = self._stored(data.held_out, "held-out", _MOST)
        held_out, held_out_count, self.unused = held_out + self.unused, self.count, []
        stored = self._stored(data.samples, "sample", max(_MOST, 4 * wanted))
        # Duplicates are gone by now, so they cannot make up a split.
        is_split = min(held_out_count, self.count - held_out_count) >= FEWEST // 2
        self.is_verdict_held_out = is_split = is_split and len(held_out) >= _FEWEST_BATCHES // 2
        stored += [] if is_split else held_out
        shuffled = self._shuffled_groups(stored)
        share = len(stored) // (4 if not is_split else 2 if has_choice else 1)
        self.calibration = _take(shuffled, min(len(stored) if self.shortage else share, wanted))
        self.choice = _take(shuffled, min(share, _MOST_FOR_CHOICE)) if has_choice else []
        rest = _take(shuffled, self.count)
        self.verdict = held_out if is_split else rest
        self.unused += rest if is_split else []

    def _shuffled_groups(self, samples: Iterable[Stored]) -> Iterator[list[Stored]]:
        groups: dict[str, list[Stored]] = defaultdict(list)
        for sample in samples:
            groups[sample.group].append(sample)
        return (groups[name] for name in self._rng.permutation(list(groups)))

    def thin(self, affordable: float, has_classes: bool) -> None:
        """To about this many verdict samples, and half as many for the choice.

        It has to come before any file is judged, so that no result decides which are kept.
        """
        count = int(max(min(affordable, _MOST), _ENOUGH if has_classes else FEWEST))
        if len(self.verdict) > count:
            groups = self._shuffled_groups(self.verdict)
            self.verdict = _take(groups, count)
            self.unused += _take(groups, _MOST)
        self.unused += self.choice[count // 2 :]
        del self.choice[count // 2 :]

    def sort_unused(self) -> None:
        """Put first those likeliest to be of a rare class: by their label, then by their values."""
        counts = Counter(sample.labels for sample in self.all_samples)
        self.unused.sort(key=lambda s: (min(counts[s.labels], FEWEST // 2), -s.magnitude))

    def select_verdict(self, predicate: Callable[[Stored], bool]) -> Evidence:
        """Return a copy that has only the verdict samples for which `predicate` holds."""
        selection = copy(self)
        selection.verdict = list(filter(predicate, self.verdict))
        selection._batches = len(selection.verdict)
        selection.count = min(self.count, selection._batches * self._rows)
        return selection

    @property
    def samples(self) -> list[Stored]:
        return [*self.calibration, *self.choice, *self.verdict]

    @property
    def all_samples(self) -> list[Stored]:
        return [*self.samples, *self.unused]

    @property
    def shortage(self) -> str | None:
        if self.count < self._fewest:
            return f"at least {self._fewest} different samples are needed, not {self.count}"
        if self._batches < _FEWEST_BATCHES:
            return f"at least {_FEWEST_BATCHES} batches of {self._rows} samples are needed"
        return None

    def use(self) -> DataUse:
        return DataUse(
            calibration=len(self.calibration),
            choice=len(self.choice),
            verdict=len(self.verdict),
            demonstration=self.is_demonstration,
            assumed_pixel_range=self.assumed_pixel_range,
            fitted_on=sorted({d for each in self.calibration + self.choice for d in each.digests}),
        )

    def joined(self, members: Sequence[Stored], stem: Path) -> Stored:
        arrays = batched([member.inputs for member in members], self._padding)
        return Stored(
            members[0].name,
            save_arrays(stem, arrays),
            tuple(each.shape for each in arrays),
            tuple(label for member in members for label in member.labels),
            members[0].group,
            tuple(each for member in members for each in member.digests),
        )

    def chunks(self, samples: Iterable[Stored], size: int) -> Iterator[list[Stored]]:
        """Of samples that can make a batch. The last of each shape may be short."""
        waiting: dict[object, list[Stored]] = defaultdict(list)
        for sample in samples:
            key = batch_key(sample.shapes, self._padding)
            waiting[key].append(sample)
            if len(waiting[key]) == size:
                yield waiting.pop(key)
        yield from waiting.values()

    def _stored(self, samples: Iterable[Sample], stem: str, most: int) -> list[Stored]:
        drawn = self._drawn(samples, stem, min(most * self._rows, max(most, _MOST)))
        stored = self._in_batches(drawn, stem)
        self.count += len(drawn)
        self._batches += len(stored)
        return stored

    def _store(self, item: ReadSample, stem: str) -> Stored:
        sample, file = item.sample, save_arrays(self._folder / stem, item.arrays)
        labels = () if sample.label is None else (sample.label,)
        shapes, group = tuple(array.shape for array in item.arrays), sample.group or sample.name
        return Stored(sample.name, file, shapes, labels, group, (item.digest,), item.magnitude)

    def _drawn(self, samples: Iterable[Sample], stem: str, most: int) -> list[Stored]:
        """Return `most` different samples, drawn evenly. Rare ones beyond them go to `unused`."""
        is_shuffled = isinstance(samples, Sequence)
        if isinstance(samples, Sequence):  # no need to read all those that will not be kept
            indices = self._rng.choice(len(samples), min(len(samples), _MOST_READ), replace=False)
            samples = map(samples.__getitem__, indices.tolist())
        kept: list[Stored] = []
        collector, before, full_time = RareSampleCollector(), len(self._seen), math.inf
        for sample in islice(samples, _MOST_READ):
            scan_seconds = time.monotonic() - full_time
            if scan_seconds > 2 * _SCAN_SECONDS:
                break
            if scan_seconds > _SCAN_SECONDS and not collector.needs_label(sample.label):
                continue
            arrays = read_checked(sample, self._specs)
            if (mark := digest(arrays)) in self._seen:  # it could sit on both sides of the split
                continue
            self._seen.add(mark)
            collector.add(item := ReadSample(compute_input_magnitude(arrays), mark, sample, arrays))
            slot = len(kept)
            if slot == most and not is_shuffled:
                slot = int(self._rng.integers(len(self._seen) - before))
            if slot < most:
                kept[slot : slot + 1] = [self._store(item, f"{stem}-{slot}")]
                full_time = time.monotonic() if is_shuffled and len(kept) == most else math.inf
        labels = [label for sample in kept for label in sample.labels]
        rare = collector.select(labels, [sample.magnitude for sample in kept])
        new_items = {item.digest: item for item in rare if self._rows == 1}
        for stored in kept:
            new_items.pop(stored.digests[0], None)
        self.unused += [self._store(item, f"{stem}-{key}") for key, item in new_items.items()]
        return kept

    def _in_batches(self, samples: list[Stored], stem: str) -> list[Stored]:
        """Single rows are put together where the model takes no batch of one."""
        if self._rows == 1:
            return samples
        whole = [each for each in samples if each.shapes[0][0] != 1]
        rows = [each for each in samples if each.shapes[0][0] == 1]
        rows.sort(key=lambda each: each.group if each.group != each.name else each.digests[0])
        full = (members for members in self.chunks(rows, self._rows) if len(members) == self._rows)
        return whole + [
            self.joined(members, self._folder / f"{stem}-batch-{k}")
            for k, members in enumerate(full)
        ]
