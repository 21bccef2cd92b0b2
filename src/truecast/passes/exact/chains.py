"""Two layers with nothing between them as one, where that is no more arithmetic."""

from dataclasses import replace

import torch

from truecast.passes.layers import Layer, layers
from truecast.passes.network import Network, only_user


def _composed(first: Layer, second: Layer) -> Layer | None:
    if first.groups > 1 or second.groups > 1 or len(first.kernel) != len(second.kernel):
        return None
    wide = first if second.is_pointwise else second
    size = len(second.weight) * first.width * wide.weight[0, 0].numel()
    if size > first.weight.numel() + second.weight.numel():
        return None
    inner, outer = first.weight.double(), second.weight.double()
    if second.is_pointwise:
        weight = torch.einsum("om,mi...->oi...", outer.flatten(1), inner)
    elif first.is_pointwise and not (any(second.padding) and first.bias.any()):
        weight = torch.einsum("om...,mi->oi...", outer, inner.flatten(1))
    else:
        return None
    bias = second.bias + second.answer_to(first.bias)
    return replace(wide, node=second.node, weight=weight, bias=bias)


def fold_chains(network: Network) -> bool:
    changed = False
    for second in layers(network):
        first = Layer.at(second.input)
        if first and only_user(first.node) and (both := _composed(first, second)):
            both.write(network, first.input)
            changed = True
    return changed
