"""A translated graph, optimised and brought to the opset that was asked for."""

import onnx_ir as ir

from truecast.quiet import quiet
from truecast.spec import Repair
from truecast.targets.onnx.kernels import cast_to_kernels
from truecast.targets.onnx.opset import check_opset, lower_opset, raise_opset
from truecast.targets.onnx.simplify import simplify, tidy


def finish(model: ir.Model, opset: int) -> list[Repair]:
    """Works in place, on subgraphs too."""
    check_opset(opset)
    with quiet():
        simplify(model)
        if opset > model.opset_imports.get("", opset):
            raise_opset(model, opset)
        lower_opset(model, opset)
        repairs = cast_to_kernels(model, opset)
        tidy(model)
    return repairs
