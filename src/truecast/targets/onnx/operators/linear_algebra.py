"""PyTorch's linear algebra in terms of the factorizations, computed in float64."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from truecast.capture.rewrites.statistics import is_right_side_a_vector
from truecast.targets.onnx.operators import factorizations as factor
from truecast.targets.onnx.operators.factorizations import diagonal, identity, leading, rows_of
from truecast.targets.onnx.operators.repetition import State
from truecast.targets.onnx.operators.table import aten, lowers


def _in_float64(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """So that the only rounding error left to compare is PyTorch's own."""

    def cast(tree: Any, dtype: torch.dtype) -> Any:
        return pytree.tree_map_only(
            Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree
        )

    @functools.wraps(lowering)
    def widened(*args: Any, **kwargs: Any) -> Any:
        if args[0].is_complex():
            return NotImplemented
        return cast(lowering(*cast(args, torch.float64), **kwargs), args[0].dtype)

    return widened


def _first_failure(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the place of the first bad pivot, counted from 1, or else 0."""
    passed = (failed.cumsum(-1) == 0).sum(-1)
    return torch.where(passed < failed.shape[-1], passed + 1, 0).int()


def _symmetric(a: Tensor, upper: bool = False) -> Tensor:
    a = a.mT if upper else a
    return a.tril() + a.tril(-1).mT


def _solve_factored(packed: Tensor, order: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    batch = torch.broadcast_shapes(packed.shape[:-2], b.shape[:-2])
    b, order = b.expand(*batch, *b.shape[-2:]), order.expand(*batch, order.shape[-1])
    if transposed:
        halfway = factor.solve_triangular(packed.mT, b, upper=False)
        x = factor.solve_triangular(packed.mT, halfway, upper=True, unit_diagonal=True)
        return rows_of(x, torch.sort(order, -1)[1])
    halfway = factor.solve_triangular(packed, rows_of(b, order), upper=False, unit_diagonal=True)
    return factor.solve_triangular(packed, halfway, upper=True)


def _unpacked(packed: Tensor, order: Tensor) -> State:
    height, count = packed.shape[-2], torch.sym_min(*packed.shape[-2:])
    permutation = (torch.arange(height)[:, None] == order[..., None, :]).to(packed.dtype)
    lower = leading(packed, -1, count).tril(-1) + identity(packed, height, count)
    return permutation, lower, leading(packed, -2, count).triu()


@lowers(aten.linalg_lu_factor_ex.default)
@_in_float64
def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> State:
    """Gaussian elimination with partial pivoting."""
    packed, swaps, _ = factor.lu(a, pivot)
    return packed, swaps.int() + 1, _first_failure(diagonal(packed) == 0)


@lowers(aten.linalg_lu.default)
@_in_float64
def _lu(a: Tensor, *, pivot: bool = True) -> State:
    """Gaussian elimination with partial pivoting."""
    packed, _, order = factor.lu(a, pivot)
    permutation, lower, upper = _unpacked(packed, order)
    return permutation if pivot else a.new_zeros(0), lower, upper


@lowers(aten.lu_unpack.default)
def _lu_unpack(
    packed: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> State:
    """The row swaps are replayed."""
    parts = _unpacked(packed, factor.order_from_swaps(pivots.long() - 1, packed.shape[-2]))
    wanted = zip(parts, (unpack_pivots, unpack_data, unpack_data), strict=True)
    return tuple(part if is_wanted else packed.new_zeros(0) for part, is_wanted in wanted)


@lowers(aten.linalg_lu_solve.default)
@_in_float64
def _lu_solve(
    packed: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    """Forward and back substitution."""
    order = factor.order_from_swaps(pivots.long() - 1, packed.shape[-1])
    x = _solve_factored(packed, order, b if left else b.mT, transposed=adjoint == left)
    return x if left else x.mT


@lowers(aten._linalg_solve_ex.default)
@_in_float64
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> State:
    """Gaussian elimination with partial pivoting."""
    packed, swaps, order = factor.lu(a)
    if is_right_side_a_vector(a, b):
        x = _solve_factored(packed, order, b[..., None], transposed=not left)[..., 0]
    else:
        x = (
            _solve_factored(packed, order, b)
            if left
            else _solve_factored(packed, order, b.mT, True).mT
        )
    return x, packed, swaps.int() + 1, _first_failure(diagonal(packed) == 0)


@lowers(aten.linalg_inv_ex.default)
@_in_float64
def _inverse(a: Tensor, *, check_errors: bool = False) -> State:
    """Gaussian elimination with partial pivoting."""
    packed, _, order = factor.lu(a)
    inverse = _solve_factored(packed, order, identity(a, *a.shape[-2:]))
    return inverse, _first_failure(diagonal(packed) == 0)


@lowers(aten._linalg_slogdet.default)
@_in_float64
def _log_determinant(a: Tensor) -> State:
    """The sum of the logarithms of the pivots, which cannot overflow."""
    packed, swaps, _ = factor.lu(a)
    pivots = diagonal(packed)
    sign = pivots.sign().prod(-1) * factor.permutation_sign(swaps)
    return sign, pivots.abs().log().sum(-1), packed, swaps.int() + 1


@lowers(aten.linalg_det.default)
@_in_float64
def _determinant(a: Tensor) -> Any:
    """The product of the pivots, since OpenVINO has no Det."""
    packed, swaps, _ = factor.lu(a)
    return diagonal(packed).prod(-1) * factor.permutation_sign(swaps)


@lowers(aten.logdet.default)
def _logdet(a: Tensor) -> Any:
    """The sum of the logarithms of the pivots, which cannot overflow."""
    sign, logarithm, *_ = _log_determinant(a)
    return torch.where(sign < 0, torch.nan, logarithm)


@lowers(aten.linalg_solve_triangular.default)
@_in_float64
def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Substitution, one row at a time."""
    if left:
        return factor.solve_triangular(a, b, upper, unitriangular)
    return factor.solve_triangular(a.mT, b.mT, not upper, unitriangular).mT


@lowers(aten.triangular_solve.default)
@_in_float64
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> State:
    """Substitution, one row at a time."""
    x = factor.solve_triangular(a.mT if transpose else a, b, upper != transpose, unitriangular)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@lowers(aten.linalg_cholesky_ex.default)
@_in_float64
def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> State:
    """Elimination, one column at a time."""
    lower = factor.cholesky(a.mT if upper else a)
    return lower.mT if upper else lower, _first_failure(~(diagonal(lower) > 0))


@lowers(aten.cholesky_solve.default)
@_in_float64
def _cholesky_solve(b: Tensor, root: Tensor, upper: bool = False) -> Tensor:
    """Forward and back substitution."""
    lower = root.mT if upper else root
    return factor.solve_triangular(lower.mT, factor.solve_triangular(lower, b, False), True)


@lowers(aten.cholesky_inverse.default)
def _cholesky_inverse(root: Tensor, upper: bool = False) -> Any:
    """Forward and back substitution."""
    return _cholesky_solve(identity(root, *root.shape[-2:]), root, upper)


@lowers(aten.geqrf.default)
@_in_float64
def _geqrf(a: Tensor) -> State:
    """Householder reflections."""
    return factor.householder(a)


@lowers(aten.linalg_householder_product.default)
@_in_float64
def _householder_product(packed: Tensor, scales: Tensor) -> Tensor:
    """Householder reflections."""
    return factor.reflect_all(packed, scales, identity(packed, *packed.shape[-2:]))


@lowers(aten.ormqr.default)
@_in_float64
def _ormqr(
    packed: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """Householder reflections."""
    if left:
        return factor.reflect_all(packed, scales, x, transpose)
    return factor.reflect_all(packed, scales, x.mT, not transpose).mT


@lowers(aten.linalg_qr.default)
@_in_float64
def _qr(a: Tensor, mode: str = "reduced") -> State:
    """Householder reflections."""
    packed, scales = factor.householder(a)
    count = a.shape[-2] if mode == "complete" else scales.shape[-1]
    q = factor.reflect_all(packed, scales, identity(a, a.shape[-2], count))
    return a.new_zeros(0) if mode == "r" else q, leading(packed, -2, count).triu()


@lowers(aten._linalg_eigh.default)
@_in_float64
def _eigh(a: Tensor, UPLO: str = "L", compute_v: bool = True) -> State:
    """Jacobi rotations, whose vectors may differ from PyTorch's in sign."""
    values, vectors = factor.eigh(_symmetric(a, UPLO.upper() == "U"))
    return values, vectors if compute_v else a.new_zeros(0)


@lowers(aten._linalg_svd.default)
@_in_float64
def _svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, **_: Any) -> State:
    """Jacobi rotations, whose vectors may differ from PyTorch's in sign."""
    height, width = a.shape[-2:]
    if statically_known_true(height >= width):
        u, values, vh = factor.svd(a, full_matrices)
    elif statically_known_true(height <= width) or isinstance(height, int):
        v, values, uh = _svd_of_any_height(a.mT, full_matrices)
        u, vh = uh.mT, v.mT
    else:
        u, values, vh = _svd_of_any_height(a, full_matrices)
    return (u, values, vh) if compute_uv else (a.new_zeros(0), values, a.new_zeros(0))


def _svd_of_any_height(a: Tensor, full: bool) -> State:
    """Rows of zeros make the matrix tall, and change neither its vectors nor its values."""
    height, width = a.shape[-2:]
    count = torch.sym_min(height, width)
    padded = aten.constant_pad_nd(a, (0, 0, 0, torch.sym_max(height, width) - height))
    u, values, vh = factor.svd(padded, full)
    u = leading(leading(u, -2, height), -1, height if full else count)
    return u, leading(values, -1, count), vh if full else leading(vh, -2, count)


@lowers(aten.linalg_pinv.atol_rtol_tensor)
def _pseudo_inverse(
    a: Tensor, *, atol: Tensor | None = None, rtol: Any = None, hermitian: bool = False
) -> Any:
    """The singular values above the tolerance are inverted."""
    if a.is_complex():
        return NotImplemented
    u, values, vh = _svd((_symmetric(a) if hermitian else a).double())
    atol = values.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = (atol <= 0) * torch.finfo(a.dtype).eps * torch.sym_max(*a.shape[-2:])
    tolerance = torch.maximum(atol[..., None], rtol[..., None] * values[..., :1])
    inverted = torch.where(values > tolerance, 1 / values, 0)
    return ((vh.mT * inverted[..., None, :]) @ u.mT).to(a.dtype)


@lowers(aten.linalg_polar.default)
@_in_float64
def _polar(a: Tensor) -> State:
    """Both factors follow from the singular value decomposition."""
    u, values, vh = _svd(a)
    return u @ vh, (vh.mT * values[..., None, :]) @ vh


@lowers(aten.linalg_matrix_sqrth.default)
@_in_float64
def _square_root(a: Tensor) -> Any:
    """The square roots of the eigenvalues."""
    values, vectors = _eigh(a)
    return (vectors * values.clamp(min=0).sqrt()[..., None, :]) @ vectors.mT


@lowers(aten.linalg_matrix_exp.default)
@_in_float64
def _matrix_exponential(a: Tensor) -> Tensor:
    """Scaling and squaring."""
    return factor.exponential(a)
