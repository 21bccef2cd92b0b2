"""Slicing and gathering functions that would freeze a free size, or read a tensor's value."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truecast.capture.rewrites.sizes import Size, along, is_free, take
from truecast.capture.rewrites.table import rewrites


@rewrites(torch.narrow, Tensor.narrow)
def _narrow(input: Tensor, dim: int, start: Any, length: Size) -> Any:
    """A slice that starts at a tensor's value is gathered."""
    if not isinstance(start, Tensor):
        return NotImplemented
    first = torch.where(start < 0, start + input.shape[dim], start)
    return input.index_select(dim, first + torch.arange(length))


@rewrites(Tensor.unfold)
def _unfold(x: Tensor, dimension: int, size: Size, step: Size) -> Any:
    """Windows whose size or step is free are gathered."""
    if not is_free(size, step):
        return NotImplemented
    starts = torch.arange((x.shape[dimension] - size) // step + 1) * step
    windows = take(x, dimension, starts[:, None] + torch.arange(size))
    return windows.movedim(dimension % x.ndim + 1, -1)


@rewrites(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(input: Tensor, sections: Any = None, dim: int = 0, **others: Any) -> Any:
    """A free axis is split into nearly equal parts at run time."""
    if not (isinstance(sections, int) and is_free(input.shape[dim])):
        return NotImplemented
    sizes = [(input.shape[dim] + sections - 1 - part) // sections for part in range(sections)]
    return input.split_with_sizes(sizes, dim)


@rewrites(torch.take_along_dim, Tensor.take_along_dim)
def _take_along(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    """take_along_dim is a gather, which leaves free sizes free."""
    if not is_free(input.shape, indices.shape):
        return NotImplemented
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    others = [[*x.shape[:dim], 1, *x.shape[dim:][1:]] for x in (input, indices)]
    shape = list(torch.broadcast_shapes(*others))
    shape[dim] = -1
    return input.expand(shape).gather(dim, (indices % input.shape[dim]).expand(shape))


@rewrites(F.one_hot)
def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Any:
    """A one-hot code whose width is known only at run time is a comparison."""
    if not is_free(num_classes) and num_classes != -1:
        return NotImplemented
    count = num_classes if is_free(num_classes) else tensor.amax().item() + 1
    torch._check(count >= 1)
    return (tensor[..., None] == torch.arange(count)).long()


@rewrites(torch.kron, Tensor.kron)
def _kronecker(input: Tensor, other: Tensor) -> Any:
    """A Kronecker product is a broadcast one, which leaves free sizes free."""
    if not is_free(input.shape, other.shape):
        return NotImplemented
    rank = max(input.ndim, other.ndim)
    outer, inner = ([1] * (rank - x.ndim) + list(x.shape) for x in (input, other))
    left = input.reshape([size for each in outer for size in (each, 1)])
    right = other.reshape([size for each in inner for size in (1, each)])
    return (left * right).reshape([a * b for a, b in zip(outer, inner, strict=True)])


@rewrites(torch.gradient)
def _gradient(input: Tensor, *, spacing: Any = 1, dim: Any = None, edge_order: int = 1) -> Any:
    """Finite differences are gathered, which leaves free sizes free."""
    if not (is_free(input.shape) and isinstance(spacing, int | float) and edge_order == 1):
        return NotImplemented
    slopes = []
    for axis in [dim] if isinstance(dim, int) else dim or range(input.ndim):
        places = torch.arange(input.shape[axis])
        before, after = (places - 1).clamp(min=0), (places + 1).clamp(max=input.shape[axis] - 1)
        rise = input.index_select(axis, after) - input.index_select(axis, before)
        slopes.append(rise / along(after - before, axis, input.ndim) / spacing)
    return tuple(slopes)


@rewrites(Tensor.fill_diagonal_)
def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Any:
    """A diagonal is filled through a mask, which leaves free sizes free."""
    if not is_free(x.shape) or x.ndim != 2 or wrap:
        return NotImplemented
    return x.masked_fill_(torch.arange(x.shape[0])[:, None] == torch.arange(x.shape[1]), fill_value)
