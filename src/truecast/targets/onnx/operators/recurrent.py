"""A recurrent layer as ONNX's LSTM, GRU or RNN."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

import truecast.capture.rewrites.recurrent  # noqa: F401  # It defines the operator.
from truecast.targets.onnx.operators.table import op, translates

_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
"""PyTorch's gates in ONNX's order."""


@translates(torch.ops.truecast.recurrent_layer.default)
def _recurrent_layer(
    x: Any, lengths: Any, state: Sequence[Any], weights: Sequence[Any], kind: str
) -> list[Any]:
    directions, hidden = len(weights) // 4, weights[1].shape[1]
    rows = [gate * hidden + row for gate in _GATES[kind] for row in range(hidden)]

    def stacked(position: int) -> Any:
        ordered = [op.Gather(weight, rows, axis=0) for weight in weights[position::4]]
        return op.Concat(*(op.Unsqueeze(weight, [0]) for weight in ordered), axis=0)

    lengths = lengths and op.Cast(lengths, to=ir.DataType.INT32)
    inputs = (x, stacked(0), stacked(1), op.Concat(stacked(2), stacked(3), axis=1), lengths, *state)
    options = {"hidden_size": hidden, "direction": ("forward", "bidirectional")[directions - 1]}
    if kind == "lstm":
        outputs, *last = op.LSTM(*inputs, **options)
    elif kind == "gru":
        outputs, *last = op.GRU(*inputs, linear_before_reset=1, **options)
    else:
        activation = kind.removeprefix("rnn_").capitalize()
        outputs, *last = op.RNN(*inputs, activations=[activation] * directions, **options)
    joined = op.Reshape(op.Transpose(outputs, perm=[0, 2, 1, 3]), [0, 0, directions * hidden])
    return [joined, *last]
