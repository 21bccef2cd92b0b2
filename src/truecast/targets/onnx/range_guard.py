"""Nodes that make an ONNX file raise for input shapes outside its range.

ONNX has no assertion. For each constraint, a constant of one element is reshaped to `[1]` if the
constraint holds and otherwise to `[2]`, which raises. That node's name states the constraint.

No output depends on these nodes, so they affect no fusion; ONNX Runtime runs them all the same.
Converters remove them, and must: if a node raises in OpenVINO after other nodes have inferred
their shapes, the next valid call on that request can return tensors of the rejected shape.
"""

from collections.abc import Iterator
from functools import cache, reduce
from pathlib import Path

import numpy as np
import onnx_ir as ir

from truecast.targets import Recipe, ranges
from truecast.targets.ranges import AxisConstraint, Dimension

_OPERATORS = {"<=": "LessOrEqual", ">=": "GreaterOrEqual", "==": "Equal", "%": "Mod"}

type _Literal = int | tuple[int, ...]


def _iterate_names(graph: ir.Graph) -> Iterator[str]:
    values = (value for node in graph for value in node.outputs)
    for holder in (*graph, *graph.inputs, *graph.initializers.values(), *values):
        yield holder.name or ""


class _GuardBuilder:
    """Appends nodes to `graph`, under names that it does not use yet.

    ONNX Runtime schedules the last of a graph's leaves first, so the checks precede the model.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._prefix = "range_guard"
        names = {name for scope in (graph, *graph.subgraphs()) for name in _iterate_names(scope)}
        while any(name.startswith(self._prefix) for name in names):
            self._prefix = f"_{self._prefix}"
        self._get_constant = cache(self._add_initializer)
        self._get_shape = cache(lambda index: self._add_node("Shape", graph.inputs[index]))

    def _add_initializer(self, value: _Literal) -> ir.Value:
        name = f"{self._prefix}_constant_{len(self._graph.initializers)}"
        constant = ir.val(name, const_value=ir.tensor(np.array(value, np.int64), name=name))
        self._graph.register_initializer(constant)
        return constant

    def _add_node(self, op_type: str, *operands: ir.Value | _Literal) -> ir.Value:
        inputs = [x if isinstance(x, ir.Value) else self._get_constant(x) for x in operands]
        node = ir.node(op_type, inputs, name=f"{self._prefix}_{len(self._graph)}")
        node.outputs[0].name = node.name
        self._graph.append(node)
        return node.outputs[0]

    def _get_size(self, dimension: Dimension) -> ir.Value:
        shape = self._get_shape(dimension.input_index)
        return self._add_node("Gather", shape, dimension.axis_index)

    def add_check(self, constraint: AxisConstraint) -> None:
        conditions = ranges.build_conditions(
            constraint, self._get_size, lambda op, a, b: self._add_node(_OPERATORS[op], a, b)
        )
        is_valid = reduce(lambda a, b: self._add_node("And", a, b), conditions)
        self._add_node("Reshape", (1,), self._add_node("Where", is_valid, (1,), (2,)))
        self._graph[-1].name = f"{self._prefix}: {constraint.message}"


def add_range_guard(source: Path, destination: Path, recipe: Recipe) -> None:
    """Write only the graph file: it refers to the external data of `source` by the same names."""
    model = ir.load(source)
    builder = _GuardBuilder(model.graph)
    for constraint in ranges.list_graph_constraints(recipe.inputs):
        builder.add_check(constraint)
    model.metadata_props[ranges.METADATA_KEY] = ranges.serialize_inputs(recipe.inputs)
    ir.save(model, destination)
