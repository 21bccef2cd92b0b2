"""OpenVINO files, read from the exact ONNX file or a draft, so that they share its repairs."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
import openvino
from onnx_ir.passes.common import InlinePass

from truecast.checks.store import load_arrays
from truecast.targets import Recipe
from truecast.targets.onnx.editing import is_stable_sort, rename_clashes, standard_nodes
from truecast.targets.onnx.files import save
from truecast.targets.openvino.fill import OpenVinoFiller
from truecast.targets.openvino.saturation import narrow_signed_operands
from truecast.targets.openvino.sequence_lengths import expand_sequence_lengths
from truecast.targets.openvino.size_tables import tabulate_sizes


def _has_attention(model: openvino.Model) -> bool:
    kinds = {operation.get_type_name() for operation in model.get_ops()}
    return "ScaledDotProductAttention" in kinds or {"Softmax", "MatMul", "MVN"} <= kinds


def _quantized(model: openvino.Model, recipe: Recipe) -> openvino.Model:
    import nncf  # slow to import, and needed only here

    fix = nncf.OverflowFix.ENABLE if recipe.weight_bits < 8 else nncf.OverflowFix.FIRST_LAYER
    return nncf.quantize(
        model,
        nncf.Dataset(recipe.calibration, load_arrays),
        subset_size=len(recipe.calibration),
        model_type=nncf.ModelType.TRANSFORMER if _has_attention(model) else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
    )


def _compressed(model: openvino.Model, precision: str) -> openvino.Model:
    import nncf

    if precision == "w8":
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    odd_layers = nncf.AdvancedCompressionParameters(
        group_size_fallback_mode=nncf.GroupSizeFallbackMode.IGNORE
    )
    mode = nncf.CompressWeightsMode.INT4_ASYM
    return nncf.compress_weights(model, mode=mode, group_size=32, advanced_parameters=odd_layers)


def _find_stable_sort_outputs(model: ir.Model) -> set[str | None]:
    nodes = (node for node in standard_nodes(model) if is_stable_sort(node))
    return {value.name for node in nodes for value in node.outputs}


def _mark_stable_sorts(model: openvino.Model, tensor_names: set[str | None]) -> None:
    """ONNX's TopK is stable, but OpenVINO's is only on request, and then takes quadratic time."""
    for operation in model.get_ops():
        kind = operation.get_type_name()
        if kind == "If":
            _mark_stable_sorts(operation.get_then_body(), tensor_names)
            _mark_stable_sorts(operation.get_else_body(), tensor_names)
        elif kind == "Loop":
            _mark_stable_sorts(operation.get_function(), tensor_names)
        elif kind == "TopK" and any(
            port.get_names() & tensor_names for port in operation.outputs()
        ):
            operation.set_attribute("stable", True)


def build(source: Path, destination: Path, recipe: Recipe) -> None:
    with TemporaryDirectory() as folder:
        model = OpenVinoFiller(source, recipe.plan).filled() if recipe.plan else ir.load(source)
        needs_saving = bool(recipe.plan or model.functions)
        if needs_saving:
            InlinePass()(model)
        needs_saving |= tabulate_sizes(model)
        needs_saving |= expand_sequence_lengths(model)
        if needs_saving:
            rename_clashes(model.graph)
            save(model, source := Path(folder) / "filled.onnx")
        stable_sort_outputs = _find_stable_sort_outputs(model)
        del model
        _convert(source, destination, recipe, stable_sort_outputs)


def _convert(
    source: Path, destination: Path, recipe: Recipe, stable_sort_outputs: set[str | None]
) -> None:
    model = openvino.convert_model(source)
    if stable_sort_outputs:
        _mark_stable_sorts(model, stable_sort_outputs)
    if recipe.precision == "int8" and not recipe.plan:
        model = _quantized(model, recipe)
    elif recipe.precision in ("w8", "w4"):
        model = _compressed(model, recipe.precision)
    notes = model.get_rt_info()
    for key in list(notes.keys()):  # the converters' settings, which may name local paths
        del notes[key]
    if recipe.weight_bits < 8:
        if recipe.precision == "int8":
            narrow_signed_operands(model)
        # Or only a CPU with VNNI would quantize the activations that meet compressed weights.
        model.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    openvino.save_model(model, destination, compress_to_fp16=recipe.precision in ("fp16", "bf16"))
