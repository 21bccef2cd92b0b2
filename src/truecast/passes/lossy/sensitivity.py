"""How much each layer's errors matter, from one backward pass a sample.

The gradient `g` is random, and drawn so that an error `e` in a tensor costs, on average,
`(g · e)²` of the budget. That needs no labels, and holds while errors are small.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from truecast.checks.losses import MIN_PROBABILITY, OutputMetric
from truecast.passes.layers import Layer
from truecast.passes.network import Network

_LEAST_DOUBT = 0.02  # a confident answer still moves under a large error


@dataclass(frozen=True)
class Visit:
    """One use of a layer, on one sample."""

    layer: Layer
    input: Tensor
    output: Tensor
    input_gradient: Tensor
    output_gradient: Tensor


def _of_softmax(logits: Tensor, noise: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        doubt = (logits.sigmoid() * (-logits).sigmoid()).clamp(min=_LEAST_DOUBT / 2)
        return noise * (doubt / (2 * logits.numel())).sqrt()
    chances = logits.double().softmax(axis)
    spread = chances.sqrt() * noise
    spread -= chances * spread.sum(axis, keepdim=True)
    doubt = (chances * (1 - chances)).sum(axis, keepdim=True).clamp(min=1e-12)
    return (spread * ((_LEAST_DOUBT / doubt).clamp(min=1) / (2 * doubt.numel())).sqrt()).float()


def _compute_probability_direction(
    probabilities: Tensor, noise: Tensor, axis: int | None
) -> Tensor:
    """Return the direction for their logits, times the logits' derivative by them."""
    probabilities = probabilities.double().clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    if axis is None:
        variances = probabilities * (1 - probabilities)
        return _of_softmax(probabilities.logit(), noise, None) / variances
    return _of_softmax(probabilities.log(), noise, axis) / probabilities


def _direction(output: Tensor, metric: OutputMetric, generator: torch.Generator) -> Tensor:
    noise = torch.randint(2, output.shape, generator=generator) * 2.0 - 1
    budget, values = metric.budget, output.numpy()
    allowed = budget.allowed_loss
    if budget.kind in ("logits", "multilabel"):
        direction = _of_softmax(output, noise, budget.class_axis)
    elif budget.kind == "probabilities":
        direction = _compute_probability_direction(output, noise, budget.class_axis)
    elif budget.kind == "embedding":
        lengths = output.norm(dim=-1, keepdim=True)
        direction = noise / lengths / (2 * lengths.count_nonzero()) ** 0.5
    elif budget.kind == "image":
        scale = budget.peak * torch.from_numpy(metric.compute_channel_fractions(values))
        direction = noise / scale / output.numel() ** 0.5
    else:
        norms = np.zeros(values.shape)
        for group, norm in metric.group_by_magnitude(values, np.ones(values.shape, bool)):
            norms[group] = norm
        direction, allowed = noise / torch.from_numpy(norms), allowed**2
    return direction.div(allowed**0.5).nan_to_num(0, 0, 0).to(output.dtype)


def visits(
    network: Network,
    inputs: Sequence[Tensor],
    metrics: Sequence[OutputMetric],
    generator: torch.Generator,
) -> list[Visit]:
    """Without the layers that no gradient reaches, which are therefore left as they are."""
    seen: list[tuple[Layer, Tensor, Tensor]] = []

    def observe(node: Node, operator: Callable[..., Any], args: Sequence[Any]) -> Any:
        if not (layer := Layer.at(node)):
            return operator(*args)
        x = args[0].view_as(args[0]) if args[0].requires_grad else args[0].detach().requires_grad_()
        seen.append((layer, x, operator(x, *args[1:])))
        return seen[-1][-1]

    with torch.enable_grad():
        pairs = zip(network.run(inputs, observe), metrics, strict=True)
        ends = [
            (y * _direction(y.detach(), m, generator)).sum() for y, m in pairs if y.requires_grad
        ]
    if not ends:
        return []
    tensors = [tensor for _, *both in seen for tensor in both]
    gradients = torch.autograd.grad(ends, tensors, allow_unused=True)
    return [
        Visit(layer, x.detach(), y.detach(), into, out)
        for (layer, x, y), into, out in zip(seen, gradients[::2], gradients[1::2], strict=True)
        if out is not None and x.numel()
    ]
