"""What does not depend on the input is computed once, and what is computed twice, once."""

from collections.abc import Hashable

import torch
from torch.fx import Node, map_arg

from truecast.passes.network import Network, constant, is_tensor, shape

_MOST_GROWTH = 1 << 18  # elements that a result may have beyond its operands'


def _is_pure(node: Node) -> bool:
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return is_aten and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]


def precompute(network: Network) -> bool:
    changed = False
    for node in network.calls():
        known = [each for each in map(constant, node.all_input_nodes) if each is not None]
        if not (_is_pure(node) and is_tensor(node) and len(known) == len(node.all_input_nodes)):
            continue
        if not all(isinstance(size, int) for size in shape(node)):
            continue
        if node.meta["val"].numel() <= _MOST_GROWTH + sum(each.numel() for each in known):
            args, kwargs = map_arg((node.args, node.kwargs), constant)
            network.replace(node, node.target(*args, **kwargs))  # type: ignore[operator]
            changed = True
    return changed


def share_repeats(network: Network) -> bool:
    seen: dict[Hashable, Node] = {}
    changed = False
    for node in filter(_is_pure, network.calls()):
        first = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if first is not node:
            network.replace(node, first)
            changed = True
    return changed
