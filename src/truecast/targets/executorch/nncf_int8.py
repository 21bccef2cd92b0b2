"""A program in int8 by NNCF, for the OpenVINO back end."""

from functools import partial
from typing import Any
from unittest.mock import patch

import nncf
import torch
from executorch.backends.openvino.quantizer.quantizer import OpenVINOQuantizer, QuantizationMode
from nncf.experimental.quantization.algorithms.range_estimator import algorithm as range_estimator
from nncf.experimental.torch.fx import quantize_pt2e
from torch.export import ExportedProgram

from truecast.targets import Recipe
from truecast.targets.executorch.lowering import load_tensors
from truecast.targets.executorch.saturation import narrow_signed_operands
from truecast.targets.programs import exported


class _OfFloatsOnly(OpenVINOQuantizer):  # type: ignore[misc]
    """NNCF takes every edge for a float tensor, even a size or a token id."""

    def get_nncf_quantization_setup(self, model: Any, nncf_graph: Any) -> Any:
        setup = super().get_nncf_quantization_setup(model, nncf_graph)
        nodes = {node.name: node for node in model.graph.nodes}
        for number, point in list(setup.quantization_points.items()):
            if point.is_weight_quantization_point():
                continue
            node, port = (
                nodes[point.insertion_point.target_node_name],
                point.insertion_point.input_port_id,
            )
            value = (node if port is None else node.all_input_nodes[port]).meta.get("val")
            if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
                setup.discard(number)
        return setup


def quantized(program: ExportedProgram, recipe: Recipe) -> ExportedProgram:
    attends = any("attention" in str(node.target) for node in program.graph.nodes)
    mode = QuantizationMode.INT8_TRANSFORMER if attends else QuantizationMode.INT8_SYM
    # `quantize_pt2e` has no parameter for it, and weights must be final before bias correction.
    fix = nncf.OverflowFix.ENABLE if recipe.weight_bits < 8 else nncf.OverflowFix.FIRST_LAYER
    algorithm = partial(range_estimator.MinMaxQuantization, overflow_fix=fix)
    with patch.object(range_estimator, "MinMaxQuantization", algorithm):
        module = quantize_pt2e(
            program.module(check_guards=False),
            _OfFloatsOnly(mode=mode),
            nncf.Dataset(recipe.calibration, load_tensors),
            subset_size=len(recipe.calibration),
            smooth_quant=attends,
            fold_quantize=False,  # OpenVINO finds int8 weights by their quantize nodes
        )
    if recipe.weight_bits < 8:
        narrow_signed_operands(module)
    return exported(module, recipe.inputs, recipe.usual_sizes)
