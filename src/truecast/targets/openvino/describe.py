"""What an OpenVINO file holds."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openvino

from truecast.errors import UsageError
from truecast.spec import Array, Arrays, OutputSpec
from truecast.targets import TARGETS
from truecast.targets.description import Description, input_spec, weight_figures
from truecast.targets.ranges import METADATA_KEY, restore_axes

_KINDS = {"f": "float", "i": "int", "u": "uint", "bf": "bfloat"}
_NO_WORK = ("Constant", "Parameter", "Result")


def _dtype(kind: Any) -> str:
    name = kind.get_type_name().replace("boolean", "bool")
    return re.sub("^(bf|f|i|u)(?=[0-9])", lambda found: _KINDS[found[0]], name)


def _dims(port: Any) -> list[int | None]:
    shape = port.get_partial_shape()
    return (
        [dim.get_length() if dim.is_static else None for dim in shape]
        if shape.rank.is_static
        else []
    )


def _name(port: Any, fallback: str) -> str:
    return min(
        port.get_names(),
        key=lambda name: (not name.isidentifier(), len(name), name),
        default=fallback,
    )


def iterate_operations(model: Any) -> Iterator[Any]:
    """Yield the operations of `model` and of its subgraphs."""
    for operation in model.get_ordered_ops():
        yield operation
        for body in ("get_then_body", "get_else_body", "get_function"):
            if hasattr(operation, body) and (
                body != "get_function" or operation.get_type_name() != "If"
            ):
                yield from iterate_operations(getattr(operation, body)())


def describe(path: Path) -> Description:
    weights = path.with_suffix(".bin")
    if not weights.is_file() and b'type="Const"' in path.read_bytes():
        raise UsageError(f"{path} keeps its weights in {weights}, which is missing")
    model = openvino.Core().read_model(path)
    operations = list(iterate_operations(model))
    kinds = Counter(each.get_type_name() for each in operations)
    held = (each for each in operations if each.get_type_name() == "Constant")
    return Description(
        runtime="openvino",
        inputs=restore_axes(
            [
                input_spec(_name(port, f"input_{k}"), _dtype(port.get_element_type()), _dims(port))
                for k, port in enumerate(model.inputs)
            ],
            model.get_rt_info(METADATA_KEY).astype(str)
            if model.has_rt_info(METADATA_KEY)
            else None,
        ),
        outputs=[
            OutputSpec(
                name=_name(port, f"output_{k}"),
                dtype=_dtype(port.get_element_type()),
                shape=tuple(_dims(port)),
            )
            for k, port in enumerate(model.outputs)
        ],
        size_bytes=sum(file.stat().st_size for file in (path, weights) if file.is_file()),
        operators={kind: count for kind, count in kinds.most_common() if kind not in _NO_WORK},
        **weight_figures((_dtype(each.get_element_type()), list(each.shape)) for each in held),
    )


def _products(operation: Any) -> int:
    kind = operation.get_type_name()
    if not re.search("Convolution|MatMul|Attention", kind):
        return 0
    first, second = (list(operation.get_input_shape(k)) for k in range(2))
    size = math.prod(operation.get_output_shape(0))
    if kind == "MatMul":
        return int(size * first[-2 if operation.get_attributes()["transpose_a"] else -1])
    if "Attention" in kind:
        return int((math.prod(first) + size) * second[-2])
    taps = math.prod(second[2 if kind.startswith("Group") else 1 :])
    return int(taps * (math.prod(first) if "Backprop" in kind else size))


def multiply_adds(path: Path, inputs: Arrays) -> int | None:
    model = openvino.Core().read_model(path)
    if any(each.get_type_name() in ("If", "Loop", "TensorIterator") for each in model.get_ops()):
        return None
    model.reshape({k: list(each.shape) for k, each in enumerate(inputs)})
    return sum(map(_products, model.get_ops()))


def inner_tensors(path: Path, inputs: Arrays) -> dict[str, Array]:
    """Every tensor of floats that the main graph computes, in order."""
    model = openvino.Core().read_model(path)
    working = (each for each in model.get_ordered_ops() if each.get_type_name() not in _NO_WORK)
    ports = [
        port for each in working for port in each.outputs() if port.get_element_type().is_real()
    ]
    tapped = openvino.Model(ports, model.get_parameters())
    request = (
        openvino.Core()
        .compile_model(tapped, "CPU", dict(TARGETS["openvino"].options))
        .create_infer_request()
    )
    request.infer(list(inputs))
    names = (port.get_node().get_friendly_name() for port in ports)
    return {
        name: each.data.copy() for name, each in zip(names, request.output_tensors, strict=True)
    }
