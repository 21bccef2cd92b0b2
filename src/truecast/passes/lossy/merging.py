"""Merging a transformer's most alike tokens, after ToMe (Bolya et al., 2023), with fixed shapes.

Attention weighs a merged token by how many it stands for. Whatever reads tokens by their place
gets them all back, each with the value of the one that it was merged into.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.attention import ATTENTION
from truecast.passes.network import Network, aten, is_tensor, only_user, shape
from truecast.passes.rows import row_operands

_FEWEST_TOKENS = 64


def _block_end(attention: Node) -> Node | None:
    """The residual sum that follows it."""
    node = only_user(attention)
    while node and is_tensor(node) and len(shape(node)) == 3 and (rows := row_operands(node, 1)):
        if len(rows) == 2:
            return node if node.target is aten.add.Tensor else None
        node = only_user(node)
    return None


def merge_points(network: Network) -> list[Node]:
    """The attentions after whose blocks tokens can be merged."""
    return [
        node
        for node in network.calls(ATTENTION)
        if node.args[3] is None
        and isinstance(count := shape(node)[1], int)
        and count >= _FEWEST_TOKENS
        and always_equal(shape(node.args[1])[1], count)  # type: ignore[arg-type]
        and _block_end(node)
    ]


class _Merger:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._call: Callable[..., Node] = network.call
        self._restored: dict[Node, Node] = {}
        self._places: dict[Node, Node] = {}
        """For a merged tensor, where each of the first tokens is in it."""
        self._sizes: Node | None = None
        self._latest: Node | None = None
        self._bias: Node | None = None

    def _pick(self, x: Node, places: Node) -> Node:
        """By one lookup of whole rows, which every runtime does quickly."""
        call, (batch, count, _) = self._call, shape(x)
        if not always_equal(batch, 1):
            starts = call(aten.arange.default, self._network.size(x, 0))
            starts = call(aten.unsqueeze.default, call(aten.mul.Tensor, starts, count), 1)
            places = call(aten.add.Tensor, places, starts)
        return call(aten.embedding.default, call(aten.flatten.using_ints, x, 0, 1), places)

    def _every_other(self, x: Node, first: int) -> Node:
        return self._call(aten.index_select.default, x, 1, torch.arange(first, shape(x)[1], 2))

    def _costs(self, x: Node, sizes: Node) -> Node:
        """The squared error of merging each odd token with each even one but the first, which is
        often a class token."""
        call, add = self._call, aten.add.Tensor
        lengths = call(aten.sum.dim_IntList, call(aten.mul.Tensor, x, x), [2], True)
        parts = (x, lengths, call(aten.reciprocal.default, sizes))
        odd = [self._every_other(each, 1) for each in parts]
        even = [call(aten.permute.default, self._every_other(e, 2), [0, 2, 1]) for e in parts]
        overlap = call(aten.mul.Tensor, call(aten.matmul.default, odd[0], even[0]), -2.0)
        distances = call(add, call(add, overlap, odd[1]), even[1])
        return call(aten.div.Tensor, distances, call(add, odd[2], even[2]))

    def _heed(self, attention: Node, sizes: Node) -> Node:
        """How much the class token attends to each of the tokens that a token stands for."""
        arguments: Any = attention.args
        call, (query, key, _, _, heads, scale) = self._call, arguments
        own = torch.eye(heads).repeat_interleave(shape(query)[2] // heads, 1) * scale
        by_head = call(aten.mul.Tensor, call(aten.narrow.default, query, 1, 0, 1), own)
        scores = call(aten.matmul.default, by_head, call(aten.permute.default, key, [0, 2, 1]))
        sizes = call(aten.permute.default, sizes, [0, 2, 1])
        scores = call(aten.add.Tensor, scores, call(aten.log.default, sizes))
        chances = call(aten.div.Tensor, call(aten.softmax.int, scores, 2), sizes)
        return call(aten.sqrt.default, call(aten.sum.dim_IntList, chances, [1]))

    def _matches(self, costs: Node, heed: Node | None, fewer: int) -> tuple[Node, Node, Node]:
        """The odd tokens that go, the even ones that they join, and the odd ones that stay."""
        call, count = self._call, shape(costs)[1]
        least = call(aten.amin.default, costs, [2])
        least = call(aten.mul.Tensor, least, self._every_other(heed, 1)) if heed else least
        order = self._network.item(call(aten.topk.default, least, count, 1, False), 1)
        going = call(aten.narrow.default, order, 1, 0, fewer)
        staying = call(aten.narrow.default, order, 1, fewer, count - fewer)
        partners = call(aten.argmin.default, self._pick(costs, going), 2)
        return self._odd(going), call(aten.add.Tensor, partners, 1), self._odd(staying)

    def _odd(self, numbers: Node) -> Node:
        return self._call(aten.add.Tensor, self._call(aten.mul.Tensor, numbers, 2), 1)

    def _each_row(self, values: Tensor, like: Node) -> Node:
        sizes = [self._network.size(like, 0), *values.shape]
        return self._call(aten.expand.default, values[None], sizes)

    def merge(self, x: Node, heeding: Node | None, fewer: int) -> Node:
        call, count = self._call, shape(x)[1]
        sizes = self._sizes or self._each_row(torch.ones(count, 1), x)
        heed = self._heed(heeding, sizes) if heeding else None
        going, partners, staying = self._matches(self._costs(x, sizes), heed, fewer)
        kept = call(aten.cat.default, [self._each_row(torch.arange(0, count, 2), x), staying], 1)
        slots = torch.arange(count - fewer)
        joins = call(aten.eq.Tensor, slots[:, None], call(aten.unsqueeze.default, partners, 1))
        added = call(aten.permute.default, self._pick(sizes, going), [0, 2, 1])
        added = call(
            aten.mul.Tensor, call(aten._to_copy.default, joins, dtype=torch.float32), added
        )
        own = self._pick(sizes, kept)
        self._sizes = call(aten.add.Tensor, own, call(aten.sum.dim_IntList, added, [2], True))
        own, added = (call(aten.div.Tensor, each, self._sizes) for each in (own, added))
        result = call(
            aten.add.Tensor,
            call(aten.mul.Tensor, self._pick(x, kept), own),
            call(aten.matmul.default, added, self._pick(x, going)),
        )
        self._bias = call(
            aten.reshape.default, call(aten.log.default, self._sizes), [-1, 1, 1, len(slots)]
        )
        moved = call(
            aten.scatter.src,
            self._each_row(torch.zeros(count, dtype=torch.int64), x),
            1,
            call(aten.cat.default, [kept, going], 1),
            call(aten.cat.default, [self._each_row(slots, x), partners], 1),
        )
        self._latest = call(aten.gather.default, moved, 1, self._latest) if self._latest else moved
        self._places[result] = self._latest
        return result

    def is_current(self, node: Any) -> bool:
        return self._places.get(node) is self._latest

    def _restore(self, node: Node) -> Node:
        if node in self._places and node not in self._restored:
            self._restored[node] = self._pick(node, self._places[node])
        return self._restored.get(node, node)

    def adapt(self, node: Node, rows: dict[int, int] | None) -> None:
        """Let the node work on merged tokens if it can, and give it all of them if not."""
        if not any(each in self._places for each in node.all_input_nodes):
            return
        stays = {place for place, axis in (rows or {}).items() if axis == 1}
        if stays != set(rows or ()) or not all(self.is_current(node.args[k]) for k in stays):
            stays = set()
        is_merged = bool(stays and self._latest)
        is_attention = node.target is ATTENTION and node.args[3] is None
        if is_attention and all(map(self.is_current, node.args[1:3])):
            stays |= {1, 2}
            node.update_arg(3, self._bias)
        node.args = tuple(
            each if k in stays else map_arg(each, self._restore) for k, each in enumerate(node.args)
        )
        node.kwargs = map_arg(node.kwargs, self._restore)
        if is_merged and self._latest:
            self._network.infer(node)
            self._places[node] = self._latest


def merge_tokens(network: Network, shares: Mapping[int, float]) -> None:
    """`shares` gives, by the number of a merge point, the share of its tokens to remove."""
    points = merge_points(network)
    ends = {_block_end(points[k]): (points[k], share) for k, share in shares.items() if share}
    rows = {
        node: row_operands(node, 1)
        for node in network.calls()
        if is_tensor(node) and len(shape(node)) == 3
    }
    has_class_token = any(always_equal(shape(each)[1], 1) for each in network.calls(ATTENTION))
    merger = _Merger(network)
    for node in list(network.graph.nodes):
        with network.before(node):
            merger.adapt(node, rows.get(node))
        if node not in ends:
            continue
        attention, share = ends[node]
        fewer = min(round(share * shape(node)[1]), shape(node)[1] // 2 - 1)
        if fewer and all(map(merger.is_current, (node, *attention.args[:2]))):
            users = list(node.users)
            with network.before(node.next):
                result = merger.merge(node, attention if has_class_token else None, fewer)
            for user in users:
                user.replace_input_with(node, result)
    for node in reversed(list(network.calls())):
        network.drop_if_unused(node)
