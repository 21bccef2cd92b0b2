"""A linear map of each pixel, between a change of layout and its undoing, as a 1×1 convolution."""

from dataclasses import replace

from torch.fx import Node

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.layers import CONVOLUTIONS, Layer, layers
from truecast.passes.layout import MOVES, Layout, downstream, origins
from truecast.passes.network import Network, aten, shape


def _image_behind(layer: Layer, end: Node) -> Node | None:
    rank = len(shape(end))
    for source, layout, _ in origins(layer.input, MOVES):
        own = Layout.of(source).axes
        if len(own) == rank and always_equal(shape(source)[2:], shape(end)[2:]):
            channels_last = Layout([own[0], *own[2:], own[1]])
            if layout.find(own[1]) == layer.axis and layout.is_in_order_of(channels_last):
                return source
    return None


def _leading_size(network: Network, layer: Layer, image: Node) -> list[Node | int]:
    """Of the layer's result, unless that is a matrix. A free one is guessed to be the batch."""
    sizes = shape(layer.node)
    if len(sizes) <= 2:
        return []
    return [sizes[0] if isinstance(sizes[0], int) else network.size(image, 0)]


def convolve_pixels(network: Network) -> bool:
    changed = False
    for layer in layers(network):
        *_, (end, axis) = downstream(layer.node, layer.axis)
        rank = len(shape(end)) - 2
        if layer.kernel or axis != 1 or rank not in CONVOLUTIONS:
            continue
        if not (image := _image_behind(layer, end)):
            continue
        ones = (1,) * rank
        weight = layer.weight.reshape(*layer.weight.shape, *ones)
        convolution = replace(layer, weight=weight, stride=ones, padding=(0,) * rank, dilation=ones)
        with network.before(layer.node):
            result = convolution.applied(network, image)
            result = network.call(aten.permute.default, result, [0, *range(2, rank + 2), 1])
            if len(shape(layer.node)) != rank + 2:
                sizes = [*_leading_size(network, layer, image), -1, len(weight)]
                result = network.call(aten.reshape.default, result, sizes)
        if always_equal(shape(result), shape(layer.node)):
            network.replace(layer.node, result)
            changed = True
        network.drop_if_unused(result)
    return changed
