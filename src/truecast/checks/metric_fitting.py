"""Fitting an output's metric to the reference's outputs, and making sure that it can fail."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from truecast.checks.budgets import MEASURES, Budget, class_axis, peak_of
from truecast.checks.exact import ChannelSizes, channel_sizes, compare, ordinary
from truecast.checks.losses import OutputMetric, compute_magnitude
from truecast.checks.padding import Positions
from truecast.checks.probabilities import find_normalized_axis
from truecast.checks.statistics import summarize_losses
from truecast.checks.values import tiled
from truecast.spec import Array, OutputSpec

_MAX_IMAGE_CHANNEL_COUNT = 16
_CHANNEL_PERCENTILE = 98
_OUTLIER_DEVIATIONS = 10  # median absolute deviations, about 7 standard ones
_MAX_STATED_FRACTION = 0.5  # of the baseline loss, for a limit that the user chose


def _find_class_axis(spec: OutputSpec, references: Sequence[Array]) -> int | None:
    if spec.kind == "probabilities":
        return find_normalized_axis(spec, references)
    has_rank = all(array.ndim == len(spec.shape) for array in references)
    return class_axis(spec.shape) if spec.kind == "logits" and has_rank else None


def _compute_inlier_range(references: Sequence[Array]) -> tuple[float, float]:
    magnitudes = np.array(list(map(compute_magnitude, references)))
    center = float(np.median(magnitudes))
    radius = _OUTLIER_DEVIATIONS * float(np.median(np.abs(magnitudes - center)))
    return center - radius, center + radius


def _compute_channel_fractions(
    spec: OutputSpec, references: Sequence[Array], max_size: float
) -> ChannelSizes:
    """Return the magnitudes of small channels, pooled so that no one sample decides."""
    rank, fractions = len(spec.shape), {}
    arrays = [a for a in references if a.ndim == rank and a.size and a.dtype.kind == "f"]
    magnitudes = [np.abs(np.where(ordinary(array), array, 0)) for array in arrays]
    for axis, size in enumerate(spec.shape):
        if size and 1 < size <= max_size and {array.shape[axis] for array in arrays} == {size}:
            other_axes = tuple(index for index in range(rank) if index != axis)
            peaks = [magnitude.max(other_axes) for magnitude in magnitudes]
            pooled = np.percentile(peaks, _CHANNEL_PERCENTILE, axis=0)
            if small := channel_sizes([pooled]):
                fractions[axis] = small[0]
    return fractions


def fit_metric(spec: OutputSpec, limit: float, references: Sequence[Array]) -> OutputMetric:
    """Return the metric for `spec`, with its class axis and scales taken from `references`."""
    budget = Budget(
        output=spec.name,
        kind=spec.kind,
        limit=limit,
        class_axis=_find_class_axis(spec, references),
        peak=peak_of(references) if spec.kind == "image" else 1.0,
    )
    if spec.kind not in ("tensor", "image"):
        return OutputMetric(budget)
    max_size = _MAX_IMAGE_CHANNEL_COUNT if spec.kind == "image" else math.inf
    channels = _compute_channel_fractions(spec, references, max_size)
    return OutputMetric(budget, channels, _compute_inlier_range(references))


def _compute_constant_output(metric: OutputMetric, references: Sequence[Array]) -> Array:
    """Return the one output that is nearest to all `references`."""
    shape = sorted(references, key=np.size)[len(references) // 2].shape
    arrays = [tiled(array, shape) for array in references if array.ndim == len(shape)]
    if arrays[0].dtype.kind != "f":
        return np.asarray(np.sort(arrays, 0)[len(arrays) // 2])
    arrays = [np.nan_to_num(array, posinf=1e30, neginf=-1e30) for array in arrays]
    if metric.budget.kind not in ("logits", "multilabel"):
        return np.asarray(np.mean(arrays, 0, dtype=np.float64))
    probabilities = (np.exp(metric.compute_log_probabilities(array)) for array in arrays)
    logits = np.log(sum(probabilities) / len(arrays) + 1e-30)
    return np.asarray(logits[0] - logits[1] if metric.budget.class_axis is None else logits)


def _generate_wrong_outputs(
    metric: OutputMetric, references: Sequence[Array]
) -> Iterator[list[Array]]:
    order = np.random.default_rng(0).permutation(len(references))
    successors = dict(zip(order, np.roll(order, 1), strict=True))  # none is its own
    yield [references[successors[index]] for index in range(len(references))]
    yield [_compute_constant_output(metric, references)] * len(references)


def compute_baseline_loss(
    metric: OutputMetric, references: Sequence[Array], positions: Sequence[Positions]
) -> float | None:
    """Return the lower loss of shuffled and constant outputs; None if the output never varies."""
    pairs = [pair for pair in zip(references, positions, strict=True) if pair[0].size]
    references = [reference for reference, _ in pairs]
    if not any(compare(references[0], array, metric.channels).problem for array in references[1:]):
        return None
    baselines = []
    for wrong_outputs in _generate_wrong_outputs(metric, references):
        losses = []
        for (reference, masks), wrong in zip(pairs, wrong_outputs, strict=True):
            resize = tiled if wrong.ndim == reference.ndim else np.resize
            wrong = resize(wrong, reference.shape).astype(reference.dtype)
            keeps_value = ~(np.isfinite(reference) & np.isfinite(wrong))
            if reference.ndim and reference.dtype.kind == "f":  # any file gets zeroed padding right
                keeps_value |= ~reference.any(-1, keepdims=True) & (reference.ndim > 2)
            losses.append(
                metric.compute_loss(reference, np.where(keeps_value, reference, wrong), masks)
            )
        baselines.append(summarize_losses(losses).worst_mean)
    return min(baselines) or None


def tighten_metric(metric: OutputMetric, baseline_loss: float) -> OutputMetric:
    """Return `metric` with a limit that an output which ignores its input misses by far."""
    budget, measure = metric.budget, MEASURES[metric.budget.kind]
    is_default = budget.limit == measure.default_limit
    fraction = measure.max_baseline_fraction if is_default else _MAX_STATED_FRACTION
    if fraction * baseline_loss >= budget.allowed_loss:
        return metric
    limit = measure.from_loss(fraction * baseline_loss)
    return replace(metric, budget=budget.model_copy(update={"limit": limit}))
