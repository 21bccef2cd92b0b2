"""Pooling that ONNX's operators cannot express."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truecast.capture.rewrites.pooling import adaptive_windows, average, maximum, sliding_windows
from truecast.capture.rewrites.sizes import Size, is_free, per_axis
from truecast.targets.onnx.operators.table import aten, lowers


def _even_kernel(x: Tensor, output_size: Sequence[Size]) -> list[int] | None:
    """The kernel of the ordinary pooling that does the same, if there is one."""
    pairs = list(zip(x.shape[-len(output_size) :], output_size, strict=True))
    if is_free(pairs) or any(count == 0 or length % count for length, count in pairs):
        return None
    return [int(length // count) for length, count in pairs]


@lowers(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average(x: Tensor, output_size: Sequence[Size]) -> Any:
    """Each window is computed from the input's size."""
    kernel = _even_kernel(x, output_size)
    if kernel is None:
        return average(x, adaptive_windows(x, output_size, len(output_size)))
    return aten.avg_pool3d(x, kernel) if len(kernel) == 3 else NotImplemented


@lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_maximum(x: Tensor, output_size: Sequence[Size]) -> Any:
    """Each window is computed from the input's size."""
    values, indices = maximum(x, adaptive_windows(x, output_size, len(output_size)))
    if kernel := _even_kernel(x, output_size):
        values = (torch.max_pool2d if len(kernel) == 2 else torch.max_pool3d)(x, kernel)
    return values, indices


@lowers(aten.avg_pool1d.default, rank=1)
@lowers(aten.avg_pool2d.default, rank=2)
@lowers(aten.avg_pool3d.default, rank=3)
def _average(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    rank: int,
) -> Any:
    """Each window's sum is divided as in PyTorch, also where the last is cut short."""
    if divisor_override is None:
        if not (ceil_mode and count_include_pad):
            return NotImplemented
        if not any(per_axis(padding, rank)):
            pool = getattr(aten, f"avg_pool{rank}d")
            return pool(x, kernel_size, stride, padding, ceil_mode, False)
    pooling = sliding_windows(x, rank, kernel_size, stride, padding, 1, ceil_mode)
    return average(x, pooling, count_include_pad, divisor_override)
