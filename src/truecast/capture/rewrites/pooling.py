"""Pooling whose windows depend on a free size.

The windows are gathered one axis at a time, which takes memory in proportion to the input.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truecast.capture.rewrites.sizes import (
    Size,
    along,
    always_equal,
    ceil_divide,
    is_free,
    per_axis,
    take,
)
from truecast.capture.rewrites.table import rewrites


@dataclass(frozen=True)
class Windows:
    """The windows along one axis. They may reach into the padding on either side."""

    starts: Tensor
    ends: Tensor
    widest: Size
    dilation: Size = 1

    def positions(self, length: Size) -> tuple[Tensor, Tensor]:
        """[widest, windows]: a place within the axis, and whether it belongs to the window."""
        places = self.starts + torch.arange(self.widest)[:, None] * self.dilation
        inside = (places >= 0) & (places < self.ends.clamp(max=length))
        return places.clamp(0, length - 1), inside


Pooling = dict[int, Windows | None]
"""By axis, first to last. None is one window over the whole axis."""


def adaptive_windows(x: Tensor, output_size: Any, rank: int) -> Pooling:
    pooling: Pooling = {}
    for axis, count in enumerate(per_axis(output_size, rank), x.ndim - rank):
        length = x.shape[axis]
        count = length if count is None else count
        if always_equal(count, 1):
            pooling[axis] = None
        else:
            index = torch.arange(count)
            ends = ceil_divide((index + 1) * length, count)
            pooling[axis] = Windows(index * length // count, ends, ceil_divide(length, count) + 1)
    return pooling


def sliding_windows(
    x: Tensor, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Pooling:
    if stride is None or (isinstance(stride, Sequence) and len(stride) == 0):
        stride = kernel
    options = zip(*(per_axis(o, rank) for o in (kernel, stride, padding, dilation)), strict=True)
    pooling: Pooling = {}
    for axis, (width, step, pad, gap) in enumerate(options, x.ndim - rank):
        length = x.shape[axis]
        span = (width - 1) * gap + 1
        if always_equal(width, length) and always_equal(pad, 0):
            pooling[axis] = None
            continue
        room = length + 2 * pad - span
        count = room // step + 1
        if ceil_mode:  # A last, partial window must still start before the padding.
            count = torch.sym_min(ceil_divide(room, step) + 1, ceil_divide(length + pad, step))
        starts = torch.arange(count) * step - pad
        pooling[axis] = Windows(starts, (starts + span).clamp(max=length + pad), width, gap)
    return pooling


def average(
    x: Tensor, pooling: Pooling, count_padding: bool = True, divisor: int | None = None
) -> Tensor:
    whole = [axis for axis, windows in pooling.items() if windows is None]
    if whole:
        x = x.sum(whole, keepdim=True) if divisor else x.mean(whole, keepdim=True)
    for axis, windows in pooling.items():
        if windows is not None:
            places, inside = windows.positions(x.shape[axis])
            counts = windows.ends - windows.starts if count_padding else inside.sum(0)
            x = torch.where(along(inside, axis, x.ndim), take(x, axis, places), 0).sum(axis)
            if not divisor:
                x = x / along(counts.to(x.dtype), axis, x.ndim)
    return x / divisor if divisor else x


def maximum(x: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
    """The maxima, and the flat place of each one's first occurrence."""
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    first, rank = min(pooling), x.ndim
    flat = torch.arange(math.prod(x.shape[first:])).view(x.shape[first:]).expand(x.shape)
    for axis, windows in reversed(pooling.items()):
        if windows is None:
            x, flat = x.unsqueeze(axis + 1), flat.unsqueeze(axis + 1)
        else:
            places, inside = windows.positions(x.shape[axis])
            x = torch.where(along(inside, axis, rank), take(x, axis, places), lowest)
            flat = take(flat, axis, places)
        flat = flat.gather(axis, x.argmax(axis, keepdim=True)).squeeze(axis)
        x = x.amax(axis)
    return x, flat


@rewrites(F.adaptive_avg_pool1d, rank=1)
@rewrites(F.adaptive_avg_pool2d, rank=2)
@rewrites(F.adaptive_avg_pool3d, rank=3)
def _adaptive_average(input: Tensor, output_size: Any, *, rank: int) -> Any:
    """Adaptive average pooling computes its windows from the sizes at run time."""
    if not _reads_free_size(input, output_size, rank):
        return NotImplemented
    return average(input, adaptive_windows(input, output_size, rank))


@rewrites(F.adaptive_max_pool1d, rank=1)
@rewrites(F.adaptive_max_pool2d, rank=2)
@rewrites(F.adaptive_max_pool3d, rank=3)
@rewrites(F.adaptive_max_pool1d_with_indices, rank=1, with_indices=True)
@rewrites(F.adaptive_max_pool2d_with_indices, rank=2, with_indices=True)
@rewrites(F.adaptive_max_pool3d_with_indices, rank=3, with_indices=True)
def _adaptive_maximum(
    input: Tensor,
    output_size: Any,
    return_indices: bool = False,
    *,
    rank: int,
    with_indices: bool = False,
) -> Any:
    """Adaptive max pooling computes its windows from the sizes at run time."""
    if not _reads_free_size(input, output_size, rank):
        return NotImplemented
    values, indices = maximum(input, adaptive_windows(input, output_size, rank))
    return (values, indices) if return_indices or with_indices else values


def _reads_free_size(x: Tensor, output_size: Any, rank: int) -> bool:
    pairs = zip(per_axis(output_size, rank), x.shape[-rank:], strict=True)
    return is_free([length if count is None else count for count, length in pairs])


@rewrites(F.avg_pool1d, rank=1)
@rewrites(F.avg_pool2d, rank=2)
@rewrites(F.avg_pool3d, rank=3)
def _average(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    rank: int,
) -> Any:
    """Average pooling whose kernel comes from a free size computes its windows at run time."""
    if not is_free(kernel_size, stride, padding):
        return NotImplemented
    pooling = sliding_windows(input, rank, kernel_size, stride, padding, 1, ceil_mode)
    return average(input, pooling, count_include_pad, divisor_override)


@rewrites(F.max_pool1d, torch.max_pool1d, rank=1)
@rewrites(F.max_pool2d, torch.max_pool2d, rank=2)
@rewrites(F.max_pool3d, torch.max_pool3d, rank=3)
@rewrites(F.max_pool1d_with_indices, rank=1, with_indices=True)
@rewrites(F.max_pool2d_with_indices, rank=2, with_indices=True)
@rewrites(F.max_pool3d_with_indices, rank=3, with_indices=True)
def _maximum(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    rank: int,
    with_indices: bool = False,
) -> Any:
    """Max pooling over a free size computes its windows at run time."""
    if is_free(kernel_size, stride, padding, dilation):
        pooling = sliding_windows(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
        values, indices = maximum(input, pooling)
        return (values, indices) if return_indices or with_indices else values
    if rank == 1 and is_free(input.shape) and not (return_indices or with_indices):
        # PyTorch's max_pool1d reads its input's sizes as plain integers.
        pairs = [[1, *per_axis(option, 1)] for option in (kernel_size, stride or kernel_size)]
        pairs += [[0, *per_axis(padding, 1)], [1, *per_axis(dilation, 1)]]
        return torch.ops.aten.max_pool2d(input.unsqueeze(-2), *pairs, ceil_mode).squeeze(-2)
    return NotImplemented


@rewrites(F.lp_pool1d, rank=1)
@rewrites(F.lp_pool2d, rank=2)
@rewrites(F.lp_pool3d, rank=3)
def _power_average(
    input: Tensor,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
    *,
    rank: int,
) -> Any:
    """Lp pooling whose kernel comes from a free size computes its windows at run time."""
    if not is_free(kernel_size, stride) or math.isinf(norm_type):
        return NotImplemented
    pooling = sliding_windows(input, rank, kernel_size, stride, 0, 1, ceil_mode)
    total = average(input.pow(norm_type), pooling) * math.prod(per_axis(kernel_size, rank))
    return total.pow(1 / norm_type)
