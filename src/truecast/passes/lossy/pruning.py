"""Removing channels that the others predict, with a least-squares refit of their readers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from truecast.passes.layers import Layer, layers
from truecast.passes.lossy.channels import Channels, tensors_with
from truecast.passes.lossy.survey import Statistics
from truecast.passes.network import Network

Surveyed = tuple[Layer, Statistics]

_MOST_STEPS = 48
_LANES = 16  # kernels work on this many channels at once, so fewer save nothing
_HOPELESS = 1.0


@dataclass(frozen=True)
class Cut:
    kept: Tensor
    error: float


class _Reader:
    """Its weights and the inverse covariance of the channels that are left, both normalised."""

    def __init__(self, layer: Layer, seen: Statistics) -> None:
        assert seen.covariance is not None
        spread = seen.covariance.diagonal().sqrt()
        factor = torch.linalg.cholesky(seen.covariance / spread / spread[:, None])
        self.inverse = torch.cholesky_inverse(factor)
        weight = layer.weight * layer.per_output(seen.importance.sqrt())
        self.weight = weight.transpose(0, 1).flatten(1) * spread[:, None]

    def costs(self) -> Tensor:
        return self.weight.square().sum(1) / self.inverse.diagonal().clamp(min=1e-12)

    def remove(self, channels: Tensor) -> float:
        columns, weight = self.inverse[:, channels], self.weight[channels]
        block = torch.linalg.inv(columns[channels])
        shares = columns @ block
        self.inverse.addmm_(shares, columns.T, alpha=-1)
        self.weight.addmm_(shares, weight, alpha=-1)
        return float((block @ weight * weight).sum())


def cuts(readers: Sequence[Surveyed]) -> list[Cut]:
    """Ever deeper ones, each taking the channels that are cheapest after the last."""
    width = readers[0][0].width
    size = _LANES * math.ceil(width / (_LANES * _MOST_STEPS))
    if width <= size or any(seen.covariance is None for _, seen in readers):
        return []
    try:
        states = [_Reader(*each) for each in readers]
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return []
    is_kept, error, found = torch.ones(width, dtype=torch.bool), 0.0, []
    for left in range((width - 1) // size * size, 0, -size):
        while (surplus := int(is_kept.sum()) - left) > 0:
            costs = torch.stack([state.costs() for state in states]).sum(0)
            # A few at a time: of two channels that predict each other, only one is cheap.
            count = min(surplus, max(size // 2, 4))
            chosen = costs.masked_fill(~is_kept, torch.inf).topk(count, largest=False).indices
            error += sum(state.remove(chosen) for state in states)
            is_kept[chosen] = False
        if not error < _HOPELESS:
            break
        found.append(Cut(is_kept.nonzero()[:, 0], error))
    return found


def refitted(layer: Layer, seen: Statistics, kept: Tensor) -> Layer:
    """The layer that reads only these channels, and comes closest to this one."""
    assert seen.covariance is not None
    spread = seen.covariance.diagonal().sqrt()[kept, None]
    rows = seen.covariance[kept] / spread
    by_input = layer.weight.transpose(0, 1)
    factor = torch.linalg.cholesky(rows[:, kept] / spread.T)
    fitted = torch.cholesky_solve(rows @ by_input.flatten(1), factor) / spread
    fewer = replace(layer, weight=fitted.reshape(len(kept), *by_input.shape[1:]).transpose(0, 1))
    shift = layer.answer_to(seen.mean) - fewer.answer_to(seen.mean[kept])
    return replace(fewer, bias=layer.bias + shift)


def pruned(
    surveyed: Mapping[str, Surveyed], kept: Mapping[Channels, Tensor]
) -> dict[str, Surveyed]:
    result, whole = dict(surveyed), slice(None)
    for channels, chosen in kept.items():
        for key in channels.readers:
            layer, seen = result[key]
            result[key] = refitted(layer, seen, chosen), seen.keeping(chosen, whole)
        for key in channels.writers | channels.filters:
            layer, seen = result[key]
            layer = replace(layer, weight=layer.weight[chosen], bias=layer.bias[chosen])
            if key in channels.filters:
                result[key] = replace(layer, groups=len(chosen)), seen.keeping(chosen, chosen)
            else:
                result[key] = layer, seen.keeping(whole, chosen)
    return result


def narrow(network: Network, smaller: Mapping[str, Surveyed]) -> None:
    """Give the layers with these keys these weights. Each use keeps its own stride and dilation."""
    changed: dict[Node, Layer] = {}
    between: set[Node] = set()
    for old in layers(network):
        if old.key not in smaller or torch.equal(smaller[old.key][0].weight, old.weight):
            continue
        new = smaller[old.key][0]
        changed[old.node] = replace(old, weight=new.weight, bias=new.bias, groups=new.groups)
        if old.groups == 1 and len(new.weight) != len(old.weight) and (found := tensors_with(old)):
            between |= found[1]
    for node in network.calls():
        if node in changed:
            changed[node].write(network)
        elif node in between:
            network.infer(node)
