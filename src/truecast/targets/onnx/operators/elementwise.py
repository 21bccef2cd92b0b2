"""Elementwise operators that are missing, or wrong at zeros, infinities or near a cancellation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truecast.targets.onnx.operators.table import aten, lowers, prims


def as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


@lowers(aten.add.Tensor, combine=torch.add)
@lowers(aten.sub.Tensor, combine=torch.sub)
@lowers(aten.mul.Tensor, combine=torch.mul)
@lowers(aten.div.Tensor, combine=torch.div)
def _with_a_free_fraction(x: Any, y: Any, *, combine: Any, **options: Any) -> Any:
    """Whole numbers become floats before they meet a fraction that is computed at run time."""
    if not (isinstance(x, Tensor) and isinstance(y, torch.SymFloat)):
        return NotImplemented
    is_whole = not (x.is_floating_point() or x.is_complex())
    return combine(*_alike(x, y), **options) if is_whole else NotImplemented


@lowers(aten.remainder.Tensor, aten.remainder.Scalar)
def _remainder(x: Tensor, y: Any) -> Any:
    """From the exact `fmod`, since `x - floor(x / y) * y` is off by `y` near its multiples."""
    if not torch.result_type(x, y).is_floating_point:
        return NotImplemented
    x, y = _alike(x, y)
    rest = x.fmod(y)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@lowers(aten.floor_divide.default)
def _floor_divide(x: Tensor, y: Any) -> Any:
    """From the remainder, since the quotient may be rounded up to a whole number."""
    if not torch.result_type(x, y).is_floating_point:
        return NotImplemented
    x, y = _alike(x, y)
    rest = torch.where(y.isinf() & x.isfinite(), x, x.fmod(y))  # OpenVINO's fmod gives NaN there
    quotient = (x - rest) / y - ((rest != 0) & ((rest < 0) != (y < 0))).to(x.dtype)
    nearest = quotient.floor() + (quotient - quotient.floor() > 0.5).to(x.dtype)
    return torch.where((y == 0) | (quotient == 0), (x / y).floor(), nearest)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _rounded_quotient(x: Tensor, y: Any, *, rounding_mode: str | None) -> Any:
    """Integers are divided as integers, and not in float32."""
    if rounding_mode == "floor":
        return torch.floor_divide(*_alike(x, y))
    if rounding_mode is None or torch.result_type(x, y).is_floating_point:
        return NotImplemented
    x, y = _alike(x, y)
    return x.abs() // y.abs() * x.sign() * y.sign()


def _alike(x: Tensor, y: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(x, y)
    return x.to(dtype), y.to(dtype) if isinstance(y, Tensor) else torch.scalar_tensor(
        y, dtype=dtype
    )


@lowers(aten.signbit.default, prims.signbit.default)
def _sign_bit(x: Tensor) -> Tensor:
    """The reciprocal tells -0.0 from 0.0."""
    return (x < 0) | (1 / x < 0) if x.is_floating_point() else x < 0


@lowers(aten.atan2.default)
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle is right on the axes and at the origin."""
    y, x = as_float(y), as_float(x)
    rise, run = y.abs(), x.abs()
    slope = torch.where(rise == run, (rise > 0).to(torch.result_type(y, x)), rise / run)
    angle = torch.where(_sign_bit(x), math.pi - slope.atan(), slope.atan())
    return angle * torch.where(_sign_bit(y), -1, 1)


@lowers(aten.hypot.default)
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    """Scaled by the larger side, so that the squares cannot overflow."""
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    ratio = torch.where(small == large, 1, small / large)
    return large * (1 + ratio * ratio).sqrt()


@lowers(aten.fmax.default, extreme=torch.maximum)
@lowers(aten.fmin.default, extreme=torch.minimum)
def _extreme_of_numbers(x: Tensor, y: Tensor, *, extreme: Callable[..., Tensor]) -> Tensor:
    """A NaN on one side gives the other."""
    return torch.where(x != x, y, torch.where(y != y, x, extreme(x, y)))


@lowers(aten.clamp.default)
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    """An integer and a float as bounds are both floats."""
    if not x.is_floating_point() or {type(low), type(high)} != {int, float}:
        return NotImplemented
    return x.clamp(float(low), float(high))


@lowers(aten.log2.default, base=2)
@lowers(aten.log10.default, base=10)
def _logarithm(x: Tensor, *, base: int) -> Tensor:
    """Exact at whole powers, where rounding it down would else come out one short."""
    x = as_float(x)
    estimate = x.log() / x.new_full((), math.log(base))
    whole = estimate.round()
    return torch.where(base**whole == x, whole, estimate)


@lowers(aten.log1p.default)
def _log1p(x: Tensor) -> Tensor:
    """Corrected for the rounding of 1 + x."""
    x = as_float(x)
    total = 1 + x
    lost = torch.where((x > -0.5) & (x < 1), (x - (total - 1)) / total, 0)
    return total.log() + lost


@lowers(aten.expm1.default)
def _expm1(x: Tensor) -> Tensor:
    """A series near zero, where exp(x) - 1 cancels."""
    x = as_float(x)
    return torch.where(x.abs() < 0.02, x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), x.exp() - 1)


@lowers(aten.log_sigmoid.default)
def _log_sigmoid(x: Tensor) -> Tensor:
    """Without the sigmoid, which underflows."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


@lowers(aten.logit.default)
def _logit(x: Tensor, eps: float | None = None) -> Any:
    """Clamped in PyTorch's order, which matters for an `eps` above one half."""
    if eps is None or eps <= 0.5:
        return NotImplemented
    clamped = torch.where(x < eps, eps, x.clamp(max=1 - eps))
    return (clamped / (1 - clamped)).log()


@lowers(aten.frexp.Tensor)
def _frexp(x: Tensor) -> Any:
    """The exponent comes from a logarithm, corrected where that rounds across a power of two."""
    if x.dtype == torch.float64:
        return NotImplemented
    size = torch.where((x == 0) | ~x.isfinite(), 0.5, x.abs()).double()
    exponent = (size.log() / math.log(2)).round()
    exponent = exponent + (size >= 2**exponent)
    return (x.double() / 2**exponent).to(x.dtype), exponent.int()


@lowers(aten.rrelu_with_noise_functional.default)
def _rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Any:
    """In inference it is a leaky ReLU."""
    return NotImplemented if training else (aten.leaky_relu(x, (lower + upper) / 2), noise.clone())


@lowers(aten.addmm.default, product=torch.matmul)
@lowers(aten.addmv.default, product=torch.matmul)
@lowers(aten.baddbmm.default, product=torch.matmul)
@lowers(aten.addbmm.default, product=lambda left, right: (left @ right).sum(0))
def _product_alone(
    x: Tensor, left: Tensor, right: Tensor, *, product: Any, beta: float = 1, alpha: float = 1
) -> Any:
    """With beta 0 the added tensor is ignored, even where it is not finite."""
    return product(left, right) * alpha if beta == 0 else NotImplemented
