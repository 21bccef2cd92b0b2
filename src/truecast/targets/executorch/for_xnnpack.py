"""A `.pte` for XNNPACK."""

from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from truecast.settings import EXACT
from truecast.targets import Details, Recipe
from truecast.targets.executorch.lowering import load_tensors, write
from truecast.targets.programs import exported


def _quantized(program: ExportedProgram, recipe: Recipe) -> ExportedProgram:
    is_dynamic = recipe.precision == "int8-dynamic"
    config = xnnpack_quantizer.get_symmetric_quantization_config(True, is_dynamic=is_dynamic)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    observed = prepare_pt2e(program.module(check_guards=False), quantizer)
    with torch.no_grad():
        for sample in (
            [program.example_inputs[0]] if is_dynamic else map(load_tensors, recipe.calibration)
        ):
            observed(*sample)
    return exported(convert_pt2e(observed), recipe.inputs, recipe.usual_sizes)


def build(source: Path, destination: Path, recipe: Recipe) -> Details:
    program = torch.export.load(source)
    program = program if recipe.precision == EXACT else _quantized(program, recipe)
    return write(program, XnnpackPartitioner(), destination)
