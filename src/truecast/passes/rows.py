"""Operators that treat the positions along an axis one by one."""

import torch
from torch.fx import Node

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.attention import ATTENTION
from truecast.passes.layers import Layer
from truecast.passes.network import arguments, aten, constant, is_tensor, shape

_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
_UNTAGGED = (aten.hardswish.default, aten._to_copy.default, aten.mish.default)


def is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return is_tensor(node) and (torch.Tag.pointwise in tags or node.target in _UNTAGGED)


def row_operands(node: Node, axis: int) -> dict[int, int] | None:
    """If position k of the result reads only position k of some arguments, and all of the others:
    for each of the first, by its place, the axis that matches."""
    rank = len(shape(node))

    def aligned(place: int, from_end: int) -> dict[int, int]:
        operand = node.args[place]
        if not (isinstance(operand, Node) and is_tensor(operand)):
            return {}
        own = len(shape(operand)) - from_end
        return {} if own < 0 or always_equal(shape(operand)[own], 1) else {place: own}

    if is_elementwise(node) and not any(isinstance(each, Node) for each in node.kwargs.values()):
        return {
            k: v for place in range(len(node.args)) for k, v in aligned(place, rank - axis).items()
        }
    if node.target is ATTENTION:
        return {0: 1} | aligned(3, 2) if axis == 1 else None
    if node.target is aten.permute.default:
        return {0: arguments(node)["dims"][axis] % rank}
    if node.target is aten.narrow.default:
        return None if node.args[1] % rank == axis else {0: axis}  # type: ignore[operator]
    if node.target in _NORMS:
        is_own = all(constant(each) is not None for each in node.all_input_nodes[1:])
        return {0: axis} if is_own and axis < rank - len(node.args[1]) else None  # type: ignore[arg-type]
    layer = Layer.at(node)
    return {0: axis} if layer and layer.is_pointwise and axis != layer.axis else None
