"""Limit to 7 bits the int8 operands that NNCF's overflow fix leaves at 8, in an FX graph."""

from operator import attrgetter

import torch
from torch.fx import GraphModule, Node, map_arg
from torchao.quantization.pt2e.utils import create_getattr_from_value

from truecast.targets.saturation import MAX_OPERAND_MAGNITUDE, find_upstream_nodes

# By operator name, the arguments that a kernel reads as int8.
_SIGNED_OPERANDS = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv", "einsum"), slice(1, 2)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), slice(2, 3)),
    **dict.fromkeys(("inner", "tensordot"), slice(2)),
    "scaled_dot_product_attention": slice(1, 3),
}
_QUANTIZERS = ("quantize_per_tensor", "quantize_per_channel")
# OpenVINO carries int8 through many operators. It does not through these.
_BOUNDARY_OPERATORS = {
    *_SIGNED_OPERANDS,
    *_QUANTIZERS,
    *("conv1d", "conv2d", "conv3d", "layer_norm", "softmax", "sym_size"),
}


def _get_operator_name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _get_quantized_inputs(node: Node) -> list[Node]:
    return [] if _get_operator_name(node) in _BOUNDARY_OPERATORS else node.all_input_nodes


def _narrow_quantizer(module: GraphModule, quantizer: Node) -> None:
    """Double the scale of a symmetric int8 quantizer, and of its dequantizers."""
    source, scale = quantizer.args[:2]
    assert isinstance(source, Node)

    def get_constant(node: Node) -> torch.Tensor:
        return attrgetter(str(node.target))(module)  # type: ignore[no-any-return]

    if source.op == "get_attr":
        integers = quantizer.target(*map_arg(quantizer.args, get_constant))  # type: ignore[operator]
        if max(-int(integers.min()), int(integers.max())) <= MAX_OPERAND_MAGNITUDE:
            return
    pair = [quantizer, *quantizer.users]
    with module.graph.inserting_before(quantizer):
        if isinstance(scale, Node):
            doubled = 2 * get_constant(scale)
            doubled_scale = create_getattr_from_value(module, module.graph, scale.name, doubled)
        else:
            assert isinstance(scale, float)
            doubled_scale = 2 * scale
        if source.op != "get_attr" and isinstance(scale, float):
            # OpenVINO uses int8 kernels only if `quant_min` and `quant_max` span all 8 bits.
            limit = MAX_OPERAND_MAGNITUDE * doubled_scale
            clamp = module.graph.call_function(
                torch.ops.aten.clamp.default, (source, -limit, limit)
            )
            quantizer.update_arg(0, clamp)
        elif source.op != "get_attr":
            for node in pair:
                node.update_arg(4, -MAX_OPERAND_MAGNITUDE)
                node.update_arg(5, MAX_OPERAND_MAGNITUDE - 1)
    for node in pair:
        node.update_arg(1, doubled_scale)


def narrow_signed_operands(module: GraphModule) -> None:
    """Limit every product's signed operand to 7 bits."""
    operands: list[Node] = []
    for node in module.graph.nodes:
        arguments = node.args[_SIGNED_OPERANDS.get(_get_operator_name(node), slice(0))]
        map_arg(arguments, operands.append)
    for node in find_upstream_nodes(operands, _get_quantized_inputs):
        if _get_operator_name(node) in _QUANTIZERS and node.args[-1] == torch.int8:
            _narrow_quantizer(module, node)
    module.recompile()
