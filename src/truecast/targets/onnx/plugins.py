"""Plugin nodes, each with its maths as a local function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.export import Dim
from torch.fx.experimental import _config as shape_config

from truecast.errors import ExportError, summarize
from truecast.ops.placeholders import Behavior, create_placeholder_error
from truecast.ops.plugins import PLUGIN, Call
from truecast.ops.symbolic import SHAPE_READING_OPS
from truecast.targets.onnx.editing import constant_of
from truecast.targets.onnx.finish import finish
from truecast.targets.onnx.operators.table import record
from truecast.targets.onnx.translate import translate

_BODY = "truecast_body"
"""An attribute that says, until the functions are attached, which one a node needs."""


def _reads_values(graph: ir.Graph) -> bool:
    """Whether the values of its inputs reach an output."""
    reached = set(graph.inputs)
    for node in graph.all_nodes():
        read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        is_zero = node.op_type == "Mul" and any(constant_of(each) == 0 for each in read)
        if node.op_type not in SHAPE_READING_OPS and not is_zero and reached.intersection(read):
            reached.update(node.outputs)
        if node.op_type in ("If", "Loop"):
            return True
    return not reached.isdisjoint(graph.outputs)


def _body(call: Call, opset: int) -> ir.Graph:
    examples = tuple(torch.empty(sizes, dtype=dtype) for dtype, sizes, _ in call.inputs)
    free = tuple(dict.fromkeys(axes, Dim.AUTO) for _, _, axes in call.inputs)
    try:
        with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            program = torch.export.export(
                call.maths, examples, dynamic_shapes=(free,), strict=False
            )
    except Exception as error:  # it is the user's code that runs
        raise ExportError(
            f"the maths of the node {call.node.op} must be plain tensor code that reads only its "
            f"arguments and its own weights: {summarize(error)}"
        ) from error
    model, _ = translate(program, opset)
    finish(model, opset)
    graph = model.graph
    if not (call.is_explicit or _reads_values(graph)):
        raise create_placeholder_error(call.node.op, Behavior.CONSTANT)
    for value in list(graph.initializers.values()):  # a function has none
        constant = ir.node("Constant", [], {"value": value.const_value})
        if len(graph):
            graph.insert_before(graph[0], constant)
        else:
            graph.append(constant)
        value.replace_all_uses_with(constant.outputs[0], replace_graph_outputs=True)
        del graph.initializers[str(value.name)]
    for number, value in enumerate(
        [*graph.inputs, *(v for n in graph.all_nodes() for v in n.outputs)]
    ):
        value.name = f"{call.node.op}_{number}"
    for number, node in enumerate(graph.all_nodes()):
        node.name = f"{call.node.op}_node_{number}"
    return graph


def _content(graph: ir.Graph) -> object:
    def held(attribute: ir.Attr) -> object:
        is_tensor = attribute.type == ir.AttributeType.TENSOR
        return (
            (attribute.value.shape.numpy(), attribute.value.tobytes())
            if is_tensor
            else str(attribute.value)
        )

    return [
        (
            n.op_type,
            [v and v.name for v in n.inputs],
            [(k, held(a)) for k, a in n.attributes.items()],
        )
        for n in graph.all_nodes()
    ]


class Bodies:
    """Nodes of one type with different maths get numbered domains."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._found: list[tuple[Call, ir.Graph, object]] = []

    def translations(self, calls: Sequence[Call]) -> dict[Any, Callable[..., Any]]:
        numbers = list(map(self._number, calls))

        def node(inputs: Sequence[ir.Value], results: Sequence[ir.Value], number: int) -> Any:
            declared = calls[number].node
            attributes = {
                key: np.asarray(value).astype(int).tolist()
                if np.asarray(value).dtype == bool
                else value
                for key, value in declared.attributes.items()
            }
            attributes |= {
                "plugin_version": declared.version,
                "plugin_namespace": declared.namespace,
            }
            attributes[_BODY] = numbers[number]
            return record(declared.op, inputs, len(results), declared.domain, **attributes)

        return {PLUGIN: node} if calls else {}

    def _number(self, call: Call) -> int:
        graph = _body(call, self._opset)
        identity = call.node, _content(graph)
        known = [each[2] for each in self._found]
        if identity not in known:
            self._found.append((call, graph, identity))
        return [*known, identity].index(identity)

    def declare_domains(self, model: ir.Model) -> None:
        model.opset_imports.update({call.node.domain: 1 for call, _, _ in self._found})

    def attach(self, model: ir.Model) -> None:
        domains: dict[int, str] = {}
        for node in model.graph.all_nodes():
            if _BODY not in node.attributes:
                continue
            if (number := node.attributes.pop(_BODY).as_int()) not in domains:
                twins = sum(function.name == node.op_type for function in model.functions.values())
                domains[number] = domain = node.domain + (f".{twins}" if twins else "")
                names = [ir.Attr(key, each.type, None) for key, each in node.attributes.items()]
                graph = self._found[number][1].clone()
                function = ir.Function(domain, node.op_type, graph=graph, attributes=names)
                model.functions[function.identifier()] = function
                model.opset_imports[domain] = 1
            node.domain = domains[number]
