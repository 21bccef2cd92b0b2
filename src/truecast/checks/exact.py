"""Whether an exact file's output is the reference's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from truecast.spec import Array

TOLERANCE = 1e-3
MATCH = 1e-5
_SMALL_CHANNEL = 0.1  # of the largest one; below this a channel is judged by its own size
_SCALE_FLOOR = 1e-2  # runtimes approximate sigmoid and the like to an absolute error, not relative
_AS_FAR = 4  # two draws of rounding noise differ by about this much

Grade = Literal["match", "close", "excused", "miss"]
ChannelSizes = dict[int, Array]
"""By axis: the magnitude of each channel along it, as a share of the whole output's."""


@dataclass(frozen=True)
class Comparison:
    error: float
    """The largest difference, over the magnitude that it is judged by."""
    missed: int = 0
    problem: str | None = None

    @property
    def grade(self) -> Grade:
        if self.problem:
            return "miss"
        return "match" if self.error <= MATCH else "close"


def ordinary(reference: Array) -> Array:
    """Which elements are finite and not far above the rest, as the -1e9 of a mask is."""
    finite = np.isfinite(reference)
    magnitude = np.abs(np.where(finite, reference, 0))
    if magnitude.max(initial=0) < 1e3:
        return np.asarray(finite)
    decades = np.unique(np.floor(np.log10(magnitude[magnitude > 0])))
    above_gap = decades[1:][(np.diff(decades) > 1) & (decades[1:] >= 3)]
    return np.asarray(finite & (magnitude < 10.0 ** above_gap[0]) if above_gap.size else finite)


def _magnitudes(reference: Array) -> Array:
    return np.abs(np.where(ordinary(reference), reference, 0))


def channel_sizes(references: Sequence[Array]) -> ChannelSizes:
    """Pooled over the probes, since in any one of them a channel may be near zero by chance."""
    filled = [each for each in references if each.size and each.dtype.kind == "f"]
    if len({each.ndim for each in filled}) != 1:
        return {}
    rank = filled[0].ndim
    shares: ChannelSizes = {
        axis: np.zeros(size)
        for axis, size in enumerate(filled[0].shape)
        if size > 1 and all(each.shape[axis] == size for each in filled)
    }
    for magnitude in map(_magnitudes, filled):
        if largest := magnitude.max():
            for axis, share in shares.items():
                others = tuple(other for other in range(rank) if other != axis)
                np.maximum(share, magnitude.max(axis=others) / largest, out=share)
    return {
        axis: np.where(share < _SMALL_CHANNEL, share, 1.0)
        for axis, share in shares.items()
        if share.min() < _SMALL_CHANNEL
    }


def _scale(reference: Array, channels: ChannelSizes) -> Array:
    largest = float(_magnitudes(reference).max(initial=0))
    scale: Array = np.asarray(largest)
    for axis, share in channels.items():
        along = [-1 if each == axis else 1 for each in range(reference.ndim)]
        scale = np.minimum(scale, largest * share.reshape(along))
    floor = _SCALE_FLOOR * (min(largest, 1.0) or _SCALE_FLOOR)
    return np.asarray(np.maximum(np.maximum(scale, floor), np.abs(np.nan_to_num(reference))))


def form_problem(reference: Array, actual: Array) -> str | None:
    """What even a lossy file may not change: shape, type and where the non-finite values are."""
    if reference.shape != actual.shape:
        return f"has shape {list(actual.shape)} where PyTorch gives {list(reference.shape)}"
    if reference.dtype != actual.dtype:
        return f"is {actual.dtype} where PyTorch gives {reference.dtype}"
    special = ~(np.isfinite(reference) & np.isfinite(actual))
    if not np.array_equal(reference[special], actual[special], equal_nan=True):
        return "has NaN or infinity in other places than PyTorch's"
    return None


def compare(reference: Array, actual: Array, channels: ChannelSizes | None = None) -> Comparison:
    if problem := form_problem(reference, actual):
        return Comparison(np.inf, max(reference.size, 1), problem)
    if reference.dtype.kind != "f":
        if missed := int(np.count_nonzero(reference != actual)):
            return Comparison(np.inf, missed, f"differs in {missed} of {reference.size} integers")
        return Comparison(0.0)
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.where(np.isfinite(reference), np.abs(actual - reference), 0)
    errors = difference / _scale(reference, channels or {})
    error = float(errors.max(initial=0))
    if missed := int(np.count_nonzero(errors > TOLERANCE)):
        problem = f"is off by {error:.2g} of its magnitude, where {TOLERANCE:g} is allowed"
        return Comparison(error, missed, problem)
    return Comparison(error)


def is_excused(miss: Comparison, moved: Comparison) -> bool:
    """Whether PyTorch's own answer moves as far, and in as many places, under rounding."""
    is_slight = miss.error <= _AS_FAR * TOLERANCE
    return moved.error * _AS_FAR >= miss.error and (
        is_slight or moved.missed * _AS_FAR >= miss.missed
    )
