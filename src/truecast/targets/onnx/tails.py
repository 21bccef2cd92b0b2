"""Sigmoids that stay exact far below zero.

The runtimes approximate a sigmoid to about 1e-7, which is all of an output that is that small.
"""

import numpy as np
import onnx_ir as ir

_MIXING = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def _final_sigmoids(graph: ir.Graph) -> list[ir.Node]:
    """Those with no weights after them, where the error is not lost among larger terms."""
    mixed_later: set[ir.Node] = set()
    for node in reversed(graph):
        if node.op_type in _MIXING or not mixed_later.isdisjoint(node.successors()):
            mixed_later.add(node)
    return [node for node in graph if node.op_type == "Sigmoid" and node not in mixed_later]


def spell_out_sigmoids(model: ir.Model) -> bool:
    """Whether there were any."""
    found = [(graph, node) for graph in model.graphs() for node in _final_sigmoids(graph)]
    for graph, node in found:
        x, result = node.inputs[0], node.outputs[0]
        one = ir.node("Constant", [], {"value": ir.tensor(np.float32(1))})
        steps = [one, ir.node("CastLike", [one.outputs[0], x]), ir.node("Neg", [x])]
        steps.append(ir.node("Exp", steps[-1].outputs))
        steps.append(ir.node("Add", [steps[-1].outputs[0], steps[1].outputs[0]]))
        steps.append(ir.node("Reciprocal", steps[-1].outputs))
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], steps, [result], steps[-1].outputs
        )
    return bool(found)
