"""Channels-last pixels as one axis of tokens, the form that the matrix kernels fuse around."""

from typing import Any

from torch.fx import Node, map_arg

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.layers import Layer
from truecast.passes.network import Network, aten, is_tensor, shape
from truecast.passes.rows import is_elementwise, row_operands


def _starts_a_run(node: Node) -> bool:
    is_row_wise = node.target is aten.layer_norm.default or Layer.at(node) is not None
    return is_row_wise and all(row_operands(node, axis) == {0: axis} for axis in (0, 1, 2))


def _continues_one(node: Node, flat: dict[Node, Node]) -> bool:
    tensors = [each for each in node.all_input_nodes if is_tensor(each) and len(shape(each)) > 1]
    is_whole = all(each in flat and always_equal(shape(each), shape(node)) for each in tensors)
    return is_elementwise(node) and bool(tensors) and is_whole


def flatten_pixels(network: Network) -> bool:
    flat: dict[Node, Node] = {}
    grids: dict[Node, list[Any]] = {}
    for node in network.calls():
        if not is_tensor(node) or len(shape(node)) != 4:
            continue
        if not (_starts_a_run(node) or _continues_one(node, flat)):
            continue
        x = next(each for each in node.all_input_nodes if is_tensor(each) and len(shape(each)) == 4)
        with network.before(node):
            grid = grids.get(x) or [network.size(x, 1), network.size(x, 2)]
            tokens = {x: flat.get(x) or network.call(aten.flatten.using_ints, x, 1, 2)} | flat
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: tokens.get(n, n))  # noqa: B023
            result = network.call(node.target, *args, **kwargs)
            restored = network.call(aten.unflatten.int, result, 1, grid)
        flat[restored], grids[restored] = result, grid
        network.replace(node, restored)
    return bool(flat)
