"""Functions through the rewrites, `translate` and `finish` alone, and into ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch.utils import _pytree as pytree

from truecast.capture.rewrites import REWRITES, patched_functions
from truecast.targets.onnx.finish import finish
from truecast.targets.onnx.translate import DEFAULT_OPSET, translate

TOLERANCE = 1e-4


class _Rewriting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        rewrite = REWRITES.get(function, lambda *args, **kwargs: NotImplemented)
        result = rewrite(*args, **kwargs or {})
        return function(*args, **kwargs or {}) if result is NotImplemented else result


class _Traced(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        with _Rewriting():
            return self.function(*inputs)


@dataclass
class Exported:
    proto: onnx.ModelProto
    repairs: list

    @property
    def op_types(self):
        return [node.op_type for node in ir.from_proto(self.proto).graph.all_nodes()]

    def __call__(self, *inputs):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(self.proto.SerializeToString(), options)
        names = [value.name for value in session.get_inputs()]
        return session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})


def trace(function, *inputs):
    """Every axis whose size differs between the inputs is free."""
    free = tuple(
        {
            axis: torch.export.Dim.DYNAMIC
            for axis in range(tensors[0].ndim)
            if len({tensor.shape[axis] for tensor in tensors}) > 1
        }
        for tensors in zip(*inputs, strict=True)
    )
    with (
        torch.no_grad(),
        torch.fx.experimental._config.patch(backed_size_oblivious=True),
        patched_functions(lambda detail: None),
    ):
        return torch.export.export(_Traced(function), inputs[0], dynamic_shapes=(free,))


def export(function, *inputs, opset=DEFAULT_OPSET):
    model, repairs = translate(trace(function, *inputs), opset)
    repairs += finish(model, opset)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    assert {entry.domain: entry.version for entry in proto.opset_import} == {"": opset}
    return Exported(proto, repairs)


def assert_matches(function, *inputs, opset=DEFAULT_OPSET):
    """Export on the first input and compare on all. An input is a tensor or a tuple of them."""
    inputs = [each if isinstance(each, tuple) else (each,) for each in inputs]
    exported = export(function, *inputs, opset=opset)
    for each in inputs:
        with torch.no_grad():
            references = [x.numpy() for x in pytree.tree_leaves(function(*each))]
        for index, (result, reference) in enumerate(zip(exported(*each), references, strict=True)):
            place = f"output {index} at {[tuple(x.shape) for x in each]}"
            if reference.dtype.kind != "f":
                np.testing.assert_array_equal(result, reference, place, strict=True)
                continue
            scale = np.abs(reference[np.isfinite(reference)]).max(initial=0)
            np.testing.assert_allclose(
                result, reference, rtol=0, atol=TOLERANCE * scale, err_msg=place, strict=True
            )
    return exported


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def tied(*shapes):
    """Small whole numbers, so that ties and exact zeros are common."""
    return [(2 * x).round() + 0.0 for x in normal(*shapes)]
