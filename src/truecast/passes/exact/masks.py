"""Masks that provably hide nothing, whatever the sizes and the values."""

import math

import torch
from torch.fx import Node

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.layout import MOVES, PARTS
from truecast.passes.network import Network, arguments, aten, constant, is_tensor, shape

_SAME_VALUES = {*MOVES, *PARTS, aten.expand.default, aten.slice.Tensor, aten.repeat.default}
_AND = (aten.bitwise_and.Tensor, aten.__and__.Tensor, aten.logical_and.default)
_NOT = (aten.bitwise_not.default, aten.logical_not.default)
_FILLS = {aten.ones.default: 1, aten.new_ones.default: 1, aten.zeros.default: 0}
_SDPA = aten.scaled_dot_product_attention.default
_SMALL = 1 << 20

Range = tuple[float, float]
_ANY, _TRUE, _FALSE = (-math.inf, math.inf), (1, 1), (0, 0)


def _range_of(node: Node, known: dict[Node, Range]) -> Range:
    if (tensor := constant(node)) is not None:
        is_plain = 0 < tensor.numel() <= _SMALL and not (
            tensor.is_complex() or tensor.isnan().any()
        )
        return (tensor.min().item(), tensor.max().item()) if is_plain else _ANY
    first, second, *_ = *node.args, None, None
    low, high = known.get(first, _ANY) if isinstance(first, Node) else _ANY
    if node.target in _SAME_VALUES or (node.target is aten.add.Tensor and second == 0):
        return low, high
    if node.target in _FILLS:
        return _FILLS[node.target], _FILLS[node.target]
    if node.target is aten.arange.default:
        return 0, math.inf
    if (
        node.target is aten.ge.Scalar
        and isinstance(second, int | float)
        and low >= second > -math.inf
    ):
        return _TRUE
    if node.target is aten._to_copy.default and (low, high) in (_TRUE, _FALSE):
        return low, high
    if node.target in _AND and {known.get(each) for each in node.all_input_nodes} == {_TRUE}:
        return _TRUE
    if node.target in _NOT and _is_boolean(node) and low == high:
        return 1 - low, 1 - low
    return _ANY


def _is_boolean(node: Node) -> bool:
    return bool(node.meta["val"].dtype == torch.bool)


def _kept_operand(node: Node, known: dict[Node, Range]) -> Node | None:
    """The operand that the node merely broadcasts, if it does no more."""
    operands = [each if isinstance(each, Node) else None for each in node.args]
    ranges = [each and known[each] for each in operands]
    neutral = _TRUE if node.target in _AND and _is_boolean(node) else None
    neutral = _FALSE if node.target is aten.add.Tensor and not node.kwargs else neutral
    if neutral and neutral in ranges:
        return operands[1 - ranges.index(neutral)]
    if node.target is aten.where.self and ranges[0] in (_TRUE, _FALSE):
        return operands[1 if ranges[0] == _TRUE else 2]
    return operands[0] if node.target is aten.masked_fill.Scalar and ranges[1] == _FALSE else None


def _broadcast_source(node: Node, known: dict[Node, Range]) -> Node:
    while True:
        source = node.args[0] if node.target is aten.expand.default else _kept_operand(node, known)
        if not (isinstance(source, Node) and is_tensor(source)):
            return node
        if source.meta["val"].dtype != node.meta["val"].dtype:
            return node
        node = source


def _is_alike(a: Node, b: Node) -> bool:
    return always_equal(shape(a), shape(b))


def drop_idle_masks(network: Network) -> bool:
    known: dict[Node, Range] = {}
    for node in network.graph.nodes:
        known[node] = _range_of(node, known)
    changed = False
    for node in network.calls():
        if node.target is _SDPA and (mask := arguments(node)["attn_mask"]):
            is_idle = known[mask] == (_TRUE if _is_boolean(mask) else _FALSE)
            smaller = None if is_idle else _broadcast_source(mask, known)
            if smaller is None or (smaller is not mask and len(shape(smaller)) >= 2):
                node.replace_input_with(mask, smaller)  # type: ignore[arg-type]
                network.drop_if_unused(mask)
                changed = True
        elif (source := _broadcast_source(node, known)) is not node and _is_alike(source, node):
            network.replace(node, source)
            changed = True
    return changed
