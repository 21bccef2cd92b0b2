"""Helpers for sizes that may be free. None of them adds a guard to the trace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

type Size = Any
"""An `int` or a `torch.SymInt`, which PyTorch's own annotations also call `int`."""


def is_free(*values: Any) -> bool:
    """Whether any number in these, however nested, is known only when the model runs."""
    leaves = pytree.tree_leaves([list(v) if isinstance(v, torch.Size) else v for v in values])
    symbolic = (leaf for leaf in leaves if isinstance(leaf, torch.SymInt | torch.SymFloat))
    return any(not leaf.node.expr.is_number for leaf in symbolic)


def always_equal(left: Size, right: Size) -> bool:
    """Of two sizes, or two shapes."""
    return statically_known_true(sym_eq(left, right))


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def per_axis(value: Any, rank: int) -> list[Any]:
    """An option such as `stride=2` or `stride=(2,)`, once for each spatial axis."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def dense(x: Tensor) -> Tensor:
    """Like `contiguous`, which would ask whether each size is 1."""
    return x.clone(memory_format=torch.contiguous_format)


def take(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """`axis` replaced by the axes of `positions`."""
    axis %= x.ndim
    if axis == x.ndim - 1 and x.ndim >= 3:
        # ONNX Runtime copies rows many times faster than single values, even with two transposes.
        return take(x.mT, axis - 1, positions).movedim(-1, axis - 1)
    taken = x.index_select(axis, positions.flatten())
    return taken.view(*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """`values` lined up with a tensor of `rank` axes, so that its last axis meets `axis`."""
    return values.view(*values.shape, *[1] * (rank - 1 - axis % rank))
