"""Sets of layers from which a channel can be removed together, with nothing else noticing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch.fx import Node

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.layers import Layer, layers
from truecast.passes.network import Network, aten, is_tensor, shape
from truecast.passes.rows import is_elementwise

POOLS = {
    getattr(aten, f"{kind}_pool{rank}d").default: rank
    for kind in ("adaptive_avg", "avg", "max")
    for rank in (1, 2, 3)
}


@dataclass(frozen=True)
class Channels:
    """The keys of the layers that write them, filter them one by one, and read them."""

    writers: frozenset[str]
    filters: frozenset[str]
    readers: frozenset[str]


def _carriers(node: Node, axis: int, width: int) -> list[Node] | None:
    """The operands whose channels become the node's own, if it keeps them apart."""
    if not is_tensor(node) or shape(node)[axis : axis + 1] != [width]:
        return None
    layer = Layer.at(node)
    if node.target in POOLS:  # with an axis fewer, it would pool across the channels
        is_batched = len(shape(node)) == POOLS[node.target] + 2
        return node.all_input_nodes[:1] if axis == 1 and is_batched else None
    if layer and layer.is_depthwise:
        return node.all_input_nodes[:1] if axis == 1 else None
    if node.target is aten.flatten.using_ints and axis == 1 == len(shape(node)) - 1:
        return node.all_input_nodes if shape(node.all_input_nodes[0])[1] == width else None
    if not is_elementwise(node):
        return None
    from_end = axis - len(shape(node))
    tensors = [n for n in node.all_input_nodes if is_tensor(n) and len(shape(n)) >= -from_end]
    found = [each for each in tensors if not always_equal(shape(each)[from_end], 1)]
    return found if all(len(shape(each)) == len(shape(node)) for each in found) else None


def tensors_with(start: Layer) -> tuple[Channels, set[Node]] | None:
    """The channels that this layer writes, and every tensor that holds them."""
    axis, width = start.axis, len(start.weight)
    writers, filters, readers = set(), set(), set()
    found, waiting = {start.node}, [start.node]
    while waiting:
        node = waiting.pop()
        layer = Layer.at(node)
        neighbours: list[Node] = []
        if layer and layer.groups == 1 and layer.axis == axis:
            writers.add(layer.key)
        elif (carriers := _carriers(node, axis, width)) is None:
            return None
        else:
            neighbours += carriers
            filters |= {layer.key} if layer else set()
        for user in node.users:
            if (reader := Layer.at(user)) and reader.groups == 1 and reader.axis == axis:
                readers.add(reader.key)
            elif reader and not reader.is_depthwise:
                return None
            else:
                neighbours.append(user)
        waiting += set(neighbours) - found
        found.update(neighbours)
    return Channels(frozenset(writers), frozenset(filters), frozenset(readers)), found


def _uses(network: Network) -> Iterator[tuple[tuple[str, str], Channels | None]]:
    holding: dict[Node, Channels] = {}
    for layer in layers(network):
        if layer.groups == 1 and layer.node not in holding and (found := tensors_with(layer)):
            holding.update(dict.fromkeys(found[1], found[0]))
    for layer in layers(network):
        yield (layer.key, "in"), holding.get(layer.input)
        yield (layer.key, "out"), holding.get(layer.node)


def removable_channels(networks: Iterable[Network]) -> list[Channels]:
    """A layer that is used more than once must have the same neighbours at every use."""
    uses: dict[tuple[str, str], set[Channels | None]] = defaultdict(set)
    for network in networks:
        for side, channels in _uses(network):
            uses[side].add(channels)
    torn = {channels for found in uses.values() if len(found) > 1 for channels in found}
    ordered = dict.fromkeys(channels for found in uses.values() for channels in found)
    return [channels for channels in ordered if channels and channels not in torn]
