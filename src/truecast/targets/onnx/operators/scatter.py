"""Scatters that reduce, and those whose source is larger than their index."""

import math
from typing import Any

import torch
from torch import Tensor

from truecast.capture.rewrites.sizes import along, always_equal
from truecast.targets.onnx.operators.repetition import State
from truecast.targets.onnx.operators.scans import scan
from truecast.targets.onnx.operators.table import aten, lowers


def _cropped(source: Tensor, index: Tensor) -> Tensor:
    for axis, size in enumerate(index.shape[: source.ndim]):
        if not always_equal(source.shape[axis], size):
            source = source.index_select(axis, torch.arange(size))
    return source


@lowers(aten.scatter.src, operator=aten.scatter.src)
@lowers(aten.scatter_add.default, operator=aten.scatter_add.default)
@lowers(aten.scatter_reduce.two, operator=aten.scatter_reduce.two)
def _fit_source(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, operator: Any, **kwargs: Any
) -> Any:
    """The source is cut to the shape of the index."""
    if always_equal(index.numel(), 0):
        return x.clone()
    if 0 in (x.ndim, index.ndim, source.ndim):
        vectors = [torch.atleast_1d(tensor) for tensor in (x, index, source)]
        return operator(vectors[0], 0, *vectors[1:], *args, **kwargs).reshape(x.shape)
    cropped = _cropped(source, index)
    if cropped is source:
        return NotImplemented
    return operator(x, dim, index, cropped, *args, **kwargs)


@lowers(aten.scatter_reduce.two)
def _mean(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """A mean is a scattered sum over a scattered count."""
    if reduce != "mean":
        return NotImplemented
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(source))
    total = (x if include_self else torch.where(counts > 0, 0, x)).scatter_add(dim, index, source)
    counts = counts + 1 if include_self else counts.clamp(min=1)
    return total / counts if x.is_floating_point() else total // counts


@lowers(aten.scatter_reduce.two, below_opset=18)
def _extreme_by_sorting(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """Each group's extreme is found by sorting, since this opset cannot scatter one."""
    if reduce not in ("amax", "amin"):
        return NotImplemented
    extreme = torch.maximum if reduce == "amax" else torch.minimum

    def within_group(earlier: State, later: State) -> State:
        same = earlier[1] == later[1]
        return torch.where(same, extreme(earlier[0], later[0]), later[0]), later[1]

    index, order = torch.sort(index, dim)
    source = source.gather(dim, order)
    # After a scan each way, all writes to one place agree, so that their order does not matter.
    for _ in range(2):
        source, index = (tensor.flip(dim) for tensor in scan(within_group, dim, source, index))
    return x.scatter(dim, index, extreme(source, x.gather(dim, index)) if include_self else source)


@lowers(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_with_reduce(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    """The same as scatter_reduce."""
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@lowers(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """A scatter_reduce with the index repeated along the other axes."""
    source = torch.atleast_1d(source)
    spread = along(index.flatten().long(), dim, source.ndim).expand(source.shape)
    return x.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


@lowers(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """A scatter into the flattened tensor."""
    scatter = torch.scatter_add if accumulate else torch.scatter
    return scatter(x.flatten(), 0, index.flatten(), source.flatten()).reshape(x.shape)


@lowers(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, source: Tensor, *options: int) -> Tensor:
    """A scatter to the flat places of the diagonal."""
    places = torch.arange(math.prod(x.shape)).view(x.shape).diagonal(*options)
    return _put(x, places, source.to(x.dtype))
