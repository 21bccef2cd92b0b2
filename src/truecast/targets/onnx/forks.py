"""Copies of a file, for checking the sides of its conditions."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from truecast.targets.onnx.editing import Replacement, rename_clashes

_SIDES = ("then_branch", "else_branch")
_MOST_TRIPS = 10_000


def _name_among(node: ir.Node, names: Collection[str]) -> str | None:
    """Nodes that had one name have since got suffixes."""
    own = node.name if node.op_type == "If" else None
    return next((name for name in names if own and own.startswith(name)), None)


def _name_new_values(model: ir.Model) -> None:
    NameFixPass()(model)
    rename_clashes(model.graph)


def present(model: ir.Model, names: Collection[str]) -> list[str]:
    return sorted({name for node in model.graph.all_nodes() if (name := _name_among(node, names))})


def swap_sides(model: ir.Model, names: Collection[str]) -> None:
    for node in list(model.graph.all_nodes()):
        if _name_among(node, names):
            graphs = [node.attributes[side].as_graph() for side in _SIDES]
            for side, graph in zip(_SIDES, reversed(graphs), strict=True):
                node.attributes[side] = ir.AttrGraph(side, graph)
        elif names and node.op_type == "Loop" and node.inputs[0]:  # it may no longer end
            new = Replacement(node)
            node.replace_input_with(0, new.Min(node.inputs[0], new.constant(_MOST_TRIPS)))
            new.insert_before()
    _name_new_values(model)


def count_sides(model: ir.Model, names: Sequence[str]) -> None:
    """Adds an output with a row for each name: how often each of the two sides has run."""
    shape = (len(names), len(_SIDES))

    def count_in(graph: ir.Graph, own: tuple[int, int] | None) -> None:
        def add(op: str, *inputs: ir.Value, **attributes: ir.TensorProtocol | int) -> ir.Value:
            graph.append(node := ir.node(op, inputs, attributes))
            return node.outputs[0]

        counts = np.zeros(shape, np.float32)
        if own:
            counts[own] = 1
        holders = [node for node in graph if node.op_type in ("If", "Loop")]
        parts = [add("Constant", value=ir.tensor(counts))]
        for node in holders:
            node.resize_outputs(len(node.outputs) + 1)
            part = node.outputs[-1]
            if node.op_type == "Loop":  # its new output has a row for each iteration
                count_in(node.attributes["body"].as_graph(), None)
                first_axis = add("Constant", value=ir.tensor(np.array([0], np.int64)))
                part = add("ReduceSum", part, first_axis, keepdims=0)
            else:
                name = _name_among(node, names)
                for column, side in enumerate(_SIDES):
                    inner = node.attributes[side].as_graph()
                    count_in(inner, (names.index(name), column) if name else None)
            parts.append(part)
        total = add("Sum", *parts)
        total.dtype, total.shape = ir.DataType.FLOAT, ir.Shape(shape)
        graph.outputs.append(total)

    count_in(model.graph, None)
    _name_new_values(model)
