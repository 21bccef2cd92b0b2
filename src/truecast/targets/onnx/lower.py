"""A capture as one ONNX model, with the inputs and outputs that the manifest promises."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from torch.export import ExportedProgram

from truecast.capture.program import Capture, Path
from truecast.spec import Axis, InputSpec, OutputSpec, Repair
from truecast.targets.onnx.editing import rename_clashes
from truecast.targets.onnx.emit import Emitter
from truecast.targets.onnx.join import Joiner, marker_translations
from truecast.targets.onnx.plugins import Bodies
from truecast.targets.onnx.stand_ins import STAND_INS
from truecast.targets.onnx.translate import translate
from truecast.targets.plan import DRAFT_DOMAIN


@contextmanager
def _room_to_recurse(frames: int) -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _dimensions(spec: InputSpec) -> ir.Shape:
    return ir.Shape([dim.name if isinstance(dim, Axis) else dim for dim in spec.shape])


def lower(
    capture: Capture,
    inputs: Sequence[InputSpec],
    output_count: int,
    opset: int,
    bodies: Bodies,
    drafts: Mapping[Path, ExportedProgram] | None = None,
    precise: bool = False,
) -> tuple[ir.Model, list[Repair]]:
    """Not yet optimised or named, and with the exporter's notes on each node.

    `drafts` are lowered in the place of the paths' own programs.
    """
    repairs: list[Repair] = []
    models: dict[Path, ir.Model] = {}
    for path in capture.paths:
        program = drafts[path] if drafts else path.program
        extra = marker_translations(path) | (STAND_INS if drafts else {})
        extra |= bodies.translations(path.plugin_calls)
        models[path], made = translate(program, opset, extra, precise)
        repairs += made
    if capture.has_one_graph:
        model = models[capture.paths[0]]
        del model.graph.outputs[output_count:]
    else:
        model = _joined(capture, models, inputs, output_count)
    model.opset_imports.update({DRAFT_DOMAIN: 1} if drafts else {})
    bodies.declare_domains(model)
    return model, repairs


def _joined(
    capture: Capture, models: dict[Path, ir.Model], inputs: Sequence[InputSpec], output_count: int
) -> ir.Model:
    first = models[capture.paths[0]]
    values = [
        ir.Value(name=spec.name, type=like.type, shape=_dimensions(spec))
        for spec, like in zip(inputs, first.graph.inputs, strict=True)
    ]
    with _room_to_recurse(8 * max(len(each.graph) for each in models.values())):
        joined = Joiner(inputs, output_count, lambda path: models[path].graph).join(capture.root)
        graph = Emitter(joined, values).graph({"": first.opset_imports[""]})
    model = ir.Model(graph, ir_version=first.ir_version)
    NameFixPass()(model)
    return model


def name_interface(
    model: ir.Model, inputs: Sequence[InputSpec], outputs: Sequence[OutputSpec]
) -> None:
    graph = model.graph
    for position, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:position]:
            graph.append(copy := ir.node("Identity", [value]))
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[position] = copy.outputs[0]
    symbols: dict[str, Any] = {}
    for spec, value in zip(inputs, graph.inputs, strict=True):
        symbols.update(zip(map(str, value.shape or ()), _dimensions(spec), strict=True))
        value.name, value.shape = spec.name, _dimensions(spec)
    for output, value in zip(outputs, graph.outputs, strict=True):
        value.name = output.name
        if value.shape is None:  # ONNX wants a rank even where it varies
            value.shape = ir.Shape([None] * len(output.shape))
    for each in model.graphs():
        for value in (value for node in each for value in node.outputs if value.shape is not None):
            dims = (d if isinstance(d, int) else symbols.get(str(d), d) for d in value.shape or ())
            value.shape = ir.Shape(dims)
    rename_clashes(graph)
