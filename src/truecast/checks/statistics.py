"""What a sample of losses, answers or times says about all the others."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from truecast.checks.losses import SampleLoss
from truecast.spec import Array

RISK = 0.05
_Z = 1.96
_RESAMPLES = 4000
_TOP1_DROP = 0.01
_CLEARLY_FASTER = 1.05
_POLISH_ITERATIONS = 4


def upper_bound(
    losses: Array, groups: Sequence[str], risk: float = RISK, weights: Array | None = None
) -> float:
    """A one-sided bootstrap bound on the mean. Samples of one group are drawn together."""
    weights = np.ones(len(losses)) if weights is None else weights
    losses, weights, names = (
        losses[weights > 0],
        weights[weights > 0],
        np.array(groups)[weights > 0],
    )
    if not np.isfinite(losses).all():
        return math.inf
    if not losses.size:
        return 0.0
    _, members = np.unique(names, return_inverse=True)
    sums, totals = np.bincount(members, losses * weights), np.bincount(members, weights)
    drawn = np.random.default_rng(0).integers(len(sums), size=(_RESAMPLES, len(sums)))
    return float(np.quantile(sums[drawn].sum(1) / totals[drawn].sum(1), 1 - risk))


@dataclass(frozen=True)
class WeightedLosses:
    """One loss and one weight for each sample."""

    losses: Array
    weights: Array

    @property
    def mean(self) -> float:
        counted = self.weights > 0
        if not counted.any():
            return 0.0
        return float(np.average(self.losses[counted], weights=self.weights[counted]))

    def compute_bound(self, groups: Sequence[str], risk: float) -> float:
        return upper_bound(self.losses, groups, risk, self.weights)


@dataclass(frozen=True)
class LossSummary:
    by_sample: WeightedLosses
    by_class: WeightedLosses | None
    """Weighted so that each predicted class counts alike; None with fewer than two classes."""

    @property
    def worst_mean(self) -> float:
        return max(self.by_sample.mean, self.by_class.mean if self.by_class else 0.0)


def summarize_losses(losses: Sequence[SampleLoss]) -> LossSummary:
    means = np.array([loss.mean for loss in losses])
    by_sample = WeightedLosses(means, 1.0 * ~np.isnan(means))
    class_sizes = Counter[int]()
    for loss in losses:
        class_sizes.update({class_id: count for class_id, (_, count) in loss.by_class.items()})
    if len(class_sizes) < 2:
        return LossSummary(by_sample, None)
    totals = np.zeros((len(losses), 2))
    for index, loss in enumerate(losses):
        sizes = np.array([class_sizes[class_id] for class_id in loss.by_class])
        totals[index] = (1 / sizes) @ np.reshape(list(loss.by_class.values()), (-1, 2))
    sums, weights = totals.T
    return LossSummary(by_sample, WeightedLosses(sums / np.maximum(weights, 1e-300), weights))


def samples_to_settle(count: int, mean: float, bound: float, allowed: float) -> int:
    """How many samples would bring the bound inside the budget, if the mean stayed where it is."""
    return math.ceil(count * ((bound - mean) / (allowed - mean)) ** 2) + 1


def top1_drop_is_real(reference_right: Array, actual_right: Array) -> bool:
    """A drop of over one point that McNemar's exact test does not put down to chance."""
    lost = int((reference_right & ~actual_right).sum())
    gained = int((~reference_right & actual_right).sum())
    if lost - gained <= _TOP1_DROP * len(reference_right):
        return False
    changed = lost + gained
    return bool(sum(math.comb(changed, k) for k in range(gained + 1)) / 2**changed < RISK)


def share_interval(hits: Sequence[float]) -> tuple[float, float]:
    """Wilson's, at 95%."""
    share, spread = float(np.mean(hits)), _Z**2 / len(hits)
    half = math.sqrt(spread * (share * (1 - share) + spread / 4))
    return (share + spread / 2 - half) / (1 + spread), (share + spread / 2 + half) / (1 + spread)


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    mean, half = (
        float(np.mean(values)),
        _Z * float(np.std(values)) / math.sqrt(max(len(values) - 1, 1)),
    )
    return mean - half, mean + half


def _ratios(times: Sequence[float], baseline: Sequence[float]) -> Array:
    """Over the rounds that both took part in."""
    return np.array([slow / fast for fast, slow in zip(times, baseline, strict=False)])


def speed_ratio(times: Sequence[float], baseline: Sequence[float]) -> float:
    """How many times faster, from rounds that were interleaved, so that noise hit both alike."""
    return float(np.median(_ratios(times, baseline)))


def estimate_latencies[Key: Hashable](rounds: Mapping[Key, Sequence[float]]) -> dict[Key, float]:
    """Return one latency for each key, from interleaved rounds that some keys left early.

    Each time is taken for a latency times its round's drift, and median polish separates the two.
    """
    log_times = np.full((len(rounds), max(map(len, rounds.values()), default=0)), np.nan)
    for row, times in zip(log_times, rounds.values(), strict=True):
        row[: len(times)] = np.log(times)
    complete = log_times[~np.isnan(log_times).any(1)]  # only these show how all rounds compare
    drifts = np.median(complete - np.median(complete, 1, keepdims=True), 0)
    for _ in range(_POLISH_ITERATIONS):
        latencies = np.nanmedian(log_times - (drifts - np.median(drifts)), 1)
        drifts = np.nanmedian(log_times - latencies[:, None], 0)
    return dict(zip(rounds, np.exp(latencies).tolist(), strict=True))


def is_clearly_faster(times: Sequence[float], baseline: Sequence[float], speedup: float) -> bool:
    """Return whether `speedup` has a margin, and most interleaved rounds agree with it."""
    return bool(speedup >= _CLEARLY_FASTER and np.mean(_ratios(times, baseline) > 1) >= 0.75)
