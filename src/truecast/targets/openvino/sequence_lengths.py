"""Recurrent layers over sequences of several lengths, without ONNX's `sequence_lens` input.

OpenVINO's CPU plugin ignores that input when the time axis is free, and runs through the padding.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from truecast.targets.onnx.editing import Replacement, standard_nodes

_LENGTHS_INDEX = 4
_SATURATING_WEIGHT = 1e4  # fits float16


def _emit_direction(new: Replacement, direction: int, hidden_size: int) -> list[Any]:
    """Return the outputs of one direction of `new.node`, computed by a forward layer."""
    node = new.node
    dtype = node.outputs[0].dtype or ir.DataType.FLOAT
    x, *parameters = node.inputs
    lengths = new.Cast(parameters.pop(_LENGTHS_INDEX - 1), to=ir.DataType.INT64)
    weight, recurrence, bias, *states = (
        new.Gather(parameter, new.constant([direction])) for parameter in parameters
    )
    step_count, one = new.Gather(new.Shape(x), new.constant(0)), new.constant(1)
    steps = new.Reshape(new.Range(new.constant(0), step_count, one), new.constant([-1, 1, 1]))
    last_steps = new.Reshape(new.Sub(lengths, one), new.constant([1, -1, 1]))
    is_padding = new.Greater(steps, last_steps)

    def reorder_steps(values: Any) -> Any:
        return (
            new.ReverseSequence(values, lengths, batch_axis=1, time_axis=0) if direction else values
        )

    x = reorder_steps(x)
    if node.op_type == "LSTM":
        # An extra feature closes the input gate and opens the forget gate on the padding, which
        # preserves the cell state. ONNX orders the gates input, output, forget, cell.
        column = _SATURATING_WEIGHT * np.repeat([-1, 0, 1, 0], hidden_size).reshape(1, -1, 1)
        x = new.Concat(x, new.Cast(is_padding, to=dtype), axis=2)
        weight = new.Concat(weight, new.constant(column, dtype), axis=2)
    attributes: dict[str, Any] = {**node.attributes, "direction": "forward"}
    if activations := node.attributes.get_strings("activations"):
        attributes["activations"] = activations[:1]
    inputs = x, weight, recurrence, bias, None, *states
    new.nodes.append(
        layer := ir.node(node.op_type, inputs, attributes, num_outputs=1 + len(states))
    )
    outputs = new.Squeeze(layer.outputs[0], new.constant([1]))
    last_indices = new.Expand(last_steps, new.constant([1, 1, hidden_size]))
    last_output = new.GatherElements(outputs, last_indices, axis=0)
    outputs = new.Where(is_padding, new.constant(0, dtype), reorder_steps(outputs))
    return [new.Unsqueeze(outputs, new.constant([1])), last_output, *layer.outputs[2:]]


def expand_sequence_lengths(model: ir.Model) -> bool:
    """Return whether `model` changed."""
    layers = [
        node
        for node in standard_nodes(model)
        if node.op_type in ("LSTM", "GRU", "RNN")
        and len(node.inputs) > _LENGTHS_INDEX
        and node.inputs[_LENGTHS_INDEX] is not None
    ]
    for node in layers:
        new, hidden_size = Replacement(node), node.attributes["hidden_size"].as_int()
        direction_count = 1 + (node.attributes.get_string("direction") == "bidirectional")
        directions = [_emit_direction(new, index, hidden_size) for index in range(direction_count)]
        results = [
            new.Concat(*parts, axis=int(index == 0))
            for index, parts in enumerate(zip(*directions, strict=True))
        ]
        new.replace(*results[: len(node.outputs)])
    return bool(layers)
