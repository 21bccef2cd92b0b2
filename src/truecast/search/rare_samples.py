"""Keeping the samples that a random draw from a large data set would lose."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from truecast.data.samples import Sample
from truecast.spec import Array, Arrays

_MAX_LABEL_COUNT = 32  # with more classes, most are missing from any draw
_SAMPLES_PER_LABEL = 4
_MAX_OUTLIER_COUNT = 8
_OUTLIER_PERCENTILE, _OUTLIER_FACTOR = 98, 1.25


def compute_input_magnitude(arrays: Arrays) -> float:
    """Return the largest finite float in `arrays`, which is what int8 would clip."""
    floats = (array[np.isfinite(array)] for array in arrays if array.dtype.kind == "f")
    return max((float(np.abs(values).max(initial=0)) for values in floats), default=0.0)


@dataclass(frozen=True, order=True)
class ReadSample:
    magnitude: float
    digest: str
    sample: Sample = field(compare=False)
    arrays: list[Array] = field(compare=False)


class RareSampleCollector:
    """Holds a few samples of each label, and those with the largest values."""

    def __init__(self) -> None:
        self._by_label: dict[int, list[ReadSample]] = defaultdict(list)
        self._largest: list[ReadSample] = []

    def needs_label(self, label: int | None) -> bool:
        if label is None or len(self._by_label) > _MAX_LABEL_COUNT:
            return False
        return len(self._by_label[label]) < _SAMPLES_PER_LABEL

    def add(self, item: ReadSample) -> None:
        if item.sample.label is not None and self.needs_label(item.sample.label):
            self._by_label[item.sample.label].append(item)
        heapq.heappush(self._largest, item)
        if len(self._largest) > _MAX_OUTLIER_COUNT:
            heapq.heappop(self._largest)

    def select(self, labels: Sequence[int], magnitudes: Sequence[float]) -> Iterator[ReadSample]:
        """Yield those that are rare among drawn samples with these `labels` and `magnitudes`."""
        counts = Counter(labels)
        for label, items in (
            self._by_label.items() if len(self._by_label) <= _MAX_LABEL_COUNT else ()
        ):
            yield from items if counts[label] < _SAMPLES_PER_LABEL else ()
        threshold = _OUTLIER_FACTOR * np.percentile(magnitudes or [0], _OUTLIER_PERCENTILE)
        yield from (item for item in self._largest if item.magnitude > threshold)
