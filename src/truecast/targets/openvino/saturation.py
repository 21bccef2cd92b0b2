"""Limit to 7 bits the int8 operands that NNCF's overflow fix leaves at 8."""

import numpy as np
import openvino
from openvino import opset13

from truecast.targets.openvino.describe import iterate_operations
from truecast.targets.saturation import MAX_OPERAND_MAGNITUDE, find_upstream_nodes

# The inputs that a kernel reads as int8. Einsum chooses the order of its operands itself.
_SIGNED_OPERANDS = {
    "MatMul": slice(1, 2),
    "ScaledDotProductAttention": slice(1, 3),
    "Einsum": slice(None),
    "LSTMSequence": slice(4, 6),
    "LSTMCell": slice(3, 5),
    "GRUSequence": slice(3, 5),
    "GRUCell": slice(2, 4),
}
# OpenVINO carries int8 through many operators. It does not through these.
_BOUNDARY_TYPES = {
    *_SIGNED_OPERANDS,
    "Convolution",
    "GroupConvolution",
    "FakeQuantize",
    "MVN",
    "ShapeOf",
    "Softmax",
}


def _get_quantized_inputs(node: openvino.Node) -> list[openvino.Node]:
    if node.get_type_name() in _BOUNDARY_TYPES:
        return []
    values = (value for value in node.input_values() if value.get_element_type().is_real())
    return [value.get_node() for value in values]


def _narrow_activation(quantizer: openvino.Node) -> None:
    """Clamp to the range and double it: OpenVINO uses int8 kernels only with all 256 levels."""
    activation, *bounds = quantizer.input_values()
    low, high, output_low, output_high = (bound.get_node().data for bound in bounds)
    if (output_low >= 0).all():
        return
    if low.size == high.size == 1:
        clamped = opset13.clamp(activation, low.item(), high.item())
    else:
        clamped = opset13.minimum(opset13.maximum(activation, bounds[0]), bounds[1])
    doubled = (opset13.constant(2 * bound) for bound in (low, high, output_low, output_high))
    for port, source in zip(quantizer.inputs(), (clamped, *doubled), strict=True):
        port.replace_source_output(source.output(0))


def _narrow_weight(convert: openvino.Node) -> None:
    """Halve an int8 constant, such as an embedding table, and double its converted value."""
    constant = convert.input_value(0).get_node()
    if constant.get_type_name() != "Constant" or constant.get_element_type() != openvino.Type.i8:
        return
    integers = constant.data
    if max(-int(integers.min(initial=0)), int(integers.max(initial=0))) <= MAX_OPERAND_MAGNITUDE:
        return
    halved = opset13.constant(np.rint(integers / np.float16(2)).astype(np.int8))
    convert.input(0).replace_source_output(halved.output(0))
    consumers = convert.output(0).get_target_inputs()
    doubled = opset13.multiply(convert, opset13.constant(2, convert.get_element_type()))
    for consumer in consumers:
        consumer.replace_source_output(doubled.output(0))


def narrow_signed_operands(model: openvino.Model) -> None:
    """Limit every product's signed operand to 7 bits, in `model` and its subgraphs."""
    operands = [
        value.get_node()
        for node in iterate_operations(model)
        for value in node.input_values()[_SIGNED_OPERANDS.get(node.get_type_name(), slice(0))]
    ]
    for node in find_upstream_nodes(operands, _get_quantized_inputs):
        if node.get_type_name() == "FakeQuantize":
            _narrow_activation(node)
        elif node.get_type_name() == "Convert":
            _narrow_weight(node)
