"""Ramps, grids and windows whose length is free, which PyTorch would read as a plain integer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truecast.capture.rewrites.sizes import Size, along, is_free
from truecast.capture.rewrites.table import rewrites

COSINE_TERMS = {"hann": (0.5, 0.5), "hamming": (0.54, 0.46), "blackman": (0.42, 0.5, 0.08)}


def _float_type(dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype is not None and dtype.is_floating_point else torch.get_default_dtype()


def ramp(start: Any, end: Any, steps: Size, dtype: torch.dtype) -> Tensor:
    """Each half counts from its own end, as in PyTorch, so that both ends are exact."""
    first, last, gaps = (
        value.to(dtype) if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=dtype)
        for value in (start, end, steps - 1)
    )
    places = torch.arange(steps, dtype=dtype)
    step = (last - first) / gaps.clamp(min=1)
    is_early = (places < steps // 2) | (gaps == 0)
    return torch.where(is_early, first + step * places, last - step * (gaps - places))


def _wide_ramp(start: Any, end: Any, steps: Size, result: torch.dtype) -> Tensor:
    """In float64. For a result of integers, PyTorch truncates both ends first."""
    if not result.is_floating_point:
        start, end = (x.long() if isinstance(x, Tensor) else torch.sym_int(x) for x in (start, end))
    return ramp(start, end, steps, torch.float64)


@rewrites(torch.linspace)
def _linspace(start: Any, end: Any, steps: Size, *, dtype: Any = None, **_: Any) -> Any:
    """linspace is computed at run time."""
    if not (is_free(start, end, steps) or isinstance(start, Tensor) or isinstance(end, Tensor)):
        return NotImplemented
    if dtype is None or dtype.is_floating_point:
        return ramp(start, end, steps, _float_type(dtype))
    return _wide_ramp(start, end, steps, dtype).to(dtype)


@rewrites(torch.arange)
def _fractional_range(*bounds: Any, dtype: Any = None, **named: Any) -> Any:
    """A range of fractions is counted in float64, as in PyTorch."""
    names = ("end",) if len(bounds) == 1 and "end" not in named else ("start", "end", "step")
    given = {"start": 0, "step": 1} | dict(zip(names, bounds, strict=False)) | named
    start, end, step = numbers = [given[name] for name in ("start", "end", "step")]
    has_fractions = any(isinstance(each, float | torch.SymFloat) for each in numbers)
    if not (is_free(numbers) and has_fractions) or any(isinstance(n, Tensor) for n in numbers):
        return NotImplemented
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    places = torch.arange(math.ceil((end - start) / step), dtype=torch.float64)
    return (start + places * step).to(_float_type(dtype))


@rewrites(torch.logspace)
def _logspace(
    start: Any, end: Any, steps: Size, base: float = 10.0, *, dtype: Any = None, **_: Any
) -> Any:
    """logspace is computed at run time."""
    if not is_free(start, end, steps):
        return NotImplemented
    dtype = dtype or torch.get_default_dtype()
    return torch.pow(base, _wide_ramp(start, end, steps, dtype)).to(dtype)


@rewrites(F.affine_grid)
def _affine_grid(theta: Tensor, size: Sequence[Size], align_corners: bool | None = None) -> Any:
    """A sampling grid is computed from the sizes at run time."""
    if not is_free(list(size), theta.shape):
        return NotImplemented
    rank = len(size) - 2
    transform = theta.view(theta.shape[0], *[1] * rank, rank, rank + 1)
    grid = transform[..., rank]
    for axis, length in enumerate(size[2:]):
        count = torch.scalar_tensor(length, dtype=theta.dtype)
        offsets = 2 * torch.arange(length, dtype=theta.dtype) + 1 - count
        coordinates = offsets / ((count - 1).clamp(min=1) if align_corners else count)
        grid = grid + along(coordinates, axis, rank + 1) * transform[..., rank - 1 - axis]
    return grid


@rewrites(torch.fft.fftfreq, onesided=False)
@rewrites(torch.fft.rfftfreq, onesided=True)
def _frequencies(n: Size, d: Any = 1.0, *, dtype: Any = None, onesided: bool, **_: Any) -> Any:
    """A transform's frequencies are computed from its length at run time."""
    if not is_free(n, d):
        return NotImplemented
    bins = torch.arange(n // 2 + 1) if onesided else (torch.arange(n) + n // 2) % n - n // 2
    return bins.to(_float_type(dtype)) / (n * d)


def _window_places(length: Size, periodic: bool, dtype: Any) -> Tensor:
    """From -1 to 1 across the window, and 0 for a window of one."""
    places = torch.arange(length, dtype=_float_type(dtype))
    period = places.new_full((), length if periodic else length - 1)
    return torch.where(places.new_full((), length) == 1, 0, 2 * places / period - 1)


def cosine_window(
    length: Size, periodic: bool = True, *, terms: Sequence[float], dtype: Any = None, **_: Any
) -> Tensor:
    """A sum of cosines with PyTorch's coefficients, which are not ONNX's."""
    angle = math.pi * _window_places(length, periodic, dtype)
    return torch.stack([term * (k * angle).cos() for k, term in enumerate(terms)]).sum(0)


@rewrites(torch.hann_window, kind="hann")
@rewrites(torch.hamming_window, kind="hamming")
@rewrites(torch.blackman_window, kind="blackman")
@rewrites(torch.bartlett_window, kind="bartlett")
@rewrites(torch.kaiser_window, kind="kaiser")
def _window(
    window_length: Size, periodic: bool = True, *shape: float, kind: str, **options: Any
) -> Any:
    """A window is computed from its length at run time."""
    if not is_free(window_length):
        return NotImplemented
    given = [*shape, *(options[name] for name in ("alpha", "beta") if name in options)]
    if kind in COSINE_TERMS:
        terms = [*given, *COSINE_TERMS[kind][len(given) :]]
        return cosine_window(window_length, periodic, terms=terms, dtype=options.get("dtype"))
    places = _window_places(window_length, periodic, options.get("dtype"))
    if kind == "bartlett":
        return 1 - places.abs()
    beta = places.new_full((), given[0] if given else 12.0)
    return (beta * (1 - places * places).sqrt()).i0() / beta.i0()


@rewrites(torch.triu_indices, keeps=torch.ge)
@rewrites(torch.tril_indices, keeps=torch.le)
def _triangle_indices(
    row: Size, col: Size, offset: Size = 0, *, dtype: Any = torch.int64, keeps: Any, **_: Any
) -> Any:
    """A triangle's indices are found from the sizes at run time."""
    if not is_free(row, col, offset):
        return NotImplemented
    return keeps(torch.arange(col) - torch.arange(row)[:, None], offset).nonzero().T.to(dtype)
