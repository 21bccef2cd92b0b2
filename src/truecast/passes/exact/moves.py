"""Chains of layout changes as one, or none."""

from torch.fx import Node

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.layout import MOVES, PARTS, Layout, origins
from truecast.passes.network import Network, aten, shape


def _order(source: Node, layout: Layout) -> list[int] | None:
    """The permutation of the source that has this layout."""
    own = Layout.of(source).axes
    ones = (position for position, axis in enumerate(layout.axes) if not axis)
    places = [layout.find(axis) if axis else next(ones, None) for axis in own]
    if len(own) != len(layout.axes) or None in places or layout.offset:
        return None
    return [places.index(position) for position in range(len(places))]


def _last_axis_part(source: Node, node: Node, layout: Layout) -> int | None:
    """Where it starts, if the node is the source but for a part of the last axis."""
    own, length = Layout.of(source).axes, shape(node)[-1:]
    if len(own) != len(layout.axes) or not own or layout.axes[-1] != [(*length, 1)]:
        return None
    if any((layout.find(axis) != k if axis else layout.axes[k]) for k, axis in enumerate(own[:-1])):
        return None
    start = layout.offset
    is_fixed = all(isinstance(size, int) for size in (*length, shape(source)[-1]))
    is_inside = is_fixed and not getattr(start, "free_symbols", ()) and start < shape(source)[-1]
    return int(start) if is_inside else None


def _shorter(network: Network, node: Node) -> Node | None:
    for source, layout, steps in origins(node, MOVES | PARTS):
        order = _order(source, layout)
        if order is not None and order == sorted(order):
            return source
        if steps == 1:
            break
        if order:
            return network.call(aten.permute.default, source, order)
        if (start := _last_axis_part(source, node, layout)) is not None:
            return network.call(aten.narrow.default, source, -1, start, shape(node)[-1])
        sizes = [size if isinstance(size, int) else -1 for size in shape(node)]
        if sizes.count(-1) <= 1 and 0 not in sizes and layout.is_in_order_of(Layout.of(source)):
            return network.call(aten.reshape.default, source, sizes)
    return None


def cancel_moves(network: Network) -> bool:
    changed = False
    for node in reversed(list(network.calls(*MOVES, *PARTS))):
        if node._erased:
            continue
        with network.before(node):
            new = _shorter(network, node)
        if new:
            assert always_equal(shape(new), shape(node))
            network.replace(node, new)
            changed = True
    return changed
