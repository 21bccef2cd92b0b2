"""A `.pte` that holds OpenVINO's compiled blobs."""

from pathlib import Path

import openvino
import torch
from executorch.backends.openvino.partitioner import OpenvinoPartitioner
from executorch.exir.backend.backend_details import CompileSpec

from truecast.extras import version_of
from truecast.targets import Details, Recipe
from truecast.targets.executorch.lowering import write
from truecast.targets.hardware import CPU


def build(source: Path, destination: Path, recipe: Recipe) -> Details:
    program, device = torch.export.load(source), recipe.device.upper()
    if recipe.precision == "int8":
        from truecast.targets.executorch.nncf_int8 import quantized  # NNCF is slow to import

        program = quantized(program, recipe)
    is_half = recipe.precision == "fp16" or (recipe.precision == "int8" and recipe.device != CPU)
    wishes = {"device": device, "inference_precision": "f16" if is_half else "f32"}
    partitioner = OpenvinoPartitioner([CompileSpec(k, v.encode()) for k, v in wishes.items()])
    hardware = openvino.Core().get_property(device, "FULL_DEVICE_NAME").strip()
    tied_to = {"device": device, "hardware": hardware, "openvino": version_of("openvino")}
    return write(program, partitioner, destination) | {"tied_to": tied_to}
