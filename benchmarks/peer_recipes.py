"""The usual recipes, each from a default `torch.onnx.export`, as their makers document them."""

from functools import partial

import nncf
import openvino
import torch
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

from truecast.parameters import signature_of
from truecast.targets.hardware import Hardware

CALIBRATION_SAMPLES = 100


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def recipes(workload, batches, folder):
    """For each file's name, the function that writes it. Sizes are fixed if they can be."""
    model, example = workload.model, batches[0]
    names = list(signature_of(model.forward).parameters)[: len(example)]
    batches = batches[: -(-CALIBRATION_SAMPLES // len(example[0]))]
    feeds = [{n: x.numpy() for n, x in zip(names, batch, strict=True)} for batch in batches]
    has_attention = any("Attention" in type(module).__name__ for module in model.modules())
    settings = {"per_channel": True, "reduce_range": Hardware.here().int8_saturates}
    exact = folder / "ORT fp32.onnx"
    save = partial(openvino.save_model, compress_to_fp16=False)

    def export(path):
        free = {name: workload.dynamic.get(name) for name in names} if workload.dynamic else None
        torch.onnx.export(model, example, path, input_names=names, dynamic_shapes=free)

    def from_module(path):
        shapes = [
            [-1 if k in workload.dynamic.get(name, ()) else n for k, n in enumerate(x.shape)]
            for name, x in zip(names, example, strict=True)
        ]
        save(openvino.convert_model(model, example_input=example, input=shapes), path)

    def static(path):
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            exact, path, _Reader(feeds), activation_type=unsigned, **settings
        )

    def dynamic(path, source=exact):
        quantization.quantize_dynamic(source, path, ["MatMul", "Gemm"], **settings)

    def fused_dynamic(path):
        fused = folder / "fused.tmp"
        optimizer.optimize_model(str(exact), opt_level=0).save_model_to_file(str(fused))
        floats = {"DefaultTensorType": 1}
        quantization.quantize_dynamic(
            fused, path, ["MatMul", "Gemm", "Attention"], extra_options=floats, **settings
        )

    def by_nncf(path):
        kind = nncf.ModelType.TRANSFORMER if has_attention else None
        data = nncf.Dataset(feeds)
        save(nncf.quantize(openvino.convert_model(exact), data, model_type=kind), path)

    found = {
        exact.name: export,
        "OpenVINO fp32.xml": lambda path: save(openvino.convert_model(exact), path),
        "OpenVINO fp32, from the module.xml": from_module,
        "ORT static int8.onnx": static,
        "ORT dynamic int8.onnx": dynamic,
        "NNCF int8.xml": by_nncf,
    }
    if has_attention:
        found["ORT fused dynamic int8.onnx"] = fused_dynamic
    return found
