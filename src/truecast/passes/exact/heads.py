"""Attention, however it is spelt, as the one operator that the runtimes fuse."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.attention import ATTENTION, mask_as_bias
from truecast.passes.network import Network, arguments, aten, constant, is_tensor, only_user, shape

_SOFTMAX = (aten.softmax.int, aten._softmax.default)


@dataclass
class _Found:
    query: Node
    key: Node
    value: Node
    mask: Node | None
    scale: float | None
    key_is_transposed: bool = False


def _number(operand: Any) -> float | None:
    tensor = constant(operand)
    if tensor is not None:
        return float(tensor) if tensor.ndim == 0 else None
    return operand if isinstance(operand, int | float) else None


def _unscaled(node: Node, scale: float) -> tuple[Node, float]:
    while node.target in (aten.mul.Tensor, aten.div.Tensor) and (number := _number(node.args[1])):
        scale *= number if node.target is aten.mul.Tensor else 1 / number
        node = node.all_input_nodes[0]
    return node, scale


def _spelt_out(node: Node) -> _Found | None:
    weights, value = node.args
    assert isinstance(weights, Node) and isinstance(value, Node)
    if weights.target not in _SOFTMAX or weights.args[1] not in (-1, 3) or not only_user(weights):
        return None
    scores, mask = weights.all_input_nodes[0], None
    if scores.target is aten.add.Tensor and len(scores.all_input_nodes) == 2 and not scores.kwargs:
        scores, mask = scores.all_input_nodes
        if not is_tensor(mask) or mask.meta["val"].dtype != torch.float32:
            return None  # added booleans count as 0 and 1, and hide nothing
    product, scale = _unscaled(scores, 1.0)
    if product.target is not aten.matmul.default or len(product.all_input_nodes) != 2:
        return None
    if not (only_user(product) and always_equal(shape(product), shape(weights))):
        return None
    query, scale = _unscaled(product.all_input_nodes[0], scale)
    return _Found(query, product.all_input_nodes[1], value, mask, scale, key_is_transposed=True)


def _built_in(node: Node) -> _Found | None:
    given = arguments(node)
    if given["dropout_p"] or given["is_causal"]:
        return None
    return _Found(*(given[name] for name in ("query", "key", "value", "attn_mask", "scale")))


def _fused(network: Network, found: _Found) -> Node | None:
    tensors = (found.query, found.key, found.value)
    if any(len(shape(each)) != 4 or each.meta["val"].dtype != torch.float32 for each in tensors):
        return None
    heads, depth, value_depth = (*shape(found.query)[1::2], shape(found.value)[3])
    if not all(isinstance(size, int) for size in (heads, depth, value_depth)):
        return None
    if not all(always_equal(shape(each)[:2], shape(found.query)[:2]) for each in tensors):
        return None
    call, bias, sees = network.call, found.mask, None
    while bias and len(shape(bias)) < 4:
        bias = call(aten.unsqueeze.default, bias, 0)
    known = constant(found.mask)
    is_finite = known is not None and known.is_floating_point() and known.isfinite().all()
    if bias and not (found.key_is_transposed or is_finite):
        is_boolean = bias.meta["val"].dtype == torch.bool
        bias, sees = mask_as_bias(call, bias, is_boolean, torch.float32)
    orders = [[0, 2, 1, 3], [0, 3, 1, 2] if found.key_is_transposed else [0, 2, 1, 3], [0, 2, 1, 3]]
    rows = (call(aten.permute.default, *each) for each in zip(tensors, orders, strict=True))
    flat = [call(aten.flatten.using_ints, each, 2) for each in rows]
    mixed = call(ATTENTION, *flat, bias, heads, depth**-0.5 if found.scale is None else found.scale)
    if sees and always_equal(shape(sees)[1], 1):
        mixed, sees = call(aten.mul.Tensor, mixed, call(aten.squeeze.dim, sees, 1)), None
    split = call(aten.unflatten.int, mixed, 2, [heads, value_depth])
    split = call(aten.permute.default, split, [0, 2, 1, 3])
    return call(aten.mul.Tensor, split, sees) if sees else split


def fuse_attention(network: Network) -> bool:
    changed = False
    for node in network.calls(aten.scaled_dot_product_attention.default, aten.matmul.default):
        found = _spelt_out(node) if node.target is aten.matmul.default else _built_in(node)
        with network.before(node):
            new = found and _fused(network, found)
        if new:
            network.replace(node, new)
            changed = True
    return changed
