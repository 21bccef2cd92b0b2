"""Least squares and covariances, whose own code reads its tensors' values."""

from typing import Any

import torch
from torch import Tensor

from truecast.capture.rewrites.sizes import always_equal
from truecast.capture.rewrites.table import rewrites


@rewrites(torch.linalg.lstsq)
def _least_squares(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> Any:
    """A least-squares solution is the product with the pseudo-inverse."""
    if driver not in (None, "gelsy"):  # The others give residuals only at full rank.
        return NotImplemented
    inverse = torch.linalg.pinv(input, rtol=rcond)
    is_vector = is_right_side_a_vector(input, b)
    solution = (inverse @ b[..., None])[..., 0] if is_vector else inverse @ b
    rank = torch.linalg.matrix_rank(input, rtol=rcond)
    return torch.return_types.linalg_lstsq((solution, b.new_zeros(0), rank, b.new_zeros(0)))  # type: ignore[attr-defined]


def is_right_side_a_vector(a: Tensor, b: Tensor) -> bool:
    """How PyTorch's solvers tell a batch of vectors from a matrix."""
    return b.ndim == 1 or (
        b.ndim == a.ndim - 1 and all(map(always_equal, b.shape, a.shape[:-1], strict=True))
    )


@rewrites(torch.cov, Tensor.cov)
def _covariance(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """A covariance is computed without the checks on its weights."""
    x = input if input.ndim == 2 else input.reshape(1, -1)
    ones = x.new_ones(x.shape[1])
    importance = ones if aweights is None else aweights
    weights = importance * (ones if fweights is None else fweights)
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (weights * importance).sum() / total.clamp(min=1e-30)
    covariance = (centred * weights) @ centred.mT / freedom.clamp(min=0)
    return covariance.reshape(()) if always_equal(x.shape[0], 1) else covariance


@rewrites(torch.corrcoef, Tensor.corrcoef)
def _correlation(input: Tensor) -> Tensor:
    """A correlation is computed without the checks on its weights."""
    covariance = _covariance(input)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations / deviations[:, None]).clamp(-1, 1)
