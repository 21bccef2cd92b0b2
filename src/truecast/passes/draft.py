"""A network with a stand-in for each layer, so that one translation serves any weights."""

import hashlib

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import functional

from truecast.passes.layers import CONVOLUTIONS, Layer, layers
from truecast.passes.network import Network

torch.library.define(
    "truecast::layer",
    "(Tensor x, str key, int[] weight, int[] stride, int[] padding, int[] dilation, int groups)"
    " -> Tensor",
)
STAND_IN = torch.ops.truecast.layer.default


def _result(
    x: Tensor,
    key: str,
    weight: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    if not stride:
        return functional.linear(x, x.new_empty(weight))
    convolve = CONVOLUTIONS[len(stride)]
    return convolve(x, x.new_empty(weight), None, stride, padding, dilation, groups)  # type: ignore[no-any-return]


torch.library.register_fake("truecast::layer", _result)


def content_key(layer: Layer) -> str:
    digest = hashlib.sha256(layer.weight.contiguous().numpy().data)
    digest.update(layer.bias.contiguous().numpy().data)
    digest.update(repr((layer.weight.shape, layer.padding, layer.groups)).encode())
    return f"layer_{digest.hexdigest()[:16]}"


def name_layers(network: Network) -> None:
    """By their content, so that a layer has one name on every path and at every use."""
    for layer in layers(network):
        layer.node.meta["layer"] = content_key(layer)


def drafted(network: Network) -> ExportedProgram:
    network = network.copy()
    for layer in layers(network):
        sizes = map(list, (layer.weight.shape, layer.stride, layer.padding, layer.dilation))
        with network.before(layer.node):
            stand_in = network.call(STAND_IN, layer.input, layer.key, *sizes, layer.groups)
        network.replace(layer.node, stand_in)
    return network.program()
