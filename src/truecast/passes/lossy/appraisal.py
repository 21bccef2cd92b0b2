"""What each layer's change really costs, on samples that did not shape it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from truecast.passes.layers import Layer
from truecast.passes.lossy.channels import Channels
from truecast.passes.lossy.pruning import Surveyed, refitted
from truecast.passes.lossy.quantize import COMPENSATED, Quantized
from truecast.passes.lossy.sensitivity import Visit

_STRETCHES = (1.0, 0.65, 1.4)  # below 1 the grid clips what calibration saw
_CLIPPING_MUST_GAIN = 1.3  # its errors are rare, so a few samples understate them


@dataclass(frozen=True)
class Appraisal:
    int8_errors: dict[str, float]
    stretches: dict[str, float]
    """For each layer, how much wider a grid gave the least error in the model's output."""
    cut_errors: dict[Channels, float]


def _rounding_error(layer: Layer, quantized: Quantized) -> Layer:
    rounded = replace(layer, weight=quantized.as_floats(layer))
    bias = quantized.bias - rounded.answer_to(quantized.grid.origin) - layer.bias
    return replace(layer, weight=rounded.weight - layer.weight, bias=bias)


def _pruning_error(layer: Layer, fewer: Layer, kept: Tensor) -> Layer:
    weight = (-layer.weight).index_add(1, kept, fewer.weight)
    return replace(layer, weight=weight, bias=fewer.bias - layer.bias)


def _effects(visit: Visit, error: Layer) -> Tensor:
    own = replace(visit.layer, weight=error.weight, bias=error.bias)
    return own.per_channel(own(visit.input).mul_(visit.output_gradient))


def appraise(
    samples: Iterable[list[Visit]],
    surveyed: Mapping[str, Surveyed],
    rounded: Mapping[str, Quantized],
    kept: Mapping[Channels, Tensor],
) -> Appraisal:
    """`rounded` holds weights rounded to the nearest, and `kept` one trial cut of each set."""
    roundings = {key: _rounding_error(surveyed[key][0], each) for key, each in rounded.items()}
    prunings = {
        key: (channels, _pruning_error(surveyed[key][0], refitted(*surveyed[key], chosen), chosen))
        for channels, chosen in kept.items()
        for key in channels.readers
    }
    totals = {key: torch.zeros(len(_STRETCHES)) for key in rounded}
    cut_totals = dict.fromkeys(kept, 0.0)
    count = 0
    for visits in samples:
        count += 1
        effects: dict[Channels, float] = defaultdict(float)
        for visit in visits:
            key = visit.layer.key
            if key in prunings:
                effects[prunings[key][0]] += float(_effects(visit, prunings[key][1]).sum())
            if key in rounded:
                left = 1 if surveyed[key][1].covariance is None else COMPENSATED
                totals[key] += left * _effects(visit, roundings[key]).square().sum()
                rows, pull = map(visit.layer.rows, (visit.input, visit.input_gradient))
                for place, stretch in enumerate(_STRETCHES):
                    errors = rounded[key].grid.stretched(stretch).error_in(rows)
                    totals[key][place] += errors.mul_(pull).sum(0).square().sum()
        for channels, effect in effects.items():
            cut_totals[channels] += effect**2
    caution = torch.tensor([_CLIPPING_MUST_GAIN if each < 1 else 1 for each in _STRETCHES])
    best = {key: int((total * caution).argmin()) for key, total in totals.items()}
    return Appraisal(
        {key: float(totals[key][place]) / count for key, place in best.items()},
        {key: _STRETCHES[place] for key, place in best.items()},
        {channels: total / count for channels, total in cut_totals.items()},
    )
