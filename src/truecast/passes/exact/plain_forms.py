"""One way to write each thing, so that the other passes have less to recognise."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from truecast.capture.rewrites.sizes import always_equal
from truecast.passes.layers import CONVOLUTIONS
from truecast.passes.network import Network, arguments, aten, constant, is_tensor, shape

_CHECKS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default)
_END = 2**63 - 1

Form = Callable[[Network, Node, dict[str, Any]], Node | None]
_FORMS: dict[Any, Form] = {}


def _for(*operators: Any) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        _FORMS.update(dict.fromkeys(operators, form))
        return form

    return register


def use_plain_forms(network: Network) -> bool:
    for node in network.calls():
        if node.target in _CHECKS or not node.users:
            network.drop_if_unused(node)
    for node in network.calls():
        call = node.args[0] if node.target is operator.getitem else node
        if isinstance(call, Node) and call.target in _FORMS:
            if call is node and not isinstance(node.meta["val"], torch.Tensor):
                continue  # its items are replaced one by one
            with network.before(node):
                new = _FORMS[call.target](network, node, arguments(call))
            if new:
                network.replace(node, new)
    return False  # nothing is gained by this alone


@_for(aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)
def _same(network: Network, node: Node, given: dict[str, Any]) -> Any:
    return given["self"]


@_for(aten._to_copy.default, aten.expand.default)
def _same_if_alike(network: Network, node: Node, given: dict[str, Any]) -> Any:
    x = given["self"]
    is_alike = x.meta["val"].dtype == node.meta["val"].dtype and always_equal(shape(x), shape(node))
    return x if is_alike else None


@_for(aten.view.default, aten._unsafe_view.default)
def _reshape(network: Network, node: Node, given: dict[str, Any]) -> Node:
    return network.call(aten.reshape.default, *node.args)


@_for(aten.transpose.int, aten.t.default)
def _permute(network: Network, node: Node, given: dict[str, Any]) -> Node | None:
    order = list(range(len(shape(node))))
    if not order:
        return None
    a, b = given.get("dim0", 0), given.get("dim1", -1)
    order[a], order[b] = order[b], order[a]
    return network.call(aten.permute.default, given["self"], order)


@_for(aten.slice.Tensor)
def _narrow(network: Network, node: Node, given: dict[str, Any]) -> Any:
    x, dim, start, end = given["self"], given["dim"], given["start"] or 0, given["end"]
    if given["step"] != 1 or not isinstance(start, int):
        return None
    if start == 0 and end in (None, _END):
        return x
    size, length = shape(x)[dim], shape(node)[dim]
    if not (isinstance(length, int) and length and (start >= 0 or isinstance(size, int))):
        return None
    start = start if start >= 0 else max(size + start, 0)
    return network.call(aten.narrow.default, x, dim, start, length)


@_for(aten.unbind.int)
def _select(network: Network, node: Node, given: dict[str, Any]) -> Node:
    return network.call(aten.select.int, given["self"], given["dim"], node.args[1])


@_for(aten.split.Tensor, aten.split_with_sizes.default)
def _piece(network: Network, node: Node, given: dict[str, Any]) -> Node | None:
    (split,) = node.all_input_nodes
    sizes = [piece.shape[given["dim"]] for piece in split.meta["val"]]
    position: Any = node.args[1]
    if not all(isinstance(size, int) for size in sizes):
        return None
    start = sum(sizes[:position])
    return network.call(aten.narrow.default, given["self"], given["dim"], start, sizes[position])


@_for(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(network: Network, node: Node, given: dict[str, Any]) -> Node | None:
    names = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
    found = [
        torch.tensor(usual) if given[name] is None else constant(given[name])
        for name, usual in names.items()
    ]
    known = [each.double() for each in found if each is not None]
    if node.args[1] != 0 or len(known) < len(names):
        return None
    gain, bias, mean, variance = known
    scale = gain / (variance + given["eps"]).sqrt()
    sizes, dtype = [-1, *[1] * (len(shape(node)) - 2)], node.meta["val"].dtype
    scaled = network.call(aten.mul.Tensor, given["input"], scale.reshape(sizes).to(dtype))
    return network.call(aten.add.Tensor, scaled, (bias - mean * scale).reshape(sizes).to(dtype))


@_for(aten.matmul.default, aten.mm.default, aten.tensordot.default, aten.addmm.default)
def _linear(network: Network, node: Node, given: dict[str, Any]) -> Node | None:
    bias, x, matrix = node.args[:3] if "mat1" in given else (None, *node.args[:2])
    weight = constant(matrix)
    if weight is None or weight.ndim != 2 or {given.get("alpha", 1), given.get("beta", 1)} != {1}:
        return None
    assert isinstance(x, Node)
    if isinstance(bias, Node) and shape(bias) != [weight.shape[1]]:
        return None
    if given.get("dims_self", [-1]) not in ([-1], [len(shape(x)) - 1]):
        return None
    is_last = given.get("dims_other") in ([-1], [1])
    return network.call(aten.linear.default, x, weight if is_last else weight.T, bias)


@_for(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def _padding_in_numbers(network: Network, node: Node, given: dict[str, Any]) -> Node | None:
    kernel = shape(given["weight"])[2:]
    reach = [(size - 1) * step for size, step in zip(kernel, given["dilation"] * 3, strict=False)]
    if given["padding"] == "same" and any(type(each) is not int or each % 2 for each in reach):
        return None
    given["padding"] = [each // 2 if given["padding"] == "same" else 0 for each in reach]
    return network.call(CONVOLUTIONS[len(kernel)], *given.values())


@_for(aten.div.Tensor, aten.sub.Tensor)
def _by_the_inverse(network: Network, node: Node, given: dict[str, Any]) -> Node | None:
    if not is_tensor(given["self"]):  # as in `torch.div(1, x)`
        return None
    other = constant(given["other"]) if isinstance(given["other"], Node) else given["other"]
    is_float = given["self"].meta["val"].dtype == node.meta["val"].dtype == torch.float32
    if other is None or not is_float or given.get("alpha", 1) != 1:
        return None
    other = torch.as_tensor(other, dtype=torch.float32)
    if node.target is aten.sub.Tensor:
        return network.call(aten.add.Tensor, given["self"], -other)
    # Only an exact inverse: what follows may round or compare the quotient.
    is_exact = bool((other.frexp().mantissa.abs() == 0.5).all() and (1 / other).isfinite().all())
    return network.call(aten.mul.Tensor, given["self"], 1 / other) if is_exact else None


@_for(aten.mean.dim)
def _pool(network: Network, node: Node, given: dict[str, Any]) -> Node | None:
    """The runtimes keep their blocked layouts through a pool, and not through a mean."""
    x = given["self"]
    if len(shape(x)) != 4 or given["dtype"] or {k % 4 for k in given["dim"] or ()} != {2, 3}:
        return None
    pooled = network.call(aten.adaptive_avg_pool2d.default, x, [1, 1])
    return pooled if given["keepdim"] else network.call(aten.flatten.using_ints, pooled, 1)
