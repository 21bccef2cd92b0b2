"""Python arithmetic on sizes, with Python's rules.

The stock exporter computes `int(height * 0.7)` in float32 and rounds `-7 // 2` towards zero, so
that a few sizes come out one short.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from truecast.targets.onnx.division import emit_float_floor_division, emit_float_remainder
from truecast.targets.onnx.operators.table import aten, op, translates

_FLOATS = (float, torch.SymFloat)


def _truncate(value: Any) -> Any:
    return op.Mul(op.Sign(value), op.Floor(op.Abs(value)))


def _apply_operator(op_type: str, *inputs: Any, **attributes: Any) -> Any:
    return getattr(op, op_type)(*inputs, **attributes)


_IN_FLOAT64: dict[Any, Callable[..., Any]] = {
    operator.add: op.Add,
    operator.sub: op.Sub,
    operator.mul: op.Mul,
    operator.truediv: op.Div,
    operator.floordiv: partial(emit_float_floor_division, _apply_operator),
    operator.mod: partial(emit_float_remainder, _apply_operator),
    operator.pow: op.Pow,
    operator.neg: op.Neg,
    operator.abs: op.Abs,
    operator.eq: op.Equal,
    operator.ne: lambda left, right: op.Not(op.Equal(left, right)),
    operator.lt: op.Less,
    operator.le: op.LessOrEqual,
    operator.gt: op.Greater,
    operator.ge: op.GreaterOrEqual,
    math.floor: op.Floor,
    math.ceil: op.Ceil,
    math.trunc: _truncate,
    round: op.Round,
    torch.sym_int: _truncate,
    torch.sym_float: op.Identity,
    torch.sym_max: op.Max,
    torch.sym_min: op.Min,
    torch.sym_sqrt: op.Sqrt,
    float: op.Squeeze,
}
_READING = (aten._local_scalar_dense.default, aten.item.default)


def in_float64(function: Callable[..., Any], result: torch.dtype, *operands: Any) -> Any:
    """Stands in a graph for `function(*operands)`."""
    return function(*operands)


def floor_divide(left: int, right: int) -> int:
    """Stands in a graph for a division whose operands may be negative."""
    return left // right


@translates(in_float64)
def _translate_in_float64(function: Any, result: ir.DataType, *operands: Any) -> Any:
    doubles = [
        op.Cast(operand, to=ir.DataType.DOUBLE)
        if isinstance(operand, ir.Value)
        else op.Constant(value=ir.tensor(float(operand), dtype=ir.DataType.DOUBLE))
        for operand in operands
        if operand is not None  # round(x) is traced as round(x, None).
    ]
    return op.Cast(_IN_FLOAT64[function](*doubles), to=result)


@translates(floor_divide)
def _translate_floor_divide(left: Any, right: Any) -> Any:
    return op.Div(op.Sub(left, op.Mod(left, right)), right)


def _value(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument


def follow_python_arithmetic(graph: torch.fx.Graph) -> None:
    """The last step before translation: the graph cannot be run afterwards."""
    floats = []
    for node in graph.nodes:
        if node.target in _READING and isinstance(_value(node), _FLOATS):
            node.target = float
        if node.op != "call_function" or node.target not in _IN_FLOAT64:
            continue
        result, *operands = (_value(argument) for argument in (node, *node.args))
        if any(isinstance(value, _FLOATS) for value in (result, *operands)):
            is_bool = isinstance(result, bool | torch.SymBool)
            dtype = torch.bool if is_bool else torch.int64
            if isinstance(result, _FLOATS):
                dtype = torch.float64
                floats.append(node)
            node.args = (node.target, dtype, *node.args)
            node.target = in_float64
        elif node.target is operator.floordiv and not all(
            statically_known_true(operand >= 0) for operand in operands
        ):
            node.target = floor_divide
    for node in floats:
        _narrow_for_operators(node)


def _narrow_for_operators(node: torch.fx.Node) -> None:
    """The stock translations take a Python float to be a float32."""
    keeps_float64 = (in_float64, aten.scalar_tensor.default, "output")
    with node.graph.inserting_after(node):
        narrowed = node.graph.call_function(torch.sym_float, (node,))
    narrowed.meta.update(node.meta)
    node.replace_all_uses_with(
        narrowed, lambda user: user is not narrowed and user.target not in keeps_float64
    )
    node.meta["val"] = torch.empty((), dtype=torch.float64, device="meta")
