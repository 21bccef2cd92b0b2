"""Gamma, error and Bessel functions, in float64 and to about the precision of float32."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truecast.targets.onnx.operators.elementwise import as_float
from truecast.targets.onnx.operators.repetition import repeat
from truecast.targets.onnx.operators.table import aten, lowers

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_SHIFT = 6
"""The asymptotic series start this far to the right, where they have converged."""


def _in_float64(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def widened(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function(x.double(), *args, **kwargs).to(as_float(x).dtype)

    return widened


def _steps(x: Tensor, count: int) -> Tensor:
    """x, x + 1, ... along a new last axis."""
    return x[..., None] + torch.arange(count, dtype=x.dtype)


def _from_nearest_integer(x: Tensor) -> Tensor:
    return math.pi * (x - x.round())


@lowers(aten.lgamma.default)
@_in_float64
def _log_gamma(x: Tensor) -> Tensor:
    """Stirling's series, with the reflection formula below one half."""
    right = torch.where(x < 0.5, 1 - x, x)
    z = right + _SHIFT
    series = sum(b / (k * (k - 1)) * z ** (1 - k) for k, b in _BERNOULLI.items())
    stirling = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series
    value = stirling - _steps(right, _SHIFT).log().sum(-1)
    reflected = math.log(math.pi) - _from_nearest_integer(x).sin().abs().log() - value
    value = torch.where((x == 1) | (x == 2), 0, torch.where(x < 0.5, reflected, value))
    return torch.where(x.isinf(), math.inf, value)


@lowers(aten.digamma.default)
@_in_float64
def _digamma(x: Tensor) -> Tensor:
    """The asymptotic series, with the reflection formula below zero."""
    right = torch.where(x < 0, 1 - x, x)
    z = right + _SHIFT
    series = sum(b / k * z**-k for k, b in _BERNOULLI.items())
    value = z.log() - 0.5 / z - series - (1 / _steps(right, _SHIFT)).sum(-1)
    angle = _from_nearest_integer(x)
    reflected = torch.where(angle == 0, math.nan, value - math.pi * angle.cos() / angle.sin())
    return torch.where(x < 0, reflected, value)


def _hurwitz(s: int, q: Tensor) -> Any:
    """The sum of (q + k) ** -s over all k, by the Euler-Maclaurin formula."""
    z, rising = q + 2 * _SHIFT, s
    total = (_steps(q, 2 * _SHIFT) ** -s).sum(-1)
    total = total + z ** (1 - s) / (s - 1) + z**-s / 2
    for k, b in _BERNOULLI.items():
        total = total + b / math.factorial(k) * rising * z ** (1 - k - s)
        rising = rising * (s + k - 1) * (s + k)
    return total


@lowers(aten.polygamma.default)
def _polygamma(order: int, x: Tensor) -> Any:
    """Hurwitz's zeta function, with the reflection formula below zero."""
    if order == 0:
        return _digamma(x)
    wide, s = x.double(), order + 1
    fraction = wide - wide.floor()
    # Below zero, the terms up to x's fraction are those of a difference of two more sums.
    negative_terms = (-1) ** s * (_hurwitz(s, 1 - fraction) - _hurwitz(s, (1 - wide).abs()))
    total = _hurwitz(s, torch.where(wide < 0, fraction, wide))
    total = total + torch.where(wide < 0, negative_terms, 0)
    return ((-1) ** s * math.factorial(order) * total).to(as_float(x).dtype)


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x²) erfc(x) for x from 1.5 on, by its continued fraction."""
    fraction = x
    for k in range(20, 0, -1):
        fraction = x + k / 2 / fraction
    return 1 / (fraction * math.sqrt(math.pi))


@lowers(aten.erfc.default)
def _erfc(x: Tensor) -> Tensor:
    """A continued fraction in the tail, where 1 - erf(x) cancels."""
    x = as_float(x)
    return torch.where(x > 1.5, _scaled_tail(x.clamp(min=1.5)) * (-x * x).exp(), 1 - x.erf())


@lowers(aten.special_erfcx.default)
def _erfcx(x: Tensor) -> Tensor:
    """A continued fraction in the tail, where exp(x²) overflows."""
    x = as_float(x)
    return torch.where(x > 1.5, _scaled_tail(x.clamp(min=1.5)), (1 - x.erf()) * (x * x).exp())


@lowers(aten.special_log_ndtr.default)
def _log_normal_cdf(x: Tensor) -> Tensor:
    """The scaled error function in the lower tail, where the probability underflows."""
    t = as_float(x) / math.sqrt(2)
    lower = t < -1
    scaled = _erfcx(torch.where(lower, -t, t.abs())) / 2
    tail = scaled * (-t * t).exp()
    return torch.where(lower, scaled.log() - t * t, torch.where(t < 0, tail.log(), (-tail).log1p()))


def _erfc_inverse(p: Tensor) -> Tensor:
    """For p up to 1, by Newton's method on the logarithm, which is nearly a parabola."""
    target = p.log()

    def refine(_: Tensor, x: Tensor) -> tuple[Tensor]:
        scaled = _erfcx(x)
        return (x + (scaled.log() - x * x - target) * scaled * math.sqrt(math.pi) / 2,)

    return torch.where(p == 0, math.inf, repeat(6, refine, (-target).sqrt())[0])


@lowers(aten.erfinv.default)
@_in_float64
def _erf_inverse(y: Tensor) -> Tensor:
    """Newton's method, and a series near zero."""
    t = y * math.sqrt(math.pi) / 2
    series = t * (1 + t * t * (1 / 3 + t * t * 7 / 30))
    return torch.where(y.abs() < 0.05, series, y.sign() * _erfc_inverse(1 - y.abs()))


@lowers(aten.special_ndtri.default)
@_in_float64
def _normal_quantile(p: Tensor) -> Tensor:
    """Newton's method."""
    return (p - 0.5).sign() * math.sqrt(2) * _erfc_inverse(2 * torch.minimum(p, 1 - p))


@lowers(aten.i0.default, aten.special_modified_bessel_i0.default, order=0, scaled=False)
@lowers(aten.special_i1.default, aten.special_modified_bessel_i1.default, order=1, scaled=False)
@lowers(aten.special_i0e.default, order=0, scaled=True)
@lowers(aten.special_i1e.default, order=1, scaled=True)
@_in_float64
def _modified_bessel(x: Tensor, *, order: int, scaled: bool) -> Tensor:
    """The power series up to 12, and the asymptotic series beyond."""
    size = x.abs()
    quarter, near, far = size * size / 4, torch.ones_like(x), torch.ones_like(x)
    for k in range(24, 0, -1):
        near = 1 + near * quarter / (k * (k + order))
    for k in range(8, 0, -1):
        far = 1 + far * (((2 * k - 1) ** 2 - 4 * order) / (8 * k)) / size
    near = near * (size / 2) ** order * (-size).exp()
    value = torch.where(size < 12, near, far / (2 * math.pi * size).sqrt()) * x.sign() ** order
    return value if scaled else value * size.exp()
