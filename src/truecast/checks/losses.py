"""The loss of one output on one sample, by the metric of its kind."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from truecast.checks.budgets import CLASSIFIER_KINDS, Budget
from truecast.checks.exact import ChannelSizes, form_problem, ordinary
from truecast.checks.padding import Positions
from truecast.spec import Array

_MAX_MAGNITUDE = 1e30
MIN_PROBABILITY = 1e-7
_MIN_SCALE = 1e-2  # as in the exact check: of the output's magnitude, or of 1 if that is less
_MAX_CLASS_COUNT = 4096
_NO_POSITIONS = Positions()
_NEGATIVE_CLASS = -1


@dataclass(frozen=True)
class SampleLoss:
    mean: float
    """NaN if there was nothing to compare: the output is empty, or all padding."""
    by_class: Mapping[int, tuple[float, int]] = field(default_factory=dict)
    """For each predicted class, the sum of its positions' losses and their count."""


def _to_float64(array: Array) -> Array:
    return np.nan_to_num(np.clip(array.astype(np.float64), -_MAX_MAGNITUDE, _MAX_MAGNITUDE))


def _sum_by_class(losses: Array, classes: Array) -> dict[int, tuple[float, int]]:
    ids, members = np.unique(classes, return_inverse=True)
    sums, counts = np.bincount(members, losses).tolist(), np.bincount(members).tolist()
    return dict(zip(map(int, ids), zip(sums, counts, strict=True), strict=True))


def _mask_zero_slices(is_zero: Array) -> Array:
    """Return False for each row, column or frame of a batch entry that is zero throughout."""
    is_real = np.ones(is_zero.shape, bool)
    for axis in range(1, is_zero.ndim):
        other_axes = tuple(index for index in range(1, is_zero.ndim) if index != axis)
        is_real &= ~is_zero.all(other_axes, keepdims=True)
    return is_real


@dataclass(frozen=True, eq=False)
class OutputMetric:
    """A budget, with what its metric knows of the output's usual values."""

    budget: Budget
    channels: ChannelSizes = field(default_factory=dict)
    inlier_range: tuple[float, float] = (0.0, math.inf)
    """For a plain tensor: the magnitudes outside which a sample counts as a class of its own."""

    def compute_loss(
        self, reference: Array, actual: Array, positions: Positions = _NO_POSITIONS
    ) -> SampleLoss:
        """Return a loss that is zero for equal outputs, and comparable with `allowed_loss`."""
        if form_problem(reference, actual):
            return SampleLoss(math.inf)
        reference, actual = np.atleast_1d(reference, actual)
        valid = np.broadcast_to(True if positions.valid is None else positions.valid, actual.shape)
        if not valid.any():
            return SampleLoss(math.nan)
        subsets = [valid, *(valid & mask for mask in positions.subsets if self._may_select(mask))]
        if reference.dtype.kind == "f" and self.budget.kind == "tensor":
            error = max(self._compute_relative_error(reference, actual, mask) for mask in subsets)
            return SampleLoss(error, {self._classify_magnitude(reference): (error, 1)})
        losses, is_real, classes = self._compute_position_losses(reference, actual, valid)
        vector_axes = tuple(axis for axis, size in enumerate(losses.shape) if size == 1)
        masks = [is_real & mask.any(vector_axes, keepdims=True) for mask in subsets]
        if not masks[0].any():
            return SampleLoss(math.nan)
        mean = max(float(losses[mask].mean()) for mask in masks if mask.any())
        if classes is None:
            return SampleLoss(mean)
        return SampleLoss(mean, _sum_by_class(losses[masks[0]], classes[masks[0]]))

    def _may_select(self, mask: Array) -> bool:
        """Return whether `mask` selects whole vectors, on which alone the metric is defined."""
        axis = -1 if self.budget.kind == "embedding" else self.budget.class_axis
        return axis is None or mask.shape[axis] == 1

    def _compute_position_losses(
        self, reference: Array, actual: Array, valid: Array
    ) -> tuple[Array, Array, Array | None]:
        """Return each position's loss, whether it is more than a fill value, and its class."""
        is_equal = (reference == actual) | np.isnan(reference)
        if reference.dtype.kind != "f":
            are_classes = int(reference.max()) - int(reference.min()) < _MAX_CLASS_COUNT
            return 1.0 * ~is_equal, np.ones_like(is_equal), reference if are_classes else None
        reference, actual = _to_float64(reference), _to_float64(actual)
        if self.budget.kind in CLASSIFIER_KINDS:
            return self._compute_divergences(reference, actual, valid)
        is_zero = is_equal & (reference == 0)
        if self.budget.kind == "image":
            scale = self.budget.peak * self.compute_channel_fractions(reference)
            return ((reference - actual) / scale) ** 2, _mask_zero_slices(is_zero), None
        norms = np.linalg.norm([reference, actual], axis=-1, keepdims=True).prod(0)
        cosines = (reference * actual).sum(-1, keepdims=True) / np.maximum(norms, 1e-300)
        distances = np.where(is_equal.all(-1, keepdims=True), 0, np.maximum(1 - cosines, 0))
        return distances, ~is_zero.all(-1, keepdims=True), None

    def compute_log_probabilities(self, output: Array) -> Array:
        """Return them along the class axis, or along a new first axis of yes and no."""
        axis = self.budget.class_axis
        if self.budget.kind == "probabilities":
            probabilities = np.stack([output, 1 - output]) if axis is None else output
            return np.asarray(np.log(np.maximum(probabilities, MIN_PROBABILITY)))
        if axis is None:  # a sigmoid is the softmax of the logit and a zero
            output, axis = np.stack([output, np.zeros_like(output)]), 0
        shifted = output - output.max(axis, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))

    def _compute_divergences(
        self, reference: Array, actual: Array, valid: Array
    ) -> tuple[Array, Array, Array | None]:
        axis, is_equal = self.budget.class_axis, reference == actual
        log_p, log_q = (
            self.compute_log_probabilities(np.where(valid, output, -_MAX_MAGNITUDE))
            for output in (reference, actual)
        )
        # The last two terms cancel for distributions, and penalise a sum other than 1.
        terms = np.maximum(np.exp(log_p) * (log_p - log_q - 1) + np.exp(log_q), 0)
        if axis is not None:
            is_fill = is_equal & (reference == reference.max(axis, keepdims=True))
            classes = log_p.argmax(axis, keepdims=True)
            return terms.sum(axis, keepdims=True), ~is_fill.all(axis, keepdims=True), classes
        is_positive = (log_p[0] > log_p[1]) | (log_q[0] > log_q[1])
        labels: Array = np.indices(reference.shape, sparse=True)[1 if reference.ndim > 3 else -1]
        is_fill = is_equal & ((reference == 0) | ~ordinary(reference))
        classes = np.where(is_positive, labels if reference.ndim > 1 else 0, _NEGATIVE_CLASS)
        return terms.sum(0), ~is_fill, classes

    def compute_channel_fractions(self, reference: Array) -> Array:
        """Return each element's channel magnitude, as a fraction of the whole output's."""
        fractions: Array = np.ones([1] * reference.ndim)
        for axis, channel_fractions in self.channels.items():
            if axis < reference.ndim and len(channel_fractions) == reference.shape[axis]:
                shape = [-1 if index == axis else 1 for index in range(reference.ndim)]
                fractions = np.minimum(fractions, channel_fractions.reshape(shape))
        largest = float(np.abs(reference[ordinary(reference)]).max(initial=1))
        return np.asarray(np.maximum(fractions, _MIN_SCALE / largest))

    def group_by_magnitude(self, reference: Array, valid: Array) -> Iterator[tuple[Array, float]]:
        """Yield each group of channels of one order of magnitude, and the norm to judge it by.

        Boxes therefore cannot hide scores, nor can the -1e9 of a mask hide the rest.
        """
        is_inlier, values = ordinary(reference), _to_float64(reference)
        orders = np.ceil(np.log10(self.compute_channel_fractions(reference)))
        floor = _MIN_SCALE * min(float(np.abs(values[is_inlier]).max(initial=0)), 1.0)
        yield valid & ~is_inlier, float(np.linalg.norm(values[valid & ~is_inlier]))
        for order in np.unique(orders):
            group = valid & is_inlier & (orders == order)
            min_norm = floor * math.sqrt(group.sum()) if order < 0 else 0.0
            yield group, max(float(np.linalg.norm(values[group])), min_norm)

    def _compute_relative_error(self, reference: Array, actual: Array, valid: Array) -> float:
        difference = _to_float64(reference) - _to_float64(actual)
        errors = (
            (float(np.linalg.norm(difference[group])), norm)
            for group, norm in self.group_by_magnitude(reference, valid)
        )
        return max(error / max(norm, error, 1e-300) for error, norm in errors)

    def _classify_magnitude(self, reference: Array) -> int:
        magnitude = compute_magnitude(reference)
        return int(magnitude > self.inlier_range[1]) - int(magnitude < self.inlier_range[0])


def compute_magnitude(output: Array) -> float:
    return float(np.abs(output[ordinary(output)]).max(initial=0))
