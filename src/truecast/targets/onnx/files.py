"""Writing ONNX files that hold nothing private."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

_LARGEST_SINGLE_FILE = 2**31 - 2**26  # protobuf's limit, less room for the graph
_FUNCTIONS_IR_VERSION = 8
_OVERLOADS_IR_VERSION = 10
_IR_VERSION_BY_DTYPE = {
    onnx.TensorProto.DataType.Value(name): version
    for version, names in {
        9: ("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"),
        10: ("INT4", "UINT4"),
        11: ("FLOAT4E2M1",),
        12: ("FLOAT8E8M0",),
        13: ("INT2", "UINT2"),
        14: ("FLOAT6E2M3", "FLOAT6E3M2"),
    }.items()
    for name in names
}


def needs_external_data(weight_bytes: int) -> bool:
    return weight_bytes > _LARGEST_SINGLE_FILE


def _list_graphs(model: ir.Model) -> list[ir.Graph]:
    functions = [function.graph for function in model.functions.values()]
    return [*model.graphs(), *functions, *(g for each in functions for g in each.subgraphs())]


def _list_values(graph: ir.Graph) -> list[ir.Value]:
    outputs = (value for node in graph for value in node.outputs)
    return [*graph.inputs, *graph.initializers.values(), *outputs]


def _iterate_required_ir_versions(model: ir.Model) -> Iterator[int]:
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    yield onnx.helper.find_min_ir_version_for([opset])
    for function in model.functions.values():
        yield _OVERLOADS_IR_VERSION if function.overload else _FUNCTIONS_IR_VERSION
    for value in (value for graph in _list_graphs(model) for value in _list_values(graph)):
        tensor = ir.convenience.get_const_tensor(value)
        yield _IR_VERSION_BY_DTYPE.get((value if tensor is None else tensor).dtype or 0, 0)


def _strip(model: ir.Model) -> None:
    """The exporter's notes hold stack traces, with local paths and the model's source."""
    model.metadata_props.clear()
    for graph in _list_graphs(model):
        for holder in (graph, *graph, *_list_values(graph)):
            holder.metadata_props.clear()
            holder.doc_string = None


def save(model: ir.Model, path: Path) -> None:
    _strip(model)
    # A runtime that is limited to an opset also rejects a newer file format.
    model.ir_version = max(_iterate_required_ir_versions(model))
    model.producer_name, model.producer_version = "truecast", None
    weights = (value.const_value for value in model.graph.initializers.values())
    is_large = needs_external_data(sum(tensor.nbytes for tensor in weights if tensor is not None))
    if not is_large:  # or it would point at the file that it was read from
        ir.external_data.load_to_model(model)
    ir.save(model, path, external_data=f"{path.name}.data" if is_large else None)
