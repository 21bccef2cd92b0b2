"""Compare the pixel range of an image preprocessing with the values of the model's example."""

import math

import numpy as np

from truecast.spec import Array, Preprocessing

_MAX_VALUE_COUNT = 4096  # per channel, for the distribution tests
_RANGE_TOLERANCE = 0.1  # as a fraction of white; covers the overshoot of bicubic resampling
_OUTLIER_PERCENT = 1  # a stated range tolerates outliers, such as a denoiser's unclipped noise
_MIN_SPAN_FRACTION = 0.02  # 0..1 covers 0.004 of 0..255, and normalised values cover 0.018
_MIN_LEVEL_COUNT = 16
_MIN_STEP_RATIO = 2 / 3
_KOLMOGOROV_SMIRNOV_LIMIT = 2.6  # in units of 1 / sqrt(n); noise exceeds it with p = 3e-6
_CORRELATION_LIMIT = 5  # in standard errors


def _find_quantization_step(channel: Array) -> float | None:
    """Return the step between the levels of `channel` if it is an affine map of 8-bit values."""
    levels = np.unique(channel)
    if len(levels) < _MIN_LEVEL_COUNT:
        return None
    step = float(np.diff(levels).min())
    indices = (levels - levels[0]) / step
    return step if indices[-1] < 255.5 and np.abs(indices - indices.round()).max() < 0.1 else None


def _is_placeholder(channels: Array, uniform_scale: float) -> bool:
    """Return whether `channels` is constant, or noise from N(0, 1) or U(0, 1 or uniform_scale)."""
    values = channels[:, :_MAX_VALUE_COUNT].ravel()
    if values.min() == values.max():
        return bool(channels.min() == channels.max())
    if any(map(_find_quantization_step, channels)):
        return False
    standard_error = len(np.unique(values)) ** -0.5  # a tiled example repeats its values
    centered = values - values.mean()
    if abs(centered[1:] @ centered[:-1] / (centered @ centered)) > (
        _CORRELATION_LIMIT * standard_error
    ):
        return False
    values = np.sort(values)
    empirical_cdf = (np.arange(len(values)) + 0.5) / len(values)
    normal_cdf = (1 + np.vectorize(math.erf)(values / math.sqrt(2))) / 2
    return any(
        np.abs(cdf - empirical_cdf).max() < _KOLMOGOROV_SMIRNOV_LIMIT * standard_error
        for cdf in (normal_cdf, values, values / uniform_scale)
    )


def _has_narrower_range(channels: Array, black: Array, white: Array) -> bool:
    """Return whether `channels` is an image that was scaled to less than `black`..`white`."""
    levels = 255 * (channels - black) / (white - black)
    if np.abs(levels - levels.round()).max() < 0.01:
        return False  # exactly what this preprocessing gives for an 8-bit image
    step_ratios = [step for step in map(_find_quantization_step, levels) if step]
    if step_ratios and max(step_ratios) < _MIN_STEP_RATIO:
        return True
    is_in_unit_range = -_RANGE_TOLERANCE <= channels.min() <= channels.max() <= 1 + _RANGE_TOLERANCE
    if is_in_unit_range and np.ptp(channels) > 0.5 and black.max() < -0.5:
        return True
    return bool(0 < np.ptp(levels, axis=1).max() < 255 * _MIN_SPAN_FRACTION)


def find_range_conflict(
    location: str,
    example: Array,
    preprocessing: Preprocessing,
    is_range_assumed: bool,
    uniform_scale: float = 1,
) -> str | None:
    """Return an error message if `preprocessing` cannot have produced the input `example`.

    `location` names the array in that message. A placeholder such as `torch.randn` conflicts with
    no stated range. It does conflict with an assumed 0..1, since it is then the only evidence of
    the range that the model expects.
    """
    if not example.size or not np.isfinite(example).all():
        return None
    image = np.moveaxis(example[0], -1, 0) if preprocessing.channels_last else example[0]
    channels = image.reshape(len(image), -1).astype(np.float64)
    mean, std = (
        np.resize(values, (len(channels), 1)) for values in (preprocessing.mean, preprocessing.std)
    )
    black, white = -mean / std, (preprocessing.scale - mean) / std
    outlier_percent = 0 if is_range_assumed else _OUTLIER_PERCENT
    low, high = np.percentile(
        (channels - black) / (white - black), (outlier_percent, 100 - outlier_percent)
    )
    is_outside = low < -_RANGE_TOLERANCE or high > 1 + _RANGE_TOLERANCE
    observed = f"{location} goes from {channels.min():.3g} to {channels.max():.3g}"
    if is_range_assumed:
        message = (
            f"images would be read in 0..1, but {observed}; pass the model's --scale, --mean and "
            "--std, or --scale 1 if the example is a random placeholder and 0..1 is meant"
        )
        return message if is_outside else None
    if not (is_outside or _has_narrower_range(channels, black, white)):
        return None
    if _is_placeholder(channels, uniform_scale):
        return None
    return (
        f"images would be read in {black.min():.3g}..{white.max():.3g}, but {observed}; pass the "
        "--scale, --mean and --std that the example was preprocessed with, or replace the "
        "example with --input"
    )
