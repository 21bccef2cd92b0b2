"""A layer in int8, with a step for each channel of its input.

The steps are folded into the weights, so the kernel sees plain integers. That subsumes outlier
smoothing and cross-layer equalisation, and works across any activation function.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from truecast.passes.layers import Layer
from truecast.passes.lossy.rounding import compensated
from truecast.passes.lossy.survey import Statistics

LEVELS = 255
_WATER_LEVELS = tuple(2.0**-k for k in range(7))
COMPENSATED = 0.5  # what is left of the weights' rounding error
_NEARLY_AS_GOOD = 1.15
_WORTH_A_PASS = 2.0  # the fall in error that pays for scaling the input in a pass of its own


@dataclass(frozen=True)
class Grid:
    """The input is taken as `origin + step * (q - zero_point)`, for `q` from 0 to 255."""

    step: Tensor
    origin: Tensor
    zero_point: int = 0
    is_centred: bool = False
    is_shared: bool = False
    """Whatever else reads the input gets it rounded too."""

    def with_step(self, step: Tensor) -> Grid:
        """A centred grid keeps its centre, and any other its origin."""
        shift = (step - self.step) * LEVELS / 2 * self.is_centred
        return replace(self, step=step, origin=self.origin - shift)

    def stretched(self, factor: float) -> Grid:
        return self.with_step(self.step * factor)

    def error_in(self, rows: Tensor) -> Tensor:
        exact = (rows - self.origin).div_(self.step)
        nearest = exact.round().clamp_(-self.zero_point, LEVELS - self.zero_point)
        return nearest.sub_(exact).mul_(self.step)


@dataclass(frozen=True)
class Quantized:
    """Computes `scale * integers(q - zero_point) + bias`."""

    grid: Grid
    integers: Tensor
    scale: Tensor
    bias: Tensor
    output_limit: float | None = None
    """If given, the output is rounded to 8 bits between this and its negative."""

    def as_floats(self, layer: Layer) -> Tensor:
        """The weight that it amounts to."""
        return self.integers * layer.per_output(self.scale) / layer.per_input(self.grid.step)


def _spans(seen: Statistics, may_shift: bool, is_symmetric: bool) -> Grid:
    """The tightest grid that holds each channel."""
    floor = float(seen.low.min())
    if is_symmetric:
        step = seen.high.maximum(-seen.low) / (LEVELS // 2)
        return Grid(step, torch.zeros_like(step), LEVELS // 2 + 1)
    if not may_shift:
        below, above = (-seen.low).clamp(min=0), seen.high.clamp(min=0)
        share = float((below / (below + above)).nanmedian())
        zero = min(max(round(LEVELS * share), 8), LEVELS - 8) if floor < 0 else 0
        step = (below / max(zero, 1)).maximum(above / (LEVELS - zero))
        return Grid(step, torch.zeros_like(step), zero)
    if (seen.low <= floor + 0.02 * abs(floor)).float().mean() > 0.3:  # as after a ReLU or GELU
        return Grid((seen.high - floor) / LEVELS, torch.full_like(seen.low, floor))
    return Grid((seen.high - seen.low) / LEVELS, seen.low, is_centred=True)


def _row_scales(weight: Tensor, largest: int) -> Tensor:
    rows = weight.flatten(1)
    return rows.amax(1).maximum(-rows.amin(1)).clamp(min=1e-20) / largest


def choose_grid(
    layer: Layer, seen: Statistics, largest: int, scales_freely: bool, is_symmetric: bool = False
) -> Grid:
    """Channels that matter little get coarser steps, which spares the weights and unseen data."""
    tight = _spans(seen, scales_freely and not any(layer.padding), is_symmetric)
    pull = layer.weight.square().mul_(layer.per_output(seen.importance))
    pull = pull.reshape(layer.groups, -1, *layer.weight.shape[1:]).transpose(1, 2)
    pull = pull.flatten(2).sum(2).flatten()
    pull = pull.clamp(min=1e-8 * float(pull.max()) + 1e-36)
    reach = layer.weight.abs().reshape(*layer.weight.shape[:2], -1).amax(2)

    scaled = torch.empty_like(reach)

    def predicted(step: Tensor) -> float:
        grouped = (step, seen.variance / step**2)
        steps, variances = (layer.per_input(each).flatten(1) for each in grouped)
        rounding = _row_scales(torch.mul(reach, steps, out=scaled), largest) ** 2 * variances.sum(1)
        taps = layer.weight[0, 0].numel()
        return float(pull @ step**2 + COMPENSATED * taps * (rounding @ seen.importance))

    widest = tight.step.max()
    level = (tight.step * pull.sqrt()).max() / pull.sqrt()
    steps = [tight.step.maximum((share * level).minimum(4 * widest)) for share in _WATER_LEVELS]
    errors = list(map(predicted, steps))
    step = next(s for s, e in zip(steps, errors, strict=True) if e <= _NEARLY_AS_GOOD * min(errors))
    uniform = widest.expand_as(step)
    if not scales_freely and predicted(uniform) < _WORTH_A_PASS * min(errors):
        step = uniform
    return tight.with_step(step)


def quantize(layer: Layer, seen: Statistics, grid: Grid, largest: int) -> Quantized:
    """The bias is corrected so that the mean output stays."""
    weight = layer.weight * layer.per_input(grid.step)
    scale = _row_scales(weight, largest)
    weight /= layer.per_output(scale)
    if seen.covariance is None:
        integers = weight.round()
    else:
        by_input = weight.transpose(0, 1)
        covariance = seen.covariance / grid.step / grid.step[:, None]
        rounded = compensated(by_input.flatten(1), covariance, largest)
        integers = rounded.reshape(by_input.shape).transpose(0, 1)
    result = Quantized(grid, integers.to(torch.int8).contiguous(), scale, layer.bias)
    got = replace(layer, weight=result.as_floats(layer)).answer_to(seen.mean - grid.origin)
    return replace(result, bias=layer.bias + layer.answer_to(seen.mean) - got)
