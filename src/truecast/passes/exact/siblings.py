"""Linear maps of one input, such as queries, keys and values, as one product."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch.fx import Node

from truecast.passes.layers import Layer, layers
from truecast.passes.network import Network, aten


def join_siblings(network: Network) -> bool:
    families: dict[Node, list[Layer]] = defaultdict(list)
    for layer in layers(network):
        if not layer.kernel:
            families[layer.input].append(layer)
    found = [family for family in families.values() if len(family) > 1]
    for family in found:
        weight = torch.cat([each.weight for each in family])
        bias = torch.cat([each.bias for each in family])
        with network.before(family[0].node):
            joint = replace(family[0], weight=weight, bias=bias).applied(network, family[0].input)
        start = 0
        for layer in family:
            with network.before(layer.node):
                part = network.call(aten.narrow.default, joint, -1, start, len(layer.weight))
            network.replace(layer.node, part)
            start += len(layer.weight)
    return bool(found)
