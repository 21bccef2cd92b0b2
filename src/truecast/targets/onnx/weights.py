"""An ONNX model with only its weights quantized, in standard operators."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from truecast.targets.onnx.editing import Replacement
from truecast.targets.onnx.opset import raise_opset

BLOCKS_OPSET = 21
_BLOCK = 32
_SMALLEST = 1024


def _input_axis(node: ir.Node, rank: int) -> int | None:
    """The axis of its weight along which it sums."""
    if node.op_type == "Gemm":
        return node.attributes.get_int("transB", 0)
    return {"Conv": 1, "MatMul": 0 if rank == 2 else None}.get(node.op_type)


def _restored(new: Replacement, weight: np.ndarray, axis: int, in_blocks: bool) -> ir.Value:
    if in_blocks:
        blocks = weight.reshape(*weight.shape[:axis], -1, _BLOCK, *weight.shape[axis + 1 :])
        # The largest is mapped to -8, whichever its sign, so that all 16 values are used.
        low, high = blocks.min(axis + 1, keepdims=True), blocks.max(axis + 1, keepdims=True)
        scale = np.where(-low > high, low, high) / -8
        integers = np.clip(np.round(blocks / np.where(scale == 0, 1, scale)), -8, 7)
        parts = (
            new.constant(integers.reshape(weight.shape), ir.DataType.INT4),
            new.constant(scale.squeeze(axis + 1), ir.DataType.FLOAT),
        )
        return new.DequantizeLinear(*parts, axis=axis, block_size=_BLOCK)  # type: ignore[no-any-return]
    summed = tuple(range(1, weight.ndim)) if axis else 0
    scale = np.maximum(np.abs(weight).max(summed, keepdims=True), 1e-30) / 127
    integers = new.Cast(new.constant(np.round(weight / scale), ir.DataType.INT8), to=1)
    return new.Mul(integers, new.constant(scale, ir.DataType.FLOAT))  # type: ignore[no-any-return]


def quantize_weights(model: ir.Model, bits: int) -> None:
    """In 4 bits, blocks of 32 share a scale; layers that cannot be split so get 8."""
    if bits == 4 and model.opset_imports[""] < BLOCKS_OPSET:
        raise_opset(model, BLOCKS_OPSET)
    restored: dict[tuple[ir.Value, int], ir.Value] = {}
    for node in list(model.graph.all_nodes()):
        value = node.inputs[1] if len(node.inputs) > 1 else None
        tensor = value and value.const_value
        if not (
            value and tensor and tensor.dtype == ir.DataType.FLOAT and tensor.size >= _SMALLEST
        ):
            continue
        if (axis := _input_axis(node, len(tensor.shape))) is None:
            continue
        if (value, axis) not in restored:
            new, weight = Replacement(node), tensor.numpy()
            in_blocks = bits == 4 and weight.shape[axis] % _BLOCK == 0
            restored[value, axis] = _restored(new, weight, axis, in_blocks)
            model.graph.insert_before(model.graph[0], new.nodes)
        node.replace_input_with(1, restored[value, axis])
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.NameFixPass(),
    )(model)
