"""Norms, layer scales and other per-channel constants, folded into the layer beside them."""

from dataclasses import replace

from torch.fx import Node

from truecast.passes.layers import Layer, channel_affine, layers
from truecast.passes.layout import downstream
from truecast.passes.network import Network, aten, constant, is_tensor, only_user, shape


def _absorb_next(network: Network, layer: Layer) -> Layer | None:
    *_, (end, axis) = downstream(layer.node, layer.axis)
    user = only_user(end)
    if not (user and (affine := channel_affine(user, end, axis))):
        return None
    scale, shift = affine
    network.replace(user, end)
    weight = layer.weight * layer.per_output(scale)
    return Layer.at(replace(layer, weight=weight, bias=layer.bias * scale + shift).write(network))


def _give_to_next(network: Network, node: Node) -> bool:
    varying = [each for each in node.all_input_nodes if constant(each) is None]
    if len(varying) != 1 or not is_tensor(x := varying[0]):
        return False
    for axis in range(len(shape(x))):
        if not (affine := channel_affine(node, x, axis)):
            continue
        *_, (end, place) = downstream(node, axis)
        layer = Layer.at(only_user(end))
        scale, shift = affine
        # Padding is zero after the shift, and would have to stay so.
        if layer and layer.axis == place and not (shift.any() and any(layer.padding)):
            bias = layer.bias + layer.answer_to(shift)
            replace(layer, weight=layer.weight * layer.per_input(scale), bias=bias).write(network)
            network.replace(node, x)
            return True
    return False


def fold_scales(network: Network) -> bool:
    changed = False
    for found in layers(network):
        layer: Layer | None = found
        while layer and (layer := _absorb_next(network, layer)):
            changed = True
    for node in reversed(list(network.calls(aten.mul.Tensor, aten.add.Tensor))):
        changed |= _give_to_next(network, node)
    return changed
