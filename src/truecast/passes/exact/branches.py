"""`x + conv(x)`, and other sums of convolutions of one input, as one convolution."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from truecast.passes.layers import Layer, channel_affine
from truecast.passes.network import Network, aten, constant, is_tensor, only_user


def _is_centred(layer: Layer) -> bool:
    sizes = zip(layer.kernel, layer.padding, layer.dilation, strict=True)
    return all(size % 2 and padding == size // 2 * step for size, padding, step in sizes)


def _geometry(layer: Layer) -> tuple[object, ...]:
    return layer.stride, layer.dilation, layer.groups, len(layer.weight)


def _as_weights(term: Node, like: Layer) -> tuple[Tensor, Tensor] | None:
    """The weight and bias with which `like` would compute the term."""
    other = Layer.at(term)
    if other and other.input is like.input and only_user(term):
        if _geometry(other) != _geometry(like) or not _is_centred(other):
            return None
        weight, bias = other.weight, other.bias
    else:
        if len(like.weight) != like.width or set(like.stride) - {1}:
            return None
        scale, bias = torch.ones(like.width), torch.zeros(like.width)
        while term is not like.input:
            x = next((each for each in term.all_input_nodes if constant(each) is None), None)
            if not (x and is_tensor(x) and x.meta["val"].ndim == like.node.meta["val"].ndim):
                return None
            if not (affine := channel_affine(term, x, like.axis)):
                return None
            term, scale, bias = x, scale * affine[0], bias + scale * affine[1]
        weight = torch.eye(like.weight.shape[1]).repeat(like.groups, 1) * scale[:, None]
        weight = weight.reshape(*weight.shape, *[1] * len(like.kernel))
    margins = [(a - b) // 2 for a, b in zip(like.kernel, weight.shape[2:], strict=True)]
    if min(margins, default=0) < 0:
        return None
    return functional.pad(weight, [each for each in reversed(margins) for _ in range(2)]), bias


def fold_branches(network: Network) -> bool:
    changed = False
    for node in network.calls(aten.add.Tensor):
        terms = node.all_input_nodes
        if len(terms) != 2 or node.kwargs:
            continue
        for main, other in (terms, terms[::-1]):
            layer = Layer.at(main)
            if not (layer and layer.kernel and only_user(main) and _is_centred(layer)):
                continue
            if found := _as_weights(other, layer):
                weight, bias = layer.weight + found[0], layer.bias + found[1]
                replace(layer, node=node, weight=weight, bias=bias).write(network, layer.input)
                changed = True
                break
    return changed
