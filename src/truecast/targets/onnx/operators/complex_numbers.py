"""Operators on complex tensors, in terms of their real and imaginary parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from truecast.targets.onnx.operators.table import aten, lowers

_INDEXING = (
    aten.gather.default,
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_select.default,
)
_REARRANGING = (
    *_INDEXING,
    *(aten.alias.default, aten.cat.default, aten.copy.default),
    *(aten.cumsum.default, aten.detach.default, aten.diagonal.default, aten.expand.default),
    *(aten.flip.default, aten.lift_fresh_copy.default, aten.mean.default, aten.mean.dim),
    *(aten.neg.default, aten.permute.default, aten.repeat.default, aten.roll.default),
    *(aten.select.int, aten.select_scatter.default, aten.slice.Tensor, aten.slice_scatter.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.squeeze.default, aten.squeeze.dim),
    *(aten.squeeze.dims, aten.stack.default, aten.sum.default, aten.sum.dim_IntList),
    *(aten.t.default, aten.transpose.int, aten.tril.default, aten.triu.default),
    *(aten.unbind.int, aten.unfold.default, aten.unsqueeze.default),
)
_FACTORIES = (
    *(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default),
    *(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default),
)


def involves_complex(*values: Any) -> bool:
    return any(
        isinstance(leaf, complex) or (isinstance(leaf, Tensor) and leaf.is_complex())
        for leaf in pytree.tree_leaves(values)
    )


def _part(value: Any, index: int) -> Any:
    if not isinstance(value, Tensor):
        return (value.real, value.imag)[index] if isinstance(value, complex) else (value, 0)[index]
    if value.is_complex():
        return torch.view_as_real(value.resolve_conj()).select(-1, index)
    return torch.zeros_like(value) if index else value


def _parts(value: Any) -> tuple[Any, Any]:
    return _part(value, 0), _part(value, 1)


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _on_complex(*operators: Any, **bound: Any) -> Callable[[Callable[..., Any]], Any]:
    def register(lowering: Callable[..., Any]) -> Any:
        def if_complex(*args: Any, **kwargs: Any) -> Any:
            """Computed on the real and imaginary parts."""
            return lowering(*args, **kwargs) if involves_complex(args) else NotImplemented

        lowers(*operators, **bound)(if_complex)
        return lowering

    return register


def _each_part(*args: Any, operator: Any, **kwargs: Any) -> Any:
    def is_data(leaf: Any) -> bool:
        if not isinstance(leaf, Tensor):
            return False
        return operator not in _INDEXING or leaf.is_complex() or leaf.is_floating_point()

    real, imaginary = (
        operator(*pytree.tree_map_only(is_data, partial(_part, index=index), args), **kwargs)
        for index in (0, 1)
    )
    if operator is aten.copy.default and not args[0].is_complex():
        return real | imaginary if real.dtype == torch.bool else real
    return pytree.tree_map(_joined, real, imaginary)


def _bilinear(left: Any, right: Any, *, product: Any) -> Tensor:
    (a, b), (c, d) = _parts(left), _parts(right)
    if not involves_complex(right):
        return _joined(product(a, c), product(b, c))
    return _joined(product(a, c) - product(b, d), product(a, d) + product(b, c))


@lowers(*_FACTORIES)
def _zeros(*args: Any, **kwargs: Any) -> Any:
    """Computed on the real and imaginary parts."""
    dtype = kwargs.get("dtype") or getattr(args[0], "dtype", torch.float32)
    if not isinstance(dtype, torch.dtype) or not (dtype.is_complex or involves_complex(args)):
        return NotImplemented
    like = args[0].shape if isinstance(args[0], Tensor) else args[0]
    zeros = torch.zeros(args[1] if len(args) > 1 else like, dtype=dtype.to_real())
    return _joined(zeros, zeros) if dtype.is_complex else zeros


for _operator in _REARRANGING:
    _on_complex(_operator, operator=_operator)(_each_part)
_on_complex(aten.view.default, aten._unsafe_view.default, operator=torch.reshape)(_each_part)
_on_complex(aten.mul.Tensor, aten.mul.Scalar, product=torch.mul)(_bilinear)
_on_complex(aten.mm.default, aten.bmm.default, product=torch.matmul)(_bilinear)


@_on_complex(aten.add.Tensor, aten.add.Scalar, sign=1)
@_on_complex(aten.sub.Tensor, aten.sub.Scalar, sign=-1)
def _add(left: Any, right: Any, alpha: Any = 1, *, sign: int) -> Tensor:
    (a, b), (c, d) = _parts(left), _parts(right if alpha == 1 else right * alpha)
    return _joined(a + sign * c, b + sign * d)


@_on_complex(aten.div.Tensor, aten.div.Scalar)
def _divide(left: Any, right: Any) -> Tensor:
    (a, b), (c, d) = _parts(left), _parts(right)
    if not involves_complex(right):
        return _joined(a / c, b / c)
    square = c * c + d * d
    return _joined((a * c + b * d) / square, (b * c - a * d) / square)


@_on_complex(aten.constant_pad_nd.default)
def _pad(x: Tensor, pads: Any, value: Any = 0) -> Tensor:
    return _joined(*(aten.constant_pad_nd(_part(x, i), pads, _part(value, i)) for i in (0, 1)))


@_on_complex(aten.where.self)
def _where(condition: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _joined(*(torch.where(condition, _part(left, i), _part(right, i)) for i in (0, 1)))


@_on_complex(aten._conj.default, aten._conj_physical.default)
def _conjugate(x: Tensor) -> Tensor:
    return _joined(_part(x, 0), -_part(x, 1))


@_on_complex(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    return torch.atan2(_part(x, 1), _part(x, 0))


@_on_complex(aten.exp.default)
def _exponential(x: Tensor) -> Tensor:
    return torch.polar(_part(x, 0).exp(), _part(x, 1))


@_on_complex(aten.log.default)
def _logarithm(x: Tensor) -> Tensor:
    return _joined(x.abs().log(), _angle(x))


@_on_complex(aten.sqrt.default, exponent=0.5)
@_on_complex(aten.pow.Tensor_Scalar)
def _power(x: Tensor, exponent: Any) -> Any:
    if involves_complex(exponent):
        return NotImplemented
    return torch.polar(x.abs() ** exponent, _angle(x) * exponent)


@lowers(aten._to_copy.default)
def _convert(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """Computed on the real and imaginary parts."""
    dtype = dtype or x.dtype
    if not (x.is_complex() or dtype.is_complex):
        return NotImplemented
    real, imaginary = (part.to(dtype.to_real()) for part in _parts(x))
    if dtype == torch.bool:
        return real | imaginary
    return _joined(real, imaginary) if dtype.is_complex else real
