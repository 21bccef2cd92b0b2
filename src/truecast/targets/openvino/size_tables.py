"""Float64 arithmetic on one size, such as `int(n * 0.7)`, as an exact integer lookup.

OpenVINO computes float64 in float32, where 90 * 0.7 is 63 and not 62.99999999999999. With a
rational factor the results repeat with a period, apart from a linear term and a few changes of
rounding direction, so a small table holds them for every size up to `LARGEST`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from truecast.checks.sizes import LARGEST
from truecast.spec import Array
from truecast.targets.onnx.editing import Replacement, constant_of, standard_nodes
from truecast.targets.onnx.scalar_evaluation import SCALAR_FUNCTIONS

_MAX_DENOMINATOR = 1000
_MAX_SEGMENT_COUNT = 1 << 12
_MAX_TABLE_SIZE = 1 << 16
_CHUNK_COUNT = 64
_PREDICATES = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Not"}


@dataclass(frozen=True)
class _PeriodicTable:
    """With `cycle, phase = divmod(size - 1, period)`, the result is
    `rows[count(cycle >= segment_starts) - 1, phase] + increment * cycle`.
    """

    increment: int
    segment_starts: Array
    rows: Array


def _fit_table(results: Array) -> _PeriodicTable | None:
    """Return a table that reproduces `results`, those of the sizes from 1, if a small one does."""
    if not (np.abs(results) < np.iinfo(np.int32).max).all():
        return None
    results, middle = results.astype(np.int32), len(results) // 2
    slope = Fraction(int(results[-1]) - int(results[-1 - middle]), middle)
    slope = slope.limit_denominator(_MAX_DENOMINATOR)
    for period in (slope.denominator, 2 * slope.denominator):  # `round` alternates on halves
        increment, cycle_count = int(slope * period), len(results) // period
        rows = results[: cycle_count * period].reshape(cycle_count, period)
        rows = rows - increment * np.arange(cycle_count, dtype=np.int32)[:, None]
        starts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(1)])
        if len(starts) <= min(_MAX_SEGMENT_COUNT, _MAX_TABLE_SIZE // period):
            return _PeriodicTable(increment, starts, rows[starts])
    return None


def _is_scalar(value: ir.Value | None) -> bool:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.shape.rank() == 0


def _is_cast(node: ir.Node, dtype: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == dtype


def _find_source_sizes(model: ir.Model) -> dict[ir.Value, ir.Value]:
    """Map each value that is computed in float64 from one integer scalar to that scalar."""
    sources: dict[ir.Value, ir.Value] = {}
    for node in model.graph.all_nodes():
        if _is_cast(node, ir.DataType.DOUBLE) and (size := node.inputs[0]) not in sources:
            if size is not None and size.dtype == ir.DataType.INT64 and size.shape == ir.Shape([]):
                sources[node.outputs[0]] = size
        elif node.op_type in SCALAR_FUNCTIONS or _is_cast(node, ir.DataType.DOUBLE):
            sizes = {sources.get(x) for x in node.inputs if x is not None and not _is_scalar(x)}
            if len(sizes) == 1 and (size := sizes.pop()) is not None:
                sources[node.outputs[0]] = size
    return sources


def _evaluate_value(value: Any, known: dict[ir.Value, Any]) -> Any:
    if value not in known:
        if _is_scalar(value):
            known[value] = constant_of(value)
        else:
            node = value.producer()
            operands = [_evaluate_value(operand, known) for operand in node.inputs]
            function = np.float64 if node.op_type == "Cast" else SCALAR_FUNCTIONS[node.op_type]
            known[value] = function(*operands)
    return known[value]


def _evaluate_sizes(value: ir.Value, size: ir.Value) -> Array:
    chunks = np.array_split(np.arange(1, LARGEST + 2 * _MAX_DENOMINATOR), _CHUNK_COUNT)
    with np.errstate(all="ignore"):
        return np.concatenate([_evaluate_value(value, {size: chunk}) for chunk in chunks])


def _emit_lookup(new: Replacement, table: _PeriodicTable, size: ir.Value) -> Any:
    one, period = new.constant(1), new.constant(table.rows.shape[1])
    index = new.Sub(new.Min(new.Max(size, one), new.constant(LARGEST)), one)
    phase = new.Mod(index, period)
    cycle = new.Div(new.Sub(index, phase), period)
    has_started = new.GreaterOrEqual(cycle, new.constant(table.segment_starts))
    segment = new.Sub(new.ReduceSum(new.Cast(has_started, to=ir.DataType.INT64), keepdims=0), one)
    offset = new.Gather(new.constant(table.rows.ravel()), new.Add(new.Mul(segment, period), phase))
    return new.Add(offset, new.Mul(cycle, new.constant(table.increment)))


def _is_rounding(node: ir.Node, sources: Mapping[ir.Value, ir.Value]) -> bool:
    """Return whether `node` turns a float64 expression into an integer or a final truth value."""
    if _is_cast(node, ir.DataType.INT64):
        return node.inputs[0] in sources
    if node.op_type not in _PREDICATES or node.outputs[0] not in sources:
        return False
    result = node.outputs[0]
    return result.is_graph_output() or any(
        user.outputs[0] not in sources
        or (user.op_type == "Where" and sources.keys().isdisjoint(user.inputs[1:]))
        for user in result.consumers()
    )


def tabulate_sizes(model: ir.Model) -> bool:
    """Return whether `model` changed. Sizes outside 1 to `LARGEST` keep the float arithmetic."""
    sources, lookups = _find_source_sizes(model), []
    for node in standard_nodes(model):
        if _is_rounding(node, sources):
            value: Any = node.inputs[0] if node.op_type == "Cast" else node.outputs[0]
            if table := _fit_table(_evaluate_sizes(value, sources[value])):
                lookups.append((node, table, sources[value]))
    for node, table, size in reversed(lookups):  # a `size` may be an earlier node's result
        new = Replacement(node)
        rounded = getattr(new, node.op_type)(*node.inputs, **node.attributes)
        is_tabulated = new.And(
            new.Greater(size, new.constant(0)), new.LessOrEqual(size, new.constant(LARGEST))
        )
        lookup = _emit_lookup(new, table, size)
        result = new.Where(is_tabulated, lookup, new.Cast(rounded, to=ir.DataType.INT64))
        new.replace(result if node.op_type == "Cast" else new.Cast(result, to=ir.DataType.BOOL))
    return bool(lookups)
