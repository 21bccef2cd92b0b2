"""Where each module's output lies in an unoptimised graph."""

import ast
from dataclasses import dataclass

import onnx_ir as ir

from truecast.capture.frames import Place, is_model_file

_PREFIX = "model"  # the traced wrapper's name for the user's model


@dataclass(frozen=True)
class Tap:
    module: str
    position: int
    """Of the last node of the module's first call."""


def _modules(node: ir.Node) -> set[str]:
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return {each.removeprefix(f"{_PREFIX}.") for each in scopes if each.startswith(f"{_PREFIX}.")}


def nested_modules(graph: ir.Graph) -> set[str]:
    """Those that run in a loop or a branch, from which no output can be exposed."""
    nodes = (node for node in graph.all_nodes() if node.graph is not graph)
    return {module for node in nodes for module in _modules(node)}


def taps(graph: ir.Graph) -> list[Tap]:
    """In the order in which the modules finish, inner ones first."""
    ends: dict[str, int] = {}
    finished: set[str] = set()
    for position, node in enumerate(graph):
        if node.op_type != "Constant" and "pkg.torch.onnx.name_scopes" in node.metadata_props:
            running = _modules(node)
            finished |= ends.keys() - running
            ends |= dict.fromkeys(running - finished, position)
    found = (Tap(module, ends[module]) for module in ends.keys() - nested_modules(graph))
    return sorted(found, key=lambda tap: (tap.position, -len(tap.module), tap.module))


def with_tap(model: ir.Model, tap: Tap) -> ir.Model:
    """A copy whose one output is the module's. Only that value is kept from being fused away."""
    tapped = model.clone()
    tapped.graph.outputs[:] = [tapped.graph[tap.position].outputs[0]]
    return tapped


def places_between(graph: ir.Graph, start: int, stop: int) -> list[Place]:
    """The user's lines that these nodes came from."""
    places = []
    for node in list(graph)[start:stop]:
        lines = node.metadata_props.get("pkg.torch.onnx.stack_trace", "").splitlines()
        frames = [line.split('"') for line in lines if line.lstrip().startswith('File "')]
        own = [Place(file, int(rest.split()[2].strip(","))) for _, file, rest in frames]
        places += [place for place in own if is_model_file(place.filename)][-1:]
    return list(dict.fromkeys(places))
