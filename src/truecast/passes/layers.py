"""Convolutions and linear maps with constant weights, seen alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from truecast.capture.rewrites.sizes import per_axis
from truecast.passes.network import Network, arguments, aten, constant, is_tensor, shape

CONVOLUTIONS = {1: aten.conv1d.default, 2: aten.conv2d.default, 3: aten.conv3d.default}
_OPERATORS = (aten.linear.default, *CONVOLUTIONS.values())


@dataclass(frozen=True)
class Layer:
    node: Node
    weight: Tensor
    """Outputs, inputs of a group, and the kernel's axes."""
    bias: Tensor
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1

    @classmethod
    def at(cls, node: Any) -> Layer | None:
        if not isinstance(node, Node) or node.target not in _OPERATORS:
            return None
        given = arguments(node)
        weight, bias = constant(given["weight"]), constant(given["bias"])
        if weight is None or weight.dtype != torch.float32 or weight.ndim < 2:
            return None
        bias = weight.new_zeros(len(weight)) if given["bias"] is None else bias
        if bias is None or bias.shape != weight.shape[:1] or not weight.numel():
            return None
        if weight.ndim == 2:
            return cls(node, weight, bias)
        sizes = [per_axis(given[n], weight.ndim - 2) for n in ("stride", "padding", "dilation")]
        if len(shape(node)) != weight.ndim or any(type(n) is not int for s in sizes for n in s):
            return None
        stride, padding, dilation = map(tuple, sizes)
        return cls(node, weight, bias, stride, padding, dilation, given["groups"])

    @property
    def input(self) -> Node:
        return self.node.args[0]  # type: ignore[return-value]

    @property
    def key(self) -> str:
        """Its name in a draft and in a plan."""
        return str(self.node.meta["layer"])

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[2:])

    @property
    def axis(self) -> int:
        """Of the channels, in its input and its output."""
        return 1 if self.kernel else len(shape(self.node)) - 1

    @property
    def width(self) -> int:
        """How many channels it reads."""
        return self.weight.shape[1] * self.groups

    @property
    def is_pointwise(self) -> bool:
        return {*self.kernel, *self.stride, self.groups} == {1} and not any(self.padding)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.width == len(self.weight) > 1

    def per_output(self, values: Tensor) -> Tensor:
        """One value for each output channel, shaped to multiply the weight."""
        return values.reshape(-1, *[1] * (self.weight.ndim - 1))

    def per_input(self, values: Tensor) -> Tensor:
        grouped = values.reshape(self.groups, -1, *[1] * len(self.kernel))
        if self.groups == 1:  # it broadcasts, which spares a copy as large as the weight
            return grouped
        return grouped.repeat_interleave(len(self.weight) // self.groups, 0)

    def rows(self, tensor: Tensor) -> Tensor:
        """Its input or output, with a row for each position."""
        return tensor.movedim(self.axis, -1).reshape(-1, tensor.shape[self.axis])

    def per_channel(self, tensor: Tensor) -> Tensor:
        """The sum over positions of something shaped like its input or output."""
        others = [axis for axis in range(tensor.ndim) if axis != self.axis]
        return tensor.sum(others) if others else tensor

    def __call__(self, x: Tensor) -> Tensor:
        if not self.kernel:
            return torch.nn.functional.linear(x, self.weight, self.bias)
        window = (self.stride, self.padding, self.dilation, self.groups)
        return CONVOLUTIONS[len(self.kernel)](x, self.weight, self.bias, *window)  # type: ignore[no-any-return]

    def answer_to(self, values: Tensor) -> Tensor:
        """To an input that is constant on each channel, away from the borders, less the bias."""
        products = self.weight.to(torch.float64, copy=True).mul_(self.per_input(values.double()))
        return products.flatten(1).sum(1).float()

    def applied(self, network: Network, x: Node) -> Node:
        weights = (x, self.weight.float(), self.bias.float())
        if not self.kernel:
            return network.call(aten.linear.default, *weights)
        sizes = (list(each) for each in (self.stride, self.padding, self.dilation))
        return network.call(CONVOLUTIONS[len(self.kernel)], *weights, *sizes, self.groups)

    def write(self, network: Network, x: Node | None = None) -> Node:
        """Put this, after `dataclasses.replace`, in the place of its node."""
        with network.before(self.node):
            new = self.applied(network, x or self.input)
        if "layer" in self.node.meta:
            new.meta["layer"] = self.key
        network.replace(self.node, new)
        return new


def layers(network: Network) -> Iterator[Layer]:
    return filter(None, map(Layer.at, network.calls(*_OPERATORS)))


def channel_affine(node: Node | None, x: Node, axis: int) -> tuple[Tensor, Tensor] | None:
    """The scale and shift of each channel, if that is all that the node does to `x`."""
    if node is None or node.target not in (aten.mul.Tensor, aten.add.Tensor) or node.kwargs:
        return None
    other = node.args[1] if node.args[0] is x else node.args[0]
    width = shape(x)[axis]
    values = constant(other) if is_tensor(other) else other
    if not (isinstance(values, Tensor | int | float) and isinstance(width, int)):
        return None
    values, rank = torch.as_tensor(values), len(shape(x))
    sizes = [1] * (rank - values.ndim) + list(values.shape)
    if len(sizes) != rank or values.numel() != sizes[axis] or sizes[axis] not in (1, width):
        return None
    if {node.meta["val"].dtype, x.meta["val"].dtype} != {torch.float32}:
        return None
    values = values.flatten().float().expand(width)
    if not values.isfinite().all():
        return None
    is_scale = node.target is aten.mul.Tensor
    return (values, torch.zeros(width)) if is_scale else (torch.ones(width), values)
