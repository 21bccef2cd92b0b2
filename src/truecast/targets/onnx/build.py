"""ONNX files made from the exact one or from a draft."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
from onnxruntime import quantization

from truecast.checks.store import load_arrays
from truecast.errors import ExportError
from truecast.spec import Array
from truecast.targets import Recipe
from truecast.targets.onnx.files import needs_external_data, save
from truecast.targets.onnx.fill import ATTENTION_OPSET, Filler
from truecast.targets.onnx.halves import in_fp16
from truecast.targets.onnx.opset import raise_opset
from truecast.targets.onnx.weights import BLOCKS_OPSET, quantize_weights
from truecast.targets.runnable import with_companions


class _Samples:
    def __init__(self, names: list[str | None], files: tuple[Path, ...]) -> None:
        self._feeds: Iterator[dict[str | None, Array]] = (
            dict(zip(names, load_arrays(file), strict=True)) for file in files
        )

    def get_next(self) -> dict[str | None, Array] | None:
        return next(self._feeds, None)


def build(source: Path, destination: Path, recipe: Recipe) -> None:
    with TemporaryDirectory() as folder:
        save(_made(source, recipe, Path(folder) / "quantized.onnx"), destination)


def _made(source: Path, recipe: Recipe, scratch: Path) -> ir.Model:
    if recipe.plan:
        model = _filled(source, recipe.plan, recipe.keeps_opset)
    elif recipe.precision == "fp16":
        model = in_fp16(source, recipe.calibration)
    elif recipe.precision in ("w8", "w4"):
        model = ir.load(source)
        if recipe.precision == "w4" and recipe.keeps_opset and _opset(model) < BLOCKS_OPSET:
            raise ExportError(f"weights in 4 bits need opset {BLOCKS_OPSET}")
        quantize_weights(model, int(recipe.precision[1]))
    else:
        model = _by_stock_quantizer(source, scratch, recipe)
    return model


def _opset(model: ir.Model) -> int:
    return model.opset_imports[""]


def _filled(draft: Path, plan: Path, keeps_opset: bool) -> ir.Model:
    filler = Filler(draft, plan)
    attends = any(node.op_type == "Attention" for node in filler.model.graph.all_nodes())
    if attends and not keeps_opset and _opset(filler.model) < ATTENTION_OPSET:
        raise_opset(filler.model, ATTENTION_OPSET)
    return filler.filled()


def _by_stock_quantizer(source: Path, quantized: Path, recipe: Recipe) -> ir.Model:
    weight_bytes = sum(file.stat().st_size for file in with_companions(source))
    settings = {
        "per_channel": True,
        "reduce_range": recipe.weight_bits < 8,
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": needs_external_data(weight_bytes),
    }
    if recipe.precision == "int8-dynamic":
        quantization.quantize_dynamic(
            source,
            quantized,
            ["MatMul", "Gemm"],
            extra_options={"EnableSubgraph": True},
            **settings,
        )
    else:
        names = [value.name for value in ir.load(source).graph.inputs]
        quantization.quantize_static(
            source,
            quantized,
            _Samples(names, recipe.calibration),
            activation_type=quantization.QuantType.QUInt8,
            **settings,
        )
    return ir.load(quantized)
