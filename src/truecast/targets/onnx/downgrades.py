"""How a node is written one opset earlier. A node that cannot be is left as it is."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from truecast.targets.onnx.editing import Replacement, constant_of, set_inputs

Downgrade = Callable[[ir.Node], None]

DOWNGRADES: dict[tuple[str, int], Downgrade] = {}
"""By the operator, and the opset that introduced its present form."""

_END = np.iinfo(np.int64).max


def _introduced(opset: int, *op_types: str) -> Callable[[Downgrade], Downgrade]:
    def register(downgrade: Downgrade) -> Downgrade:
        DOWNGRADES.update({(op_type, opset): downgrade for op_type in op_types})
        return downgrade

    return register


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _dtype(node: ir.Node) -> ir.DataType:
    dtypes = [value.dtype for value in (*node.outputs, _input(node, 0)) if value is not None]
    return next(dtype for dtype in (*dtypes, ir.DataType.FLOAT) if dtype is not None)


def _size(new: Replacement, value: ir.Value | None, axis: int) -> ir.Value:
    size: ir.Value = new.Gather(new.Shape(value), new.constant(axis))
    return size


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


@_introduced(18, *(f"Reduce{name}" for name in _REDUCTIONS))
def _axes_as_attribute(node: ir.Node) -> None:
    axes = constant_of(_input(node, 1))
    if axes is None and _input(node, 1) is not None:
        return
    set_inputs(node, node.inputs[:1])
    if axes not in (None, []):
        node.attributes["axes"] = ir.AttrInt64s("axes", np.ravel(axes).tolist())
        node.attributes.pop("noop_with_empty_axes", None)


@_introduced(18, "Split")
def _explicit_split(node: ir.Node) -> None:
    if node.attributes.pop("num_outputs", None) is None:
        return
    new, count = Replacement(node), len(node.outputs)
    length = _size(new, node.inputs[0], node.attributes.get_int("axis", 0))
    part = new.Div(new.Add(length, new.constant(count - 1)), new.constant(count))
    remaining = new.Sub(length, new.Mul(part, new.constant(range(count))))
    sizes = new.Max(new.Min(remaining, part), new.constant(0))
    new.insert_before()
    set_inputs(node, [node.inputs[0], sizes])


@_introduced(18, "Pad")
def _pad_every_axis(node: ir.Node) -> None:
    data, axes = node.inputs[0], constant_of(_input(node, 3))
    if axes is None or data is None or data.shape is None:
        return
    new, rank = Replacement(node), len(data.shape)
    places = [axis % rank for axis in axes] + [rank + axis % rank for axis in axes]
    pads = new.ScatterElements(new.constant([0] * 2 * rank), new.constant(places), node.inputs[1])
    new.insert_before()
    set_inputs(node, [data, pads, node.inputs[2]])


@_introduced(18, "Mish")
def _mish(node: ir.Node) -> None:
    new, x = Replacement(node), node.inputs[0]
    new.replace(new.Mul(x, new.Tanh(new.Softplus(x))))


@_introduced(18, "BitwiseNot")
def _bitwise_not(node: ir.Node) -> None:
    new, dtype = Replacement(node), _dtype(node)
    new.replace(new.Sub(new.constant(~np.zeros((), dtype.numpy()), dtype), node.inputs[0]))


@_introduced(18, "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _bit_by_bit(node: ir.Node) -> None:
    """Negative numbers are complemented, so a runtime with 32-bit integers sees no high bit."""
    new, dtype = Replacement(node), _dtype(node)
    combine = getattr(new, node.op_type.removeprefix("Bitwise"))
    powers = [2**bit for bit in range(min(dtype.bitwidth, 63))]
    zero, weights, last_axis = new.constant(0), new.constant(powers), new.constant([-1])

    def complement_where(is_negative: ir.Value, number: ir.Value) -> Any:
        return new.Where(is_negative, new.Sub(new.constant(-1), number), number)

    def split_bits(value: ir.Value | None) -> tuple[ir.Value, ir.Value]:
        number = new.Unsqueeze(new.Cast(value, to=ir.DataType.INT64), last_axis)
        is_negative = new.Less(number, zero)
        magnitude = complement_where(is_negative, number)
        remainders = new.Mod(magnitude, weights)
        above = new.Slice(remainders, new.constant([1]), new.constant([_END]), last_axis)
        bit_values = new.Sub(new.Concat(above, magnitude, axis=-1), remainders)
        return new.Xor(new.Greater(bit_values, zero), is_negative), is_negative

    bits, is_negative = (combine(*pair) for pair in zip(*map(split_bits, node.inputs), strict=True))
    terms = new.Where(new.Xor(bits, is_negative), weights, zero)
    # ReduceSum and MatMul add in floats in some runtimes.
    total = new.Gather(new.CumSum(terms, new.constant(-1)), last_axis, axis=-1)
    new.replace(new.Cast(new.Squeeze(complement_where(is_negative, total), last_axis), to=dtype))


@_introduced(18, "Col2Im")
def _col2im(node: ir.Node) -> None:
    """A transposed convolution whose kernels each put one entry of the block in its place."""
    columns, image, block = node.inputs[0], node.inputs[1], constant_of(node.inputs[2])
    if block is None:
        return
    new, rank, taps = Replacement(node), len(block), math.prod(block)
    strides = node.attributes.get_ints("strides", [1] * rank)
    dilations = node.attributes.get_ints("dilations", [1] * rank)
    pads = np.array(node.attributes.get_ints("pads", [0] * 2 * rank))
    span = (np.array(block) - 1) * dilations + 1
    room = new.Add(image, new.constant(pads[:rank] + pads[rank:] - span + strides))
    grid = new.Div(room, new.constant(strides))
    blocks = new.Reshape(columns, new.Concat(new.constant([-1, taps]), grid, axis=0))
    kernels = new.constant(np.eye(taps).reshape(taps, 1, *block), _dtype(node))
    summed = new.ConvTranspose(blocks, kernels, strides=strides, dilations=dilations)
    padded = new.Pad(summed, new.constant([0] * (rank + 4) + list(strides)))
    starts = new.constant(pads[:rank])
    cropped = new.Slice(padded, starts, new.Add(starts, image), new.constant(range(2, 2 + rank)))
    batch = new.Gather(new.Shape(columns), new.constant([0]))
    new.replace(new.Reshape(cropped, new.Concat(batch, new.constant([-1]), image, axis=0)))


@_introduced(17, "LayerNormalization")
def _layer_norm(node: ir.Node) -> None:
    new, x = Replacement(node), node.inputs[0]
    axis = node.attributes.get_int("axis", -1)
    if axis >= 0:
        if x is None or x.shape is None:
            return
        axis -= len(x.shape)
    axes = list(range(axis, 0))
    mean = new.ReduceMean(x, axes=axes)
    centred = new.Sub(x, mean)
    variance = new.ReduceMean(new.Pow(centred, new.constant(2, _dtype(node))), axes=axes)
    epsilon = new.constant(node.attributes.get_float("epsilon", 1e-5), _dtype(node))
    deviation = new.Sqrt(new.Add(variance, epsilon))
    result = new.Mul(new.Div(centred, deviation), node.inputs[1])
    if _input(node, 2) is not None:
        result = new.Add(result, node.inputs[2])
    new.replace(*(result, mean, new.Reciprocal(deviation))[: len(node.outputs)])


@_introduced(15, "CastLike")
def _cast_like(node: ir.Node) -> None:
    new = Replacement(node)
    if node.inputs[1] is not None and node.inputs[1].dtype is not None:
        new.replace(new.Cast(node.inputs[0], to=node.inputs[1].dtype))


@_introduced(15, "Shape")
def _sliced_shape(node: ir.Node) -> None:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", _END)
    if (start, end) != (0, _END):
        new = Replacement(node)
        shape = new.Shape(node.inputs[0])
        new.replace(new.Slice(shape, new.constant([start]), new.constant([end])))


@_introduced(14, "HardSwish")
def _hard_swish(node: ir.Node) -> None:
    new, x = Replacement(node), node.inputs[0]
    new.replace(new.Mul(x, new.HardSigmoid(x, alpha=1 / 6, beta=0.5)))


@_introduced(14, "Reshape")
def _reshape(node: ir.Node) -> None:
    """Opset 13 reads a size of 0 as "keep this axis", which only an empty tensor can notice."""
    if 0 not in (constant_of(node.inputs[1]) or ()):
        node.attributes.pop("allowzero", None)


@_introduced(14, "Trilu")
def _triangle(node: ir.Node) -> None:
    new, x = Replacement(node), node.inputs[0]
    rows, columns = (
        new.Range(new.constant(0), _size(new, x, axis), new.constant(1)) for axis in (-2, -1)
    )
    offsets = new.Sub(columns, new.Unsqueeze(rows, new.constant([1])))
    compare = new.GreaterOrEqual if node.attributes.get_int("upper", 1) else new.LessOrEqual
    kept = compare(offsets, _input(node, 1) or new.constant(0))
    new.replace(new.Where(kept, x, new.constant(0, _dtype(node))))
