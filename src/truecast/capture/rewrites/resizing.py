"""Resizing as a weighted sum of gathered neighbours, one axis at a time, by PyTorch's formulas."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truecast.capture.rewrites.sizes import Size, along, ceil_divide, is_free, per_axis, take
from truecast.capture.rewrites.table import REWRITES, rewrites

_RADIUS = {"linear": 1, "cubic": 2, "lanczos": 3}


def scaled_sizes(x: Tensor, factors: Sequence[Any]) -> list[Size]:
    return [torch.sym_int(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]


def resize(
    x: Tensor,
    sizes: Sequence[Size],
    factors: Sequence[Any],
    mode: str,
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """`mode` is nearest, nearest-exact, linear, cubic or lanczos. A factor may be None."""
    # The last axis is the slowest to gather from, so it goes while an enlarged image is small.
    for axis in reversed(range(2, x.ndim)):
        length, count = x.shape[axis], sizes[axis - 2]
        step = source_step(length, count, factors[axis - 2], align_corners)
        index = torch.arange(count, dtype=torch.float32)
        if mode == "nearest" and x.ndim == 4 and factors[axis - 2] is not None:
            # PyTorch's kernel for small images ignores the factor if the size is kept or doubled.
            ratio = _number(length) / _number(count)
            is_small = _number(sizes[0] + sizes[1]) <= 128
            step = torch.where(is_small & ((ratio == 1) | (ratio == 0.5)), ratio, step)
        if mode.startswith("nearest"):
            source = (index + 0.5 if mode == "nearest-exact" else index) * step
            x = take(x, axis, source.long().clamp(max=length - 1))
            continue
        if antialias or mode == "linear":  # These leave an axis alone if its size is kept.
            step = torch.where(_number(length) == _number(count), 1.0, step)
        if antialias:
            stretch = ceil_divide(length, torch.sym_max(count - 1, 1) if align_corners else count)
            places, weights = _antialiased_taps(index, step, stretch, length, mode)
        else:
            places, weights = _taps(index, step, mode, align_corners)
        neighbours = take(x, axis, places.long().clamp(0, length - 1))
        x = (neighbours * along(weights.to(x.dtype), axis, x.ndim)).sum(axis)
    return x


def source_step(length: Size, count: Size, factor: Any, align_corners: bool) -> Tensor:
    """The distance in the input between two outputs, rounded to float32 as PyTorch rounds it."""
    if align_corners:
        gaps = _number(count - 1)
        return torch.where(gaps > 0, _number(length - 1) / gaps.clamp(min=1), 0.0)
    return _number(length) / _number(count) if factor is None else _number(1 / factor)


def _number(value: Any) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float32)


def _taps(index: Tensor, step: Tensor, mode: str, align_corners: bool) -> tuple[Tensor, Tensor]:
    source = index * step if align_corners else (index + 0.5) * step - 0.5
    radius = _RADIUS[mode]
    places = source.floor() + torch.arange(1.0 - radius, 1.0 + radius)[:, None]
    return places, _kernel(places - source, mode, sharpness=-0.75)


def _antialiased_taps(
    index: Tensor, step: Tensor, stretch: Size, length: Size, mode: str
) -> tuple[Tensor, Tensor]:
    """`stretch` is a whole number no smaller than `step`."""
    centre, width = (index + 0.5) * step, step.clamp(min=1)
    first = (centre - _RADIUS[mode] * width + 0.5).floor().clamp(min=0)
    places = first + torch.arange(2 * _RADIUS[mode] * stretch + 1, dtype=torch.float32)[:, None]
    weights = _kernel((places - centre + 0.5) / width, mode, sharpness=-0.5) * (places < length)
    total = weights.sum(0)
    return places, weights / torch.where(total == 0, 1.0, total)


def _kernel(offset: Tensor, mode: str, sharpness: float) -> Tensor:
    distance = offset.abs()
    if mode == "linear":
        return (1 - distance).clamp(min=0)
    if mode == "lanczos":
        return torch.where(distance < 3, torch.sinc(distance) * torch.sinc(distance / 3), 0.0)
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0.0))


@rewrites(F.interpolate)
def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Resizing by a factor or to a size that depends on a free size is computed at run time."""
    rank = input.ndim - 2
    if mode == "area":
        sizes = scaled_sizes(input, per_axis(scale_factor, rank)) if size is None else size
        pool = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)[rank - 1]
        return REWRITES[pool](input, sizes)
    if not is_free(scale_factor) or recompute_scale_factor:
        return NotImplemented
    factors = per_axis(scale_factor, rank)
    kind = mode.removeprefix("bi").removeprefix("tri")
    sizes = scaled_sizes(input, factors)
    return resize(input, sizes, factors, kind, bool(align_corners), antialias)
