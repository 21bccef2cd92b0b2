"""A power of positive numbers by `exp` and `log`, which runtimes vectorise where `pow` is not."""

import torch
from torch.fx import Node

from truecast.passes.layout import MOVES, PARTS
from truecast.passes.network import Network, arguments, aten, constant


def _is_positive_and_bounded(node: Node) -> bool:
    while node.target in MOVES | PARTS:
        node = node.all_input_nodes[0]
    if node.target is not aten.clamp.default:
        return False
    low, high = (arguments(node)[name] for name in ("min", "max"))
    is_known = isinstance(low, int | float) and isinstance(high, int | float)
    return is_known and torch.finfo(torch.float32).tiny <= low <= high <= 1e30


def vectorise_powers(network: Network) -> bool:
    changed = False
    for node in network.calls(aten.pow.Tensor_Tensor):
        base, exponent = node.args
        assert isinstance(base, Node) and isinstance(exponent, Node)
        is_float = {each.meta["val"].dtype for each in (base, exponent)} == {torch.float32}
        if is_float and constant(exponent) is None and _is_positive_and_bounded(base):
            with network.before(node):
                scaled = network.call(
                    aten.mul.Tensor, network.call(aten.log.default, base), exponent
                )
                network.replace(node, network.call(aten.exp.default, scaled))
            changed = True
    return changed
