"""Tokens and rows that no output reads are not computed, as when only a class token is used."""

from typing import Any

from torch.fx import Node

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.layers import Layer
from truecast.passes.network import Network, aten, is_tensor, shape
from truecast.passes.rows import row_operands

Rows = tuple[int, int, int]
"""An axis, a start and a length."""


def _rows_read(user: Node, node: Node) -> Rows | None:
    if user.target not in (aten.select.int, aten.narrow.default) or user.args[0] is not node:
        return None
    numbers: Any = (*user.args[1:], 1)[:3]
    if not all(type(each) is int for each in numbers):
        return None
    axis, start, length = numbers
    size = shape(node)[axis]
    start += size if start < 0 and isinstance(size, int) else 0
    return axis % len(shape(node)), start, length


def _hull(reads: list[Rows | None]) -> Rows | None:
    known = [each for each in reads if each]
    if len(known) < len(reads) or len({(axis, start < 0) for axis, start, _ in known}) != 1:
        return None
    first = min(start for _, start, _ in known)
    return known[0][0], first, max(start + length for _, start, length in known) - first


def _saves_work(node: Node, axis: int, known: dict[tuple[Node, int], bool]) -> bool:
    """Whether a layer would shrink. Without one, slicing earlier only adds slices."""
    if (node, axis) not in known:
        operands = row_operands(node, axis) if node.op == "call_function" else None
        known[node, axis] = operands is not None and (
            Layer.at(node) is not None
            or any(
                _saves_work(x, own, known)
                for place, own in operands.items()
                if isinstance(x := node.args[place], Node) and len(x.users) <= 2
            )
        )
    return known[node, axis]


def skip_unread(network: Network) -> bool:
    changed = False
    for node in reversed(list(network.calls())):
        if node._erased or not is_tensor(node):
            continue
        reads = {user: _rows_read(user, node) for user in node.users}
        if not (hull := _hull(list(reads.values()))):
            continue
        axis, first, length = hull
        if always_equal(shape(node)[axis], length) or not _saves_work(node, axis, {}):
            continue
        with network.before(node):
            for place, own in (row_operands(node, axis) or {}).items():
                part = network.call(aten.narrow.default, node.args[place], own, first, length)
                node.update_arg(place, part)
        network.infer(node)
        for user, rows in reads.items():
            assert rows is not None
            user.update_arg(2, rows[1] - first)
        changed = True
    return changed
