"""Small edits to ONNX graphs."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

STABLE_SORT_NAME = "stable_sort"
"""Part of the name of each `TopK` whose order of equal values the model relies on."""


class Replacement:
    """Collects the nodes that take the place of one: `new.Add(a, new.constant(1))`."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Any:
        def add(*inputs: ir.Value | None, **attributes: Any) -> ir.Value:
            node = ir.node(op_type, inputs, attributes, metadata_props={**self.node.metadata_props})
            node.meta.update(self.node.meta)
            self.nodes.append(node)
            return node.outputs[0]

        return add

    def constant(self, value: Any, dtype: ir.DataType | None = None) -> ir.Value:
        tensor = ir.tensor(np.asarray(value, dtype=(dtype or ir.DataType.INT64).numpy()))
        result: ir.Value = self.Constant(value=tensor)
        return result

    def insert_before(self) -> None:
        """Add the nodes as new inputs of the old one, which stays."""
        self.node.prepend(self.nodes)

    def replace(self, *results: ir.Value) -> None:
        assert self.node.graph is not None
        old = self.node.outputs[: len(results)]
        ir.convenience.replace_nodes_and_values(
            self.node.graph, self.node, [self.node], self.nodes, old, results
        )


def is_stable_sort(node: ir.Node) -> bool:
    return node.op_type == "TopK" and STABLE_SORT_NAME in (node.name or "")


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def constant_of(value: ir.Value | None) -> Any:
    """The value as Python numbers, or None if it is absent or is not a constant."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().tolist()


def standard_nodes(model: ir.Model) -> list[ir.Node]:
    """Those of subgraphs too, each node after the nodes that it holds."""

    def walk(graph: ir.Graph) -> list[ir.Node]:
        found = []
        for node in graph:
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    found += walk(attribute.as_graph())
            found.append(node)
        return found

    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return [node for graph in graphs for node in walk(graph) if node.domain == ""]


def rename_clashes(graph: ir.Graph) -> None:
    """ONNX Runtime wants no name twice, even in different subgraphs."""
    kept = (*graph.inputs, *graph.outputs)
    taken = {value.name for value in kept}
    for each in (graph, *graph.subgraphs()):
        made = (value for node in each for value in node.outputs)
        for value in (*each.inputs, *each.initializers.values(), *made):
            if value.name and value not in kept:
                names = (f"{value.name}_{number}" for number in count(len(taken)))
                if value.name in taken:
                    value.name = next(
                        n for n in names if n not in taken and n not in each.initializers
                    )
                taken.add(value.name)


def forget_sizes(model: ir.Model) -> None:
    """Those noted on inner values, which hold only where the trace's assumptions do."""
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.shape is not None and not value.is_graph_output():
            value.shape = ir.Shape([None] * len(value.shape))
