"""Loops for lowerings: the step is traced once between two markers, then moved into a Loop."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from truecast.capture.rewrites.sizes import Size, dense
from truecast.targets.onnx.operators.table import record, translates

State = tuple[Tensor, ...]

_DOMAIN = "truecast.repetition"
_UNROLLED_UP_TO = 4


def repeat(count: Size | Tensor, step: Callable[..., State], *state: Tensor) -> State:
    """Apply `step(index, *state)` `count` times. It must keep the state's shapes and types.

    The index is a tensor of one integer. A step may not itself call `repeat`.
    """
    if isinstance(count, int) and count <= _UNROLLED_UP_TO:
        for index in range(count):
            state = step(torch.full((1,), index), *state)
        return tuple(map(dense, state))
    trips = count if isinstance(count, Tensor) else torch.full((), count, dtype=torch.int64)
    position, *current = _enter(trips, list(state))
    return tuple(_leave(position, list(state), list(step(position.unsqueeze(0), *current))))


def doublings(length: Size) -> int | Tensor:
    """How often 1 must be doubled to reach `length`."""
    if isinstance(length, int):
        return max(length - 1, 0).bit_length()
    return torch.sum(power_of_two(torch.arange(48)) < length)


def power_of_two(exponent: Tensor) -> Tensor:
    return torch.pow(2.0, exponent.float()).round().long()


@torch.library.custom_op("truecast::repeat_enter", mutates_args=())
def _enter(trips: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(trips), *(tensor.clone() for tensor in state)]


@torch.library.custom_op("truecast::repeat_leave", mutates_args=())
def _leave(index: Tensor, initial: list[Tensor], stepped: list[Tensor]) -> list[Tensor]:
    raise RuntimeError("a loop marker can be traced, but not run")


_enter.register_fake(lambda trips, state: [t.new_empty(t.shape) for t in (trips, *state)])
_leave.register_fake(lambda index, initial, stepped: [t.new_empty(t.shape) for t in initial])


@translates(torch.ops.truecast.repeat_enter.default)
def _translate_enter(trips: ir.Value, state: Sequence[ir.Value]) -> Sequence[ir.Value]:
    return record("Enter", [trips, *state], 1 + len(state), _DOMAIN)


@translates(torch.ops.truecast.repeat_leave.default)
def _translate_leave(
    index: ir.Value, initial: Sequence[ir.Value], stepped: Sequence[ir.Value]
) -> Sequence[ir.Value]:
    return record("Leave", [index, *stepped], len(stepped), _DOMAIN)


def close_loops(model: ir.Model) -> None:
    """Turn each pair of markers into a Loop. Runs before inlining, so steps hold no subgraphs."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in list(graph):
            if node.domain == _DOMAIN and node.op_type == "Leave":
                _close(graph, node)
        graph.opset_imports.pop(_DOMAIN, None)


def _like(value: ir.Value, suffix: str) -> ir.Value:
    return ir.Value(name=f"{value.name}_{suffix}", type=value.type, shape=value.shape)


def _close(graph: ir.Graph, leave: ir.Node) -> None:
    index, *stepped = (value for value in leave.inputs if value is not None)
    enter = index.producer()
    assert enter is not None
    trips, *initial = (value for value in enter.inputs if value is not None)
    inside = {value: _like(value, "step") for value in enter.outputs}
    go_on = ir.val(f"{index.name}_go_on", ir.DataType.BOOL, [])
    inputs = [inside[index], go_on, *(inside[value] for value in enter.outputs[1:])]

    # The step is copied, since the tracer may reuse a size computed in it after the loop.
    nodes = []
    for node in graph[graph.index(enter) + 1 : graph.index(leave)]:
        if any(value in inside for value in node.inputs):
            inside.update({value: _like(value, "step") for value in node.outputs})
            copy = ir.Node(
                node.domain,
                node.op_type,
                [value and inside.get(value, value) for value in node.inputs],
                list(node.attributes.values()),
                outputs=[inside[value] for value in node.outputs],
                metadata_props=dict(node.metadata_props),
            )
            copy.meta.update(node.meta)
            nodes.append(copy)
    results = [
        ir.node("Identity", [inside.get(value, value)], outputs=[_like(like, "next")])
        for value, like in zip([go_on, *stepped], [go_on, *leave.outputs], strict=True)
    ]
    outputs = [node.outputs[0] for node in results]
    body = ir.Graph(inputs, outputs, nodes=[*nodes, *results], name=f"{leave.name}_body")

    always = ir.node("Constant", [], {"value": ir.tensor(True, dtype=ir.DataType.BOOL)})
    loop = ir.node(
        "Loop",
        [trips, always.outputs[0], *initial],
        {"body": body},
        num_outputs=len(initial),
        metadata_props=dict(leave.metadata_props),
    )
    loop.meta.update(leave.meta)
    ir.convenience.replace_nodes_and_values(
        graph, leave, [leave], [always, loop], leave.outputs, loop.outputs
    )
    ir.convenience.replace_all_uses_with(enter.outputs, [trips, *initial])
    graph.remove(enter, safe=True)
