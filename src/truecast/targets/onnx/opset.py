"""A graph at exactly the opset that was asked for, or an error that names the obstacle."""

import functools

import onnx
import onnx_ir as ir

from truecast.errors import ExportError, UsageError
from truecast.targets.onnx.downgrades import DOWNGRADES
from truecast.targets.onnx.editing import Replacement, set_inputs, standard_nodes
from truecast.targets.onnx.origin import Origin

LOWEST_OPSET = 13
NATIVE_OPSET = 18
"""The opset that the translations are written in."""
HIGHEST_OPSET = 28
"""The newest that ONNX Runtime loads."""

_GRID_SAMPLE_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def check_opset(opset: int) -> None:
    if not LOWEST_OPSET <= opset <= HIGHEST_OPSET:
        raise UsageError(f"the opset must be from {LOWEST_OPSET} to {HIGHEST_OPSET}, not {opset}")


def raise_opset(model: ir.Model, opset: int) -> None:
    """Since opset 18, only DFT and GridSample have changed what an existing node means."""
    for node in standard_nodes(model) if opset >= 20 else ():
        if node.op_type == "DFT" and "axis" in node.attributes:
            new = Replacement(node)
            axis = new.constant(node.attributes.pop("axis").as_int())
            new.insert_before()
            set_inputs(node, [*[*node.inputs, None][:2], axis])
        elif node.op_type == "GridSample":
            mode = node.attributes.get_string("mode", "linear")
            node.attributes["mode"] = ir.AttrString("mode", _GRID_SAMPLE_MODES.get(mode, mode))
    _declare(model, opset)


def lower_opset(model: ir.Model, opset: int) -> None:
    """Step down one opset at a time, then check that every node is valid in the last."""
    source = model.opset_imports.get("", opset)
    for version in range(source, opset, -1):
        for node in standard_nodes(model):
            if downgrade := DOWNGRADES.get((node.op_type, version)):
                downgrade(node)
    needs = {node: _lowest_opset(node, opset, source) for node in standard_nodes(model)}
    if max(needs.values(), default=opset) > opset:
        node = max(needs, key=needs.__getitem__)
        raise ExportError(
            f"the operator {node.op_type}{Origin.of_node(node)} cannot be written in opset "
            f"{opset}; the lowest opset that works is {needs[node]}"
        )
    for node in needs:
        schema = schema_of(node.op_type, opset)
        for name in [name for name in node.attributes if schema and name not in schema.attributes]:
            del node.attributes[name]
    _declare(model, opset)


@functools.cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def _declare(model: ir.Model, opset: int) -> None:
    for holder in (model, *model.functions.values()):
        holder.opset_imports[""] = opset  # type: ignore[attr-defined]
    for node in standard_nodes(model):
        node.version = opset


def _lowest_opset(node: ir.Node, opset: int, source: int) -> int:
    candidates = range(opset, HIGHEST_OPSET + 1)
    return next((version for version in candidates if _fits(node, version, source)), opset)


def _fits(node: ir.Node, opset: int, source: int) -> bool:
    """Whether the operator exists in `opset` with all the options that the node departs from."""
    schema, original = schema_of(node.op_type, opset), schema_of(node.op_type, source)
    if schema is None or len(node.inputs) > schema.max_input:
        return False
    if node.op_type == "GridSample" and opset < 20:
        shapes = [value.shape for value in (*node.inputs, *node.outputs) if value is not None]
        return all(shape is None or len(shape) == 4 for shape in shapes)
    if node.op_type == "RoiAlign" and opset < 16:
        return node.attributes.get_string("coordinate_transformation_mode") == "output_half_pixel"
    if node.op_type.startswith("Scatter") and opset < 18:
        reductions = ("none", "add", "mul") if opset >= 16 else ("none",)
        return node.attributes.get_string("reduction", "none") in reductions
    return all(
        name in schema.attributes or _is_default(attribute, original)
        for name, attribute in node.attributes.items()
    )


def _is_default(attribute: ir.Attr, schema: onnx.defs.OpSchema | None) -> bool:
    declared = schema.attributes.get(attribute.name) if schema else None
    if declared is None or not declared.default_value.type:
        return False
    return bool(ir.serde.deserialize_attribute(declared.default_value).value == attribute.value)
