"""Casts around the nodes for which ONNX Runtime's CPU provider has no kernel at their type."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir

from truecast.spec import Repair
from truecast.targets.onnx.editing import Replacement, standard_nodes
from truecast.targets.onnx.kernel_table import stored, tensor_types
from truecast.targets.onnx.opset import schema_of
from truecast.targets.onnx.origin import Origin

_Type = ir.DataType
_WIDE = (_Type.INT64, _Type.DOUBLE, _Type.FLOAT)

_SUBSTITUTES = {
    _Type.BOOL: (_Type.INT32, *_WIDE),
    _Type.UINT8: (_Type.INT32, *_WIDE),
    _Type.INT8: (_Type.INT32, *_WIDE),
    _Type.UINT16: (_Type.INT32, *_WIDE),
    _Type.INT16: (_Type.INT32, *_WIDE),
    _Type.UINT32: _WIDE,
    _Type.INT32: _WIDE,
    _Type.UINT64: _WIDE,
    _Type.INT64: _WIDE,
    _Type.BFLOAT16: (_Type.FLOAT,),
    _Type.DOUBLE: (_Type.FLOAT,),
}
"""The most faithful first. float16 is absent, since ONNX Runtime adds those casts by itself."""

_REGISTERED_BUT_MISSING = {"LSTM": _Type.DOUBLE, "GRU": _Type.DOUBLE}
_ANY_TYPE = {"Cast", "CastLike", "Constant", "ConstantOfShape", "If", "Loop", "Scan", "Identity"}


def cast_to_kernels(model: ir.Model, opset: int) -> list[Repair]:
    repairs: dict[Repair, None] = {}
    for node in standard_nodes(model):
        schema = schema_of(node.op_type, opset)
        if schema is None or "Sequence" in node.op_type:
            continue
        _infer_types(node, schema)
        if node.op_type in _ANY_TYPE:
            continue
        for variable, supported in _supported_types(node.op_type, opset).items():
            for old, new in _cast_variable(node, schema, variable, supported):
                detail = (
                    f"{node.op_type}: computed in {new.numpy()}, "
                    f"since ONNX Runtime has no {old.numpy()} kernel"
                )
                where = Origin.of_node(node).where
                repairs[Repair(kind="operator", detail=detail, where=where)] = None
    return list(repairs)


def _named(names: Iterable[str]) -> set[ir.DataType]:
    return {ir.DataType[name] for name in map(str.upper, names) if name in _Type.__members__}


def _parse(names: Iterable[str]) -> set[ir.DataType]:
    return _named(tensor_types(list(names)))


@functools.cache
def _supported_types(op_type: str, opset: int) -> dict[str, set[ir.DataType]]:
    """For each type variable of the inputs, what both the standard and the runtime take."""
    schema = schema_of(op_type, opset)
    assert schema is not None
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    kernels = [
        types for op, first, last, types in stored() if op == op_type and first <= opset <= last
    ]
    supported = {}
    for variable in dict.fromkeys(formal.type_str for formal in schema.inputs):
        types = _parse(allowed.get(variable, [variable]))
        implemented = _named(name for kernel in kernels for name in kernel.get(variable, ()))
        if not kernels and _Type.FLOAT in types:
            implemented = {_Type.FLOAT}  # It is expanded into operators that may take no other.
        supported[variable] = (types & implemented or types) - {
            _REGISTERED_BUT_MISSING.get(op_type)
        }
    return supported


def _positions(
    values: Sequence[ir.Value | None],
    formals: Sequence[onnx.defs.OpSchema.FormalParameter],
    variable: str,
) -> Iterator[tuple[int, ir.Value]]:
    for index, value in enumerate(values):
        if value is not None and formals[min(index, len(formals) - 1)].type_str == variable:
            yield index, value


def _infer_types(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    """Fill in the element types that shape inference gave up on."""
    for index, output in enumerate(node.outputs):
        if output.type is not None:
            continue
        formal = schema.outputs[min(index, len(schema.outputs) - 1)]
        if node.op_type == "Cast":
            dtypes = {_Type(node.attributes["to"].as_int())}
        elif node.op_type in ("Constant", "ConstantOfShape") and "value" in node.attributes:
            dtypes = {node.attributes["value"].as_tensor().dtype}
        elif node.op_type == "Identity" and node.inputs[0] is not None:
            output.type = node.inputs[0].type
            continue
        elif node.op_type in _ANY_TYPE - {"CastLike"}:
            continue
        else:
            alike = _positions(node.inputs, schema.inputs, formal.type_str)
            dtypes = {value.dtype for _, value in alike if value.dtype is not None}
        dtypes = dtypes or _parse(formal.types)
        if len(dtypes) == 1:
            output.dtype = dtypes.pop()


def _cast_variable(
    node: ir.Node, schema: onnx.defs.OpSchema, variable: str, supported: set[ir.DataType]
) -> Iterator[tuple[ir.DataType, ir.DataType]]:
    """Give the variable's inputs one type that runs. Yields the exchange, if one was needed."""
    inputs = list(_positions(node.inputs, schema.inputs, variable))
    outputs = [value for _, value in _positions(node.outputs, schema.outputs, variable)]
    dtypes = [value.dtype for value in (*outputs, *(value for _, value in inputs))]
    dtype = next((dtype for dtype in dtypes if dtype is not None), None)
    if dtype is None or not supported:
        return
    chosen = next((t for t in (dtype, *_SUBSTITUTES.get(dtype, ())) if t in supported), dtype)
    before = Replacement(node)
    for index, value in inputs:
        if value.dtype not in (None, chosen) or chosen != dtype:
            cast = before.Cast(value, to=chosen)
            cast.dtype, cast.shape = chosen, value.shape
            node.replace_input_with(index, cast)
    before.insert_before()
    if chosen != dtype:
        for output in outputs:
            _cast_back(node, output, chosen, dtype)
        yield dtype, chosen


def _cast_back(node: ir.Node, output: ir.Value, computed: ir.DataType, dtype: ir.DataType) -> None:
    after = Replacement(node)
    cast = after.Cast(None, to=dtype)
    cast.dtype, cast.shape = dtype, output.shape
    output.replace_all_uses_with(cast, replace_graph_outputs=True)
    after.nodes[0].replace_input_with(0, output)
    output.type = ir.TensorType(computed)
    cast.name, output.name = output.name, f"{output.name}_{computed.short_name()}"
    node.append(after.nodes)
