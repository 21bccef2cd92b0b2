"""Reductions over every axis, over scalars and over too few values, and pairwise distances."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truecast.capture.rewrites.sizes import always_equal, is_free
from truecast.targets.onnx.operators.table import aten, decomposed, lowers, prims


def _axes(x: Tensor, dim: Sequence[int] | int | None) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


@lowers(aten.amax.default, operator=aten.amax.default)
@lowers(aten.amin.default, operator=aten.amin.default)
def _extreme_of_all(x: Tensor, dim: Any = (), keepdim: bool = False, *, operator: Any) -> Any:
    """Without `dim`, every axis is reduced."""
    if x.ndim == 0:
        return x.clone()
    return NotImplemented if dim else operator(x, _axes(x, dim), keepdim)


def _of_scalar(x: Tensor, *args: Any, operator: Any, **kwargs: Any) -> Any:
    """A scalar is reduced as a vector of one."""
    return operator(x[None], *args, **kwargs).reshape(()) if x.ndim == 0 else NotImplemented


for _operator in (
    *(aten.all.dim, aten.all.dims, aten.any.dim, aten.any.dims),
    *(aten.prod.dim_int, aten.linalg_vector_norm.default),
):
    lowers(_operator, operator=_operator)(_of_scalar)


@lowers(aten.linalg_vector_norm.default)
def _norm_of_all(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    """Without `dim`, every axis is reduced and kept."""
    if x.is_complex():
        return aten.linalg_vector_norm(x.abs(), ord, dim, keepdim)
    if dim or not keepdim:
        return NotImplemented
    return aten.linalg_vector_norm(x, ord, _axes(x, dim), keepdim, **kwargs)


@lowers(prims.prod.default)
def _product(x: Tensor, dims: Sequence[int] | None, **_: Any) -> Tensor:
    """One axis at a time."""
    for axis in sorted(dims or (), reverse=True):
        x = x.prod(axis)
    return x


@lowers(prims.var.default)
def _variance(x: Tensor, dims: Sequence[int] | None, correction: float | None = 1, **_: Any) -> Any:
    """Too few values give a non-finite variance."""
    correction = 1 if correction is None else correction
    count = math.prod(x.shape[axis] for axis in dims or ())
    if dims and (correction <= 1 if is_free(count) else count > correction):
        return NotImplemented
    centred = x - (x.mean(list(dims), keepdim=True) if dims else x)
    squares = (centred * centred).sum(list(dims)) if dims else centred * centred
    return squares / torch.scalar_tensor(count - correction, dtype=x.dtype).clamp(min=0)


@lowers(aten._cdist_forward.default)
def _distances(left: Tensor, right: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    """The norm of each pair's difference."""
    if p == 2 and compute_mode != 2:
        # In float64 the expanded square loses nothing, and needs no [rows, rows, features] tensor.
        a, b = left.double(), right.double()
        lengths = (a * a).sum(-1)[..., :, None] + (b * b).sum(-1)[..., None, :]
        squares = lengths - 2 * (a @ b.mT)
        return torch.where(squares < 1e-14 * lengths, 0, squares).sqrt().to(left.dtype)
    differences = left[..., :, None, :] - right[..., None, :, :]
    if always_equal(left.shape[-1], 0):
        return differences.sum(-1)
    norms: Tensor = torch.linalg.vector_norm(differences, p, -1)
    return norms


@lowers(aten._pdist_forward.default)
def _distances_within(x: Tensor, p: float = 2) -> Tensor:
    """The upper triangle of all the pairs' distances."""
    count = x.shape[0]
    rows = torch.arange(count)
    pairs = torch.arange(count * (count - 1) // 2)
    row_ends = (count - 1 - rows).cumsum(0)
    first = torch.searchsorted(row_ends, pairs, right=True)
    second = pairs - row_ends.index_select(0, first) + count
    return _distances(x, x, p).flatten().index_select(0, first * count + second)


@lowers(aten.cross_entropy_loss.default)
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """Soft and smoothed targets are spelled out."""
    if not (target.is_floating_point() or label_smoothing or x.ndim == 1):
        return NotImplemented
    options = (weight, reduction, ignore_index, label_smoothing)
    return decomposed(aten.cross_entropy_loss.default, x, target, *options)


def _by_batch_statistics(*args: Any, operator: Any, flag: int) -> Any:
    """Normalised by the batch's own statistics."""
    return decomposed(operator, *args) if args[flag] else NotImplemented


for _operator, _flag in {
    aten.native_batch_norm.default: 5,
    aten._native_batch_norm_legit.default: 5,
    aten._native_batch_norm_legit_functional.default: 5,
    aten._native_batch_norm_legit.no_stats: 3,
}.items():
    lowers(_operator, operator=_operator, flag=_flag)(_by_batch_statistics)
