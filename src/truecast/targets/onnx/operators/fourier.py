"""Fourier transforms, and their windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truecast.capture.rewrites.factories import COSINE_TERMS, cosine_window
from truecast.capture.rewrites.sizes import Size, along, is_free
from truecast.targets.onnx.operators.table import aten, lowers

_LONGEST_PRODUCT = 1024
"""Up to this fixed length a matrix product is used, which needs no DFT and runs faster than one."""


def _is_short(length: Size) -> bool:
    return not is_free(length) and length <= _LONGEST_PRODUCT


def _by_product(rows: Tensor, bins: int, normalization: int, forward: bool) -> Tensor:
    length = rows.shape[1]
    turns = (torch.arange(length)[:, None] * torch.arange(bins) % length).to(rows.dtype.to_real())
    angles = turns * ((-2 if forward else 2) * math.pi / length)
    cosines, sines = angles.cos(), angles.sin()
    basis = torch.stack([cosines, sines], -1).flatten(1)
    if rows.is_complex():
        basis = torch.stack([basis, torch.stack([-sines, cosines], -1).flatten(1)], 1).flatten(0, 1)
        rows = torch.view_as_real(rows).flatten(1)
    product = rows @ (basis / length ** (normalization / 2))
    return torch.view_as_complex(product.view(rows.shape[0], bins, 2))


def _as_rows(transform: Callable[[Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    moved = x.movedim(dim, -1)
    *leading, length = moved.shape
    rows = transform(moved.reshape(math.prod(leading), length))
    return rows.reshape(*leading, rows.shape[1]).movedim(-1, dim)


def _is_rows(x: Tensor, dims: Sequence[int]) -> bool:
    """OpenVINO transforms axis 1 whatever a DFT of opset 20 says, so no other is written."""
    return x.ndim == 2 and list(dims) == [1]


@lowers(aten._fft_c2c.default)
def _complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Any:
    """One axis at a time, and by a matrix product where that is short."""
    if _is_rows(x, dims):
        length = x.shape[1]
        return (
            _by_product(x, length, normalization, forward) if _is_short(length) else NotImplemented
        )
    for dim in dims:
        x = _as_rows(lambda rows: aten._fft_c2c(rows, [1], normalization, forward), x, dim)
    return x


@lowers(aten._fft_r2c.default)
def _real(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Any:
    """One axis at a time, and by a matrix product where that is short."""
    *others, last = dims
    length = x.shape[last]
    if _is_rows(x, dims) and _is_short(length):
        return _by_product(x, length // 2 + 1 if onesided else length, normalization, True)
    # ONNX infers a wrong size for a half spectrum of free length, so the whole one is cut.
    is_cut = onesided and is_free(length)
    if _is_rows(x, dims) and not is_cut:
        return NotImplemented
    half = onesided and not is_cut
    x = _as_rows(lambda rows: aten._fft_r2c(rows, [1], normalization, half), x, last)
    if is_cut:
        x = x.index_select(last, torch.arange(length // 2 + 1))
    return aten._fft_c2c(x, others, normalization, True) if others else x


@lowers(aten._fft_c2r.default)
def _inverse_real(x: Tensor, dims: Sequence[int], normalization: int, length: Size) -> Tensor:
    """The half spectrum is mirrored into a whole one, whose transform's real part is kept."""
    *others, last = dims
    if others:
        x = aten._fft_c2c(x, others, normalization, False)
    bins = torch.arange(length)
    is_mirrored = bins > length // 2
    parts = torch.view_as_real(x).index_select(last, torch.where(is_mirrored, length - bins, bins))
    conjugated = is_mirrored[:, None] & (torch.arange(2) == 1)
    signs = along(torch.where(conjugated, -1, 1), last + 1, parts.ndim).movedim(1, -1)
    whole = aten._fft_c2c(torch.view_as_complex(parts * signs), [last], normalization, False)
    return torch.view_as_real(whole).select(-1, 0)


for _kind, _terms in COSINE_TERMS.items():
    _window = getattr(aten, f"{_kind}_window")
    lowers(_window.default, _window.periodic, terms=_terms)(cosine_window)
