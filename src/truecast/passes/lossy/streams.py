"""Residual streams kept in int8, so that a convolution, the sum and the ReLU are one kernel.

That kernel takes one step for a whole tensor. So each channel's size is folded into the layers
around the stream, which a sum, a ReLU and a pool all let through.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from truecast.passes.layers import Layer, layers
from truecast.passes.lossy.channels import POOLS, Channels, removable_channels, tensors_with
from truecast.passes.lossy.pruning import Surveyed
from truecast.passes.lossy.quantize import LEVELS, Grid, choose_grid
from truecast.passes.network import Network, aten, only_user

_KEEP_SCALES = {aten.relu.default, aten.flatten.using_ints, *POOLS}


@dataclass(frozen=True)
class Stream:
    channels: Channels
    summands: frozenset[str]
    """The keys of the layers whose outputs are added to it."""
    readers: frozenset[str]
    """Those of the convolutions that read it."""


def _is_sum(node: Node | None, tensors: Collection[Node]) -> bool:
    if node is None or node.target is not aten.add.Tensor or node.kwargs:
        return False
    return all(each in tensors for each in node.args)


def _stream(network: Network, channels: Channels) -> Stream | None:
    own = [layer for layer in layers(network) if layer.key in channels.writers]
    if not own or not (found := tensors_with(own[0])) or not all(each.kernel for each in own):
        return None
    tensors = found[1]
    others = tensors - {layer.node for layer in own}
    if not all(node.target in _KEEP_SCALES or _is_sum(node, tensors) for node in others):
        return None
    summands = frozenset(each.key for each in own if _is_sum(only_user(each.node), tensors))
    readers = frozenset(e.key for e in layers(network) if e.key in channels.readers and e.kernel)
    return Stream(channels, summands, readers) if summands and readers else None


def residual_streams(networks: Iterable[Network], surveyed: Mapping[str, Surveyed]) -> list[Stream]:
    """Those that are never negative where they are read."""
    networks = list(networks)
    found = (
        {_stream(network, channels) for network in networks}
        for channels in removable_channels(networks)
        if (channels.writers | channels.readers) <= surveyed.keys()
    )
    agreed = filter(None, (each.pop() for each in found if len(each) == 1))
    return [s for s in agreed if all(surveyed[key][1].low.min() >= 0 for key in s.readers)]


def _channel_sizes(stream: Stream, surveyed: Mapping[str, Surveyed], largest: int) -> Tensor:
    sizes = [choose_grid(*surveyed[key], largest, True).step for key in stream.readers]
    sizes += [surveyed[key][1].output_peak for key in stream.summands]
    return torch.stack([each / each.mean().clamp(min=1e-30) for each in sizes]).amax(0) + 1e-3


def levelled(
    surveyed: Mapping[str, Surveyed], streams: Iterable[Stream], largest: int
) -> dict[str, Surveyed]:
    """The same function, with each stream's channels of about one size."""
    result = dict(surveyed)
    for stream in streams:
        sizes = _channel_sizes(stream, result, largest)
        for key in stream.channels.readers:
            layer, seen = result[key]
            result[key] = (
                replace(layer, weight=layer.weight * layer.per_input(sizes)),
                seen.of_inputs_over(sizes),
            )
        for key in stream.channels.writers:
            layer, seen = result[key]
            weight, bias = layer.weight / layer.per_output(sizes), layer.bias / sizes
            result[key] = replace(layer, weight=weight, bias=bias), seen.of_outputs_over(sizes)
    return result


def shared_grid(layer: Layer, high: Tensor) -> Grid:
    step = (high.max() / LEVELS).expand(layer.width).clone()
    return Grid(step, torch.zeros_like(step), is_shared=True)


def rounding_error(stream: Stream, level: Mapping[str, Surveyed]) -> float:
    """Of rounding what skips the layers, as a share of the budget. `level` is from `levelled`."""
    steps = [level[key][1].high.max() / LEVELS for key in stream.readers]
    noise = torch.stack(steps).square().mean() / 12
    return float(noise * sum(level[key][1].importance.sum() for key in stream.summands))
