"""Convolutions whose groups, stride or padding depend on a free size, which ONNX cannot say."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truecast.capture.rewrites.sizes import (
    Size,
    along,
    always_equal,
    dense,
    is_free,
    per_axis,
    take,
)
from truecast.capture.rewrites.table import rewrites


@rewrites(F.conv1d, F.conv2d, F.conv3d)
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Size = 1,
) -> Any:
    """A convolution whose groups or geometry come from a free size is gathered and multiplied."""
    if not is_free(groups, stride, padding, dilation):
        return NotImplemented
    rank = weight.ndim - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    if isinstance(padding, str):
        spans = _spans(weight, dilation) if padding == "same" else [0] * rank
        margins = [(span // 2, span - span // 2) for span in spans]
    else:
        margins = [(pad, pad) for pad in per_axis(padding, rank)]
    return _convolve(input, weight, bias, stride, margins, dilation, groups)


@rewrites(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Size = 1,
    dilation: Any = 1,
) -> Any:
    """A transposed convolution whose groups or geometry come from a free size is spelled out."""
    if not is_free(groups, stride, padding, output_padding, dilation):
        return NotImplemented
    rank = weight.ndim - 2
    dilation = per_axis(dilation, rank)
    for axis, step in enumerate(per_axis(stride, rank), input.ndim - rank):
        if not always_equal(step, 1):
            places = torch.arange((input.shape[axis] - 1) * step + 1)
            spread = input.index_select(axis, places // step)
            input = torch.where(along(places % step == 0, axis, input.ndim), spread, 0)
    options = (_spans(weight, dilation), per_axis(padding, rank), per_axis(output_padding, rank))
    margins = [(span - pad, span - pad + more) for span, pad, more in zip(*options, strict=True)]
    inputs, outputs, *kernel = weight.shape
    mirrored = weight.flip(list(range(2, weight.ndim)))
    swapped = mirrored.reshape(groups, inputs // groups, outputs, *kernel).transpose(1, 2)
    return _convolve(input, swapped.flatten(0, 1), bias, [1] * rank, margins, dilation, groups)


def _spans(weight: Tensor, dilation: list[Size]) -> list[Size]:
    return [(size - 1) * gap for size, gap in zip(weight.shape[2:], dilation, strict=True)]


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[Size],
    margins: list[tuple[Size, Size]],
    dilation: list[Size],
    groups: Size,
) -> Tensor:
    rank = weight.ndim - 2
    if x.ndim == rank + 1:
        return _convolve(x[None], weight, bias, stride, margins, dilation, groups)[0]
    x = F.pad(x, [margin for pair in reversed(margins) for margin in pair])
    if not is_free(groups, stride, dilation):
        return torch.convolution(x, weight, bias, stride, [0] * rank, dilation, False, [0], groups)
    outputs, inputs, *kernel = weight.shape
    patches = _patches(x, kernel, stride, dilation)
    batch, sizes = x.shape[0], patches.shape[-rank:]
    taps = inputs * math.prod(kernel)
    columns = patches.view(batch, groups, taps, math.prod(sizes))
    result = weight.reshape(groups, outputs // groups, taps) @ columns
    result = result.reshape(batch, outputs, *sizes)
    return result if bias is None else result + along(bias, 1, result.ndim)


def _patches(x: Tensor, kernel: list[Size], stride: list[Size], dilation: list[Size]) -> Tensor:
    """The last axes of `x` replaced by those of the kernel, then those of its positions."""
    first = x.ndim - len(kernel)
    for axis, size, step, gap in reversed(
        list(zip(range(first, x.ndim), kernel, stride, dilation, strict=True))
    ):
        starts = torch.arange((x.shape[axis] - (size - 1) * gap - 1) // step + 1) * step
        x = take(x, axis, starts + torch.arange(size)[:, None] * gap)
    return dense(x.permute(*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)))


@rewrites(F.unfold)
def _unfold(
    input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    """Patches whose geometry comes from a free size are gathered."""
    if not is_free(kernel_size, dilation, padding, stride):
        return NotImplemented
    top, left = per_axis(padding, 2)
    options = (per_axis(option, 2) for option in (kernel_size, stride, dilation))
    return _patches(F.pad(input, (left, left, top, top)), *options).flatten(-2).flatten(-4, -2)
