"""An ONNX model in fp16, but for the nodes whose values would overflow it."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxruntime.transformers import float16

from truecast.checks.store import load_arrays
from truecast.targets.onnx.files import save
from truecast.targets.onnx.runner import Runner
from truecast.targets.runnable import Runnable

_SAFE = 65504 / 4  # with room for data that was not seen


def _peaks(source: Path, samples: Sequence[Path], scratch: Path) -> dict[str | None, float]:
    model = ir.load(source)
    graph = model.graph
    made = [value for node in graph for value in node.outputs]
    values = [each for each in (*graph.inputs, *made) if each.dtype == ir.DataType.FLOAT]
    graph.outputs.clear()
    for value in values:
        size = ir.node("Abs", [value])
        graph.extend([size, peak := ir.node("ReduceMax", size.outputs, {"keepdims": 0})])
        peak.outputs[0].dtype, peak.outputs[0].shape = ir.DataType.FLOAT, ir.Shape([])
        graph.outputs.append(peak.outputs[0])
    save(model, scratch)
    runner = Runner(Runnable(path=scratch))
    found = np.zeros(len(values))
    for sample in samples if values else ():
        found = np.fmax(found, np.array(runner(load_arrays(sample))))
    peaks = dict(zip((each.name for each in values), found.tolist(), strict=True))
    for name, value in graph.initializers.items():
        if value.dtype == ir.DataType.FLOAT and value.const_value is not None:
            peaks[name] = np.abs(value.const_value.numpy()).max(initial=0)
    return peaks


def _casts(node: ir.Node, to: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == to


def in_fp16(source: Path, samples: Sequence[Path]) -> ir.Model:
    """Inputs and outputs stay in fp32."""
    with TemporaryDirectory() as folder:
        peaks = _peaks(source, samples, Path(folder) / "peaks.onnx")
    model = onnx.load(source)
    wide = [
        node.name
        for node in model.graph.node
        if node.domain or any(peaks.get(name, 0) > _SAFE for name in (*node.input, *node.output))
    ]
    halved: ir.Model = ir.from_proto(
        float16.convert_float_to_float16(
            model, keep_io_types=True, disable_shape_infer=True, node_block_list=wide
        )
    )
    for node in halved.graph:  # between two nodes in fp32, it casts down and up again
        if _casts(node, ir.DataType.FLOAT) and node.inputs[0]:
            down = node.inputs[0].producer()
            if down and _casts(down, ir.DataType.FLOAT16):
                node.replace_input_with(0, down.inputs[0])
    halved.graph.sort()
    RemoveUnusedNodesPass()(halved)
    return halved
