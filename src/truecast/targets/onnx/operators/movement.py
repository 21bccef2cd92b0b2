"""Padding, squeezing and other operators that only move values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from truecast.capture.rewrites.sizes import Size, always_equal, is_free
from truecast.targets.onnx.operators.table import aten, lowers, op, record, translates


@lowers(aten.pad.default)
def _pad(x: Tensor, pads: Sequence[Size], mode: str = "constant", value: Any = None) -> Any:
    """Circular padding, and padding that also crops, gather each place's source."""
    crops = any(not is_free(pad) and pad < 0 for pad in pads)
    if mode == "constant" or not (mode == "circular" or crops):
        return NotImplemented
    for pair in range(len(pads) // 2):
        axis, before, after = -1 - pair, pads[2 * pair], pads[2 * pair + 1]
        length = x.shape[axis]
        places = torch.arange(before + length + after) - before
        if mode == "circular":
            first = torch.sym_max(-before, 0)
            places = first + (places - first) % (length - first - torch.sym_max(-after, 0))
        elif mode == "reflect":
            places = length - 1 - (length - 1 - places.abs()).abs()
        x = x.index_select(axis, places.clamp(0, length - 1))
    return x


@lowers(aten.squeeze.dim)
def _squeeze(x: Tensor, dim: int) -> Any:
    """An axis longer than one is left alone."""
    return x.clone() if x.ndim == 0 or not always_equal(x.shape[dim], 1) else NotImplemented


@lowers(aten.flatten.using_ints)
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    """Every size is spelled out, since none can be inferred for an empty tensor."""
    if x.ndim < 3 or not (has_free_unbacked_symbols(x) or always_equal(x.numel(), 0)):
        return NotImplemented
    start, end = start_dim % x.ndim, end_dim % x.ndim + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


@translates(aten.split_with_sizes.default)
def _split(x: Any, sizes: Sequence[Any], dim: int = 0) -> Sequence[Any]:
    """The stock translation makes a sequence, which the optimizer undoes only for fixed sizes."""
    numbers = [op.Constant(value_int=size) if isinstance(size, int) else size for size in sizes]
    parts = [op.Reshape(number, [1]) for number in numbers]
    return record("Split", [x, op.Concat(*parts, axis=0)], len(sizes), axis=dim)


@lowers(aten.repeat_interleave.self_int)
def _repeat_each(x: Tensor, repeats: Size, dim: int | None = None, **_: Any) -> Any:
    """A free number of repeats is gathered."""
    if not is_free(repeats):
        return NotImplemented
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    return x.index_select(dim, torch.arange(x.shape[dim] * repeats) // repeats)


@lowers(aten.grid_sampler_3d.default)
def _sample_volume(*args: Any) -> Any:
    """The same as grid_sample."""
    return aten.grid_sampler(*args)


@lowers(aten.im2col.default)
def _unfold_one_image(x: Tensor, *options: Any) -> Any:
    """A single image is unfolded as a batch of one."""
    return aten.im2col(x[None], *options)[0] if x.ndim == 3 else NotImplemented


@lowers(aten.col2im.default)
def _fold_one_image(x: Tensor, *options: Any) -> Any:
    """A single image is folded as a batch of one."""
    return aten.col2im(x[None], *options)[0] if x.ndim == 2 else NotImplemented


@lowers(aten.repeat_interleave.Tensor)
def _repeated_indices(repeats: Tensor, *, output_size: Size | None = None) -> Any:
    """Each output's source is searched for among the running totals."""
    if output_size is None:
        return NotImplemented
    totals = repeats.long().cumsum(0)
    return torch.searchsorted(totals, torch.arange(output_size), right=True).to(repeats.dtype)
