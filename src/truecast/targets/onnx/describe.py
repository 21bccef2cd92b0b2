"""What an ONNX file holds."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime

from truecast.errors import UsageError
from truecast.spec import Array, Arrays, OutputSpec
from truecast.targets.description import Description, input_spec, weight_figures
from truecast.targets.onnx.external_data import find_external_data
from truecast.targets.onnx.files import save
from truecast.targets.onnx.runner import Runner
from truecast.targets.ranges import METADATA_KEY, restore_axes
from truecast.targets.runnable import Runnable

_WEIGHT_AT = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}


def _dims(value: ir.Value) -> list[Any]:
    return [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]


def _dtype(value: ir.Value) -> str:
    return (
        str(value.dtype.numpy())
        if isinstance(value.type, ir.TensorType) and value.dtype
        else "other"
    )


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in (*model.graphs(), *(function.graph for function in model.functions.values())):
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
        constants = (node.attributes.get("value") for node in graph if node.op_type == "Constant")
        yield from (each.value for each in constants if each is not None)


def _data_files(path: Path, model: onnx.ModelProto) -> set[Path]:
    files = set()
    for location, minimum_size in find_external_data(model).items():
        if not (file := path.parent / location).is_file():
            raise UsageError(f"{path} keeps its weights in {file}, which is missing")
        if file.stat().st_size < minimum_size:
            raise UsageError(f"{file}, with the weights of {path.name}, is cut short")
        files.add(file)
    return files


def describe(path: Path) -> Description:
    proto = onnx.load(path, load_external_data=False)
    model = ir.serde.deserialize_model(proto)
    graph, tensors = model.graph, list(_tensors(model))
    if not (graph.outputs and model.opset_imports):
        raise ValueError("it has no graph")
    nodes = list(graph.all_nodes())
    inputs = [each for each in graph.inputs if each.name not in graph.initializers]
    return Description(
        runtime="onnxruntime",
        inputs=restore_axes(
            [input_spec(str(each.name), _dtype(each), _dims(each)) for each in inputs],
            model.metadata_props.get(METADATA_KEY),
        ),
        outputs=[
            OutputSpec(
                name=str(v.name),
                dtype=_dtype(v),
                shape=tuple(n if isinstance(n, int) else None for n in _dims(v)),
            )
            for v in graph.outputs
        ],
        size_bytes=sum(file.stat().st_size for file in {path, *_data_files(path, proto)}),
        opset=model.opset_imports.get(""),
        operators=dict(Counter(node.op_type for node in nodes).most_common()),
        custom_nodes=Counter(f"{node.domain}::{node.op_type}" for node in nodes if node.domain),
        **weight_figures((str(each.dtype.numpy()), each.shape.numpy()) for each in tensors),
    )


def _products(kind: str, inputs: list[list[int]], output: list[int]) -> int:
    if kind in _WEIGHT_AT:
        return math.prod(output) * math.prod(inputs[_WEIGHT_AT[kind]][1:])
    if kind == "ConvTranspose":
        return math.prod(inputs[0]) * math.prod(inputs[1][1:])
    if kind == "Gemm":
        return math.prod(inputs[0]) * output[-1]
    if kind == "Attention":
        return (math.prod(inputs[0]) + math.prod(output)) * inputs[1][-2]
    return math.prod(output) * inputs[0][-1] if "MatMul" in kind else 0


def multiply_adds(path: Path, inputs: Arrays) -> int:
    """From the shapes of a real run, so that branches and loops count as they are taken."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.add_session_config_entry("session.disable_prepacking", "1")
    with TemporaryDirectory() as folder:
        runner = Runner(Runnable(path=path), Path(folder) / "profile", settings)
        runner(inputs)
        events = json.loads(Path(runner.session.end_profiling()).read_bytes())
    total = 0
    for found in (each["args"] for each in events if each["cat"] == "Node"):
        given, made = (
            [min(s.values()) for s in found[f"{side}_type_shape"]] for side in ("input", "output")
        )
        total += _products(found["op_name"], given, made[0]) if made else 0
    return total


def inner_tensors(path: Path, inputs: Arrays) -> dict[str, Array]:
    """Every tensor that the main graph computes, in order."""
    model = ir.load(path)
    made = (value for node in model.graph if node.op_type != "Constant" for value in node.outputs)
    model.graph.outputs[:] = [each for each in made if each.name]
    with TemporaryDirectory() as folder:
        save(model, tapped := Path(folder) / "tapped.onnx")
        outputs = Runner(Runnable(path=tapped))(inputs)
    return dict(zip((str(each.name) for each in model.graph.outputs), outputs, strict=True))
