"""The user's samples as probes: all of them, or the most extreme that fit the time limit."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from truecast.capture.probing import Prober
from truecast.search.evidence import Stored
from truecast.spec import Array

_MAX_TOTAL_SECONDS = 5.0  # of PyTorch; every exact candidate runs the same samples
_MAX_TOTAL_OUTPUT_BYTES = 1 << 30
_MIN_SAMPLE_COUNT = 4


def _compute_statistics(values: Array) -> Iterator[float]:
    finite = values[np.isfinite(values)].astype(np.float64)
    yield from (values.size - finite.size, *values.shape)
    finite = finite if finite.size else np.zeros(1)
    yield from (finite.max(), finite.min(), finite.mean(), finite.std())


def sort_by_extremity(samples: Sequence[Stored]) -> list[Stored]:
    """Return `samples` by their best rank, from either end, in any statistic of their inputs.

    Among equal ranks, the sample that is more standard deviations from the mean comes first.
    """
    shape_counts = Counter(sample.shapes for sample in samples)
    with np.errstate(all="ignore"):
        statistics = np.array(
            [
                [1 / shape_counts[sample.shapes]]
                + [number for values in sample.inputs for number in _compute_statistics(values)]
                for sample in samples
            ]
        )
        z_scores = np.nan_to_num((statistics - statistics.mean(0)) / statistics.std(0))
    z_scores = np.hstack([z_scores, -z_scores])
    ranks = np.argsort(-z_scores, axis=0, kind="stable").argsort(axis=0)
    ranks[z_scores <= 0] = len(samples)  # a constant statistic ranks no sample
    order = np.lexsort((-z_scores.max(axis=1), ranks.min(axis=1)))
    return [samples[index] for index in order]


def probe_samples(prober: Prober, samples: Sequence[Stored]) -> None:
    """Add `samples` to the probes, so that exact files are compared on them too."""
    total_seconds, total_bytes = 0.0, 0
    for index, sample in enumerate(sort_by_extremity(samples) if samples else ()):
        is_over_limit = total_seconds > _MAX_TOTAL_SECONDS or total_bytes > _MAX_TOTAL_OUTPUT_BYTES
        if is_over_limit and index >= _MIN_SAMPLE_COUNT:
            break
        if probe := prober.add_sample(sample.name, sample.inputs_file):
            total_seconds += probe.seconds
            total_bytes += probe.outputs_file.stat().st_size
