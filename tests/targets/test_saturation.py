"""No route to int8 gives a product that saturates on an x86 CPU without VNNI."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import torch
from torch import nn
from torch.nn import functional

from truecast.checks.store import save_arrays
from truecast.spec import InputSpec
from truecast.targets import TARGETS, Recipe

SHAPE = (1, 8, 64)
RUN_SCRIPT = """
import sys, numpy, truecast.targets.runnable as runnable
options = (("INFERENCE_PRECISION_HINT", "f32"),)
runner = runnable.Runnable(path=sys.argv[1], options=options, threads=1).open()
numpy.savez(sys.argv[3], *runner(list(numpy.load(sys.argv[2]).values())))
"""


class Products(nn.Module):
    """One output for each kind of product, with both operands near the ends of their ranges."""

    def __init__(self, has_lstm=False):
        super().__init__()
        self.linear, self.table = nn.Linear(64, 32), nn.Embedding(10, 64)
        self.convolution = nn.Conv1d(8, 8, 1)
        self.left = nn.Parameter(torch.empty(16, 8))
        self.lstm = nn.LSTM(64, 64, batch_first=True) if has_lstm else None
        for weight in (weight for weight in self.parameters() if weight.ndim > 1):
            weight.data.uniform_(0.5, 1).div_(weight[0].numel())

    def forward(self, x):
        heads = x[:, None]
        outputs = [
            self.linear(x),
            self.linear(x.abs()),
            self.convolution(x),
            x @ x.flip(1).mT,
            self.left @ x.roll(1, 2),
            x @ self.table((x[..., 0].abs() > 0.75).long()).mT,
            functional.scaled_dot_product_attention(heads, heads.flip(2), heads.sin()),
        ]
        return (*outputs, self.lstm(x, (x[:, :1], x[:, 1:2]))[0]) if self.lstm else tuple(outputs)


def build_file(directory, model, target_name, precision, **recipe_fields):
    """Return the file, a sample, and the file that holds the sample."""
    samples = torch.empty(8, *SHAPE).uniform_(0.5, 1)
    samples *= torch.where(torch.rand(samples.shape) < 0.1, -1, 1)
    calibration = tuple(
        save_arrays(directory / str(index), [x.numpy()]) for index, x in enumerate(samples)
    )
    target, example = TARGETS[target_name], (samples[0].clone(),)
    model.eval().requires_grad_(False)
    if target.reads_programs:
        torch.export.save(torch.export.export(model, example), source := directory / "source.pt2")
    else:
        torch.onnx.export(model, example, source := directory / "source.onnx", verbose=False)
    inputs = (InputSpec(name="x", dtype="float32", shape=SHAPE),)
    recipe = Recipe(precision=precision, calibration=calibration, inputs=inputs, **recipe_fields)
    target.build(source, path := directory / f"model{target.suffix}", recipe)
    return path, samples[0], calibration[0]


def run_without_vnni(path, inputs_path):
    """oneDNN reads the variable once, so this needs a new process."""
    outputs_path = path.with_name("outputs.npz")
    command = [sys.executable, "-c", RUN_SCRIPT, path, inputs_path, outputs_path]
    subprocess.run(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
    return list(np.load(outputs_path).values())


def assert_outputs_match(actual, expected):
    pairs = zip(actual, map(np.asarray, expected), strict=True)
    errors = [float(np.linalg.norm(a - e) / np.linalg.norm(e)) for a, e in pairs]
    assert max(errors) < 0.02, errors


@pytest.mark.parametrize(
    ("target_name", "precision"),
    [
        ("openvino", "int8"),
        ("executorch-openvino", "int8"),
        ("executorch-xnnpack", "int8"),
        ("executorch-xnnpack", "int8-dynamic"),
    ],
)
def test_products_do_not_saturate(target_name, precision, tmp_path):
    model = Products(has_lstm=target_name == "openvino")
    path, x, inputs_path = build_file(tmp_path, model, target_name, precision)
    assert_outputs_match(run_without_vnni(path, inputs_path), model(x))


@pytest.mark.parametrize("precision", ["int8", "int8-dynamic"])
def test_onnx_signed_operands_have_seven_bits(precision, tmp_path):
    """ONNX Runtime has no setting that disables VNNI, but only its int8 operands can saturate."""
    path, x, _ = build_file(tmp_path, model := Products(), "onnx", precision)
    tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    magnitudes = [np.abs(tensor.astype(int)).max() for tensor in tensors if tensor.dtype == np.int8]
    assert max(magnitudes) == 64
    session = onnxruntime.InferenceSession(path)
    linear, _, _, product, *_ = session.run(None, {"x": x.numpy()})
    assert_outputs_match([linear, product], [model.linear(x), x @ x.flip(1).mT])


class QueryKey(nn.Module):
    def forward(self, x):
        return x @ x.flip(1).mT


def test_a_narrowed_product_stays_in_int8_and_clips_beyond_its_calibration(tmp_path):
    path, _, _ = build_file(tmp_path, QueryKey(), "openvino", "int8")
    compiled = openvino.Core().compile_model(path, "CPU", dict(TARGETS["openvino"].options))
    kernels = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    products = [kernel for kernel in kernels if kernel["layerType"].astype(str) == "MatMul"]
    assert [kernel["runtimePrecision"].astype(str) for kernel in products] == ["i8"]
    inputs_path = save_arrays(tmp_path / "large", [np.full(SHAPE, 50, np.float32)])
    assert_outputs_match(run_without_vnni(path, inputs_path), [np.full((1, 8, 8), 64.0)])


@pytest.mark.parametrize(("precision", "weight_bits"), [("w8", 7), ("w4", 7), ("w8", 8)])
def test_a_portable_file_disables_dynamic_quantization(precision, weight_bits, tmp_path):
    path, _, _ = build_file(
        tmp_path, nn.Linear(64, 64), "openvino", precision, weight_bits=weight_bits
    )
    compiled = openvino.Core().compile_model(path, "CPU")
    assert (compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 0) == (weight_bits == 7)
