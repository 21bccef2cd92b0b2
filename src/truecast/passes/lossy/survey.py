"""What each layer reads on real data. One survey serves every candidate."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from truecast.passes.layers import Layer
from truecast.passes.lossy.sensitivity import Visit
from truecast.passes.network import Network

_MOST_ROWS = 256  # of one sample, for the covariance
_ROWS_AT_ONCE = 1024
_WIDEST = 5120
_FEW_ROWS = 500
_DEVIATIONS = 5


@dataclass(frozen=True)
class Statistics:
    """Of each input channel, but for the last two."""

    low: Tensor
    high: Tensor
    mean: Tensor
    variance: Tensor
    covariance: Tensor | None
    """Damped, the more the fewer rows it has seen. None for a grouped or very wide layer."""
    importance: Tensor
    """What a unit of noise costs in each output channel."""
    output_peak: Tensor

    def keeping(self, inputs: Tensor | slice, outputs: Tensor | slice) -> Statistics:
        return replace(
            self,
            **{name: getattr(self, name)[inputs] for name in ("low", "high", "mean", "variance")},
            covariance=None if self.covariance is None else self.covariance[inputs][:, inputs],
            importance=self.importance[outputs],
            output_peak=self.output_peak[outputs],
        )

    def of_inputs_over(self, sizes: Tensor) -> Statistics:
        covariance = self.covariance
        return replace(
            self,
            **{name: getattr(self, name) / sizes for name in ("low", "high", "mean")},
            variance=self.variance / sizes**2,
            covariance=None if covariance is None else covariance / sizes / sizes[:, None],
        )

    def of_outputs_over(self, sizes: Tensor) -> Statistics:
        importance, peak = self.importance * sizes**2, self.output_peak / sizes
        return replace(self, importance=importance, output_peak=peak)


class _Tally:
    def __init__(self, visit: Visit, has_covariance: bool) -> None:
        layer = visit.layer
        self._pivot = layer.rows(visit.input).mean(0)  # so that a large mean cancels nothing
        self._low, self._high = self._pivot.clone(), self._pivot.clone()
        self._sums = torch.zeros(2, layer.width, dtype=torch.float64)
        is_kept = has_covariance and layer.groups == 1 and layer.width <= _WIDEST
        self._products = torch.zeros(layer.width, layer.width) if is_kept else None
        self._waiting: list[Tensor] = []
        self._importance = torch.zeros(len(layer.weight))
        self._peak = torch.zeros(len(layer.weight))
        self._rows = 0
        self._weight = 0.0

    def add(self, visit: Visit, generator: torch.Generator) -> None:
        layer = visit.layer
        rows = layer.rows(visit.input)
        self._low, self._high = self._low.minimum(rows.amin(0)), self._high.maximum(rows.amax(0))
        self._importance += layer.per_channel(visit.output_gradient.square())
        if layer.kernel:  # only a convolution's output is ever rounded
            self._peak = self._peak.maximum(
                visit.output.abs().amax((0, *range(2, visit.output.ndim)))
            )
        chosen = torch.randperm(len(rows), generator=generator)[:_MOST_ROWS]
        rows = rows[chosen] - self._pivot
        # Rows that the output depends on count for more, but no row for nothing.
        pull = layer.rows(visit.input_gradient)[chosen].norm(dim=1, keepdim=True)
        weights = 0.25 + pull / pull.mean().clamp(min=1e-30)
        self._sums += torch.stack([(weights * rows).sum(0), (weights * rows * rows).sum(0)])
        self._rows += len(rows)
        self._weight += float(weights.sum())
        if self._products is not None:
            self._waiting.append(rows * weights.sqrt())
            if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
                self._flush()

    def _flush(self) -> None:
        if self._products is not None and self._waiting:
            rows = torch.cat(self._waiting)
            self._products.addmm_(rows.T, rows)
            self._waiting.clear()

    def statistics(self, samples: int) -> Statistics | None:
        self._flush()
        mean, square = (self._sums / self._weight).float()
        variance = (square - mean**2).clamp(min=0)
        if not (variance.isfinite().all() and self._importance.isfinite().all() and variance.any()):
            return None
        if (covariance := self._products) is not None:
            covariance.div_(self._weight).addr_(mean, mean, alpha=-1)
            damping = 0.005 + 0.25 * len(mean) / self._rows
            covariance.diagonal().add_(damping * (variance + 0.1 * variance.median()))
            covariance.diagonal().add_(1e-6 * variance.mean())
        importance, mean = self._importance / samples, mean + self._pivot
        if self._rows < _FEW_ROWS:  # a channel's own ends are then far inside its true range
            reach = _DEVIATIONS * variance.sqrt()
            self._low = self._low.minimum(mean - reach).clamp(min=float(self._low.min()))
            self._high = self._high.maximum(mean + reach).clamp(max=float(self._high.max()))
        return Statistics(self._low, self._high, mean, variance, covariance, importance, self._peak)


class _Survey:
    def __init__(self, generator: torch.Generator, has_covariances: bool) -> None:
        self._generator = generator
        self._has_covariances = has_covariances
        self._tallies: dict[str, tuple[Layer, _Tally]] = {}
        self.samples = 0

    def add(self, visit: Visit) -> None:
        if visit.layer.key not in self._tallies:
            self._tallies[visit.layer.key] = visit.layer, _Tally(visit, self._has_covariances)
        self._tallies[visit.layer.key][1].add(visit, self._generator)

    def result(self) -> dict[str, tuple[Layer, Statistics]]:
        found = {
            k: (layer, each.statistics(self.samples)) for k, (layer, each) in self._tallies.items()
        }
        return {key: (layer, seen) for key, (layer, seen) in found.items() if seen}


def survey(
    samples: Iterable[list[Visit]], generator: torch.Generator
) -> dict[str, tuple[Layer, Statistics]]:
    found = _Survey(generator, has_covariances=True)
    for visits in samples:
        found.samples += 1
        for visit in visits:
            found.add(visit)
    return found.result()


def survey_ranges(
    runs: Iterable[tuple[Network, Sequence[Tensor]]], generator: torch.Generator
) -> dict[str, tuple[Layer, Statistics]]:
    """In next to no memory: there is no backward pass, and all outputs count alike."""
    found = _Survey(generator, has_covariances=False)

    def observe(node: Node, operator: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = operator(*args)
        if (layer := Layer.at(node)) and args[0].numel():
            pulls = (torch.ones(()).expand_as(each) for each in (args[0], result))
            found.add(Visit(layer, args[0], result, *pulls))
        return result

    for network, inputs in runs:
        found.samples += 1
        network.run(inputs, observe)
    return found.result()
