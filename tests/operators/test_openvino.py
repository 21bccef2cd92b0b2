"""Operators that OpenVINO, left to itself, computes differently from ONNX Runtime."""

import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from operators.harness import export, normal, tied
from torch.nn.utils import rnn

openvino = pytest.importorskip("openvino")

from truecast.targets import Recipe  # noqa: E402
from truecast.targets.openvino.build import build  # noqa: E402


def assert_openvino_matches(function, examples, cases, directory, opset=20):
    exported = export(function, *examples, opset=opset)
    onnx.save(exported.proto, directory / "model.onnx")
    build(directory / "model.onnx", directory / "model.xml", Recipe(precision="fp32"))
    options = {"INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(directory / "model.xml", "CPU", options)
    for inputs in cases:
        outputs = model([x.numpy() for x in inputs]).to_tuple()
        with torch.no_grad():
            references = function(*inputs)
        for index, (actual, expected) in enumerate(zip(outputs, references, strict=True)):
            message = f"output {index} at {[tuple(x.shape) for x in inputs]}"
            np.testing.assert_allclose(actual, expected, 0, 1e-5, err_msg=message)
    return exported


def test_sizes_are_rounded_as_in_float64(tmp_path):
    def compute_sizes(x):
        n, truncate = x.shape[0], torch.sym_int
        sizes = [
            *(truncate(n * 0.7), math.ceil(n / 1.1), round(n * 0.35), truncate(n * 0.1 * 3)),
            *(truncate(truncate(n * 0.7) * 0.7), truncate((n - 50) * 0.7), math.ceil(n / 7)),
        ]
        return [torch.scalar_tensor(size, dtype=torch.int64) for size in sizes]

    lengths = [*range(1, 400), 48_000, 700_010, 2_999_990, 4_000_001]
    cases = ((torch.empty(length),) for length in lengths)
    assert_openvino_matches(compute_sizes, [(x,) for x in normal(60, 61)], cases, tmp_path)


def test_a_resize_by_a_fraction_has_the_same_size(tmp_path):
    def resize(x):
        return [F.interpolate(x[None, None], scale_factor=0.7)]

    cases = [(x,) for x in normal(20, 21, 90, 170, 180)]
    assert_openvino_matches(resize, cases[:2], cases, tmp_path)


def test_a_stable_sort_keeps_the_order_of_ties(tmp_path):
    def sort(x):
        return [x.argsort(stable=True, dim=-1), *x.long().sort(stable=True, dim=1, descending=True)]

    cases = [(x,) for x in tied((3, 3), (4, 9), (3, 300))]
    assert_openvino_matches(sort, cases[:2], cases, tmp_path)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_bitwise_operators_below_opset_18(dtype, tmp_path):
    def combine(a, b):
        return [a & b, a | b, a ^ b]

    generator = torch.Generator().manual_seed(0)
    cases = [
        tuple(torch.randint(-limit, limit, (2, 50), generator=generator, dtype=dtype))
        for limit in (100, 2**20, 2**24, torch.iinfo(dtype).max)
    ]
    exported = assert_openvino_matches(combine, cases[:1], cases[:3], tmp_path, opset=17)
    np.testing.assert_array_equal(exported(*cases[3]), combine(*cases[3]))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize(
    ("layer_type", "is_bidirectional"),
    [(torch.nn.LSTM, True), (torch.nn.GRU, False), (torch.nn.RNN, True)],
)
def test_packed_sequences_stop_at_their_lengths(layer_type, is_bidirectional, tmp_path):
    class Packed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer_type(3, 4, bidirectional=is_bidirectional)

        def forward(self, x, lengths):
            outputs, states = self.layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
            states = states if isinstance(states, tuple) else [states]
            return [rnn.pad_packed_sequence(outputs)[0], *states]

    cases = [
        (*normal((steps, len(lengths), 3)), torch.tensor(lengths))
        for steps, lengths in ((5, [5, 3, 2]), (7, [1, 4]), (4, [4, 4]))
    ]
    assert_openvino_matches(Packed().eval(), cases[:2], cases, tmp_path)


def test_nan_is_ordered_as_in_pytorch(tmp_path):
    def order(x):
        return [
            *(*x.sort(stable=True), x.topk(3)[0], x.argmax(1), x.argmin(), x.amin(1), x.amax()),
            *(*x.max(1), *x.min(0, keepdim=True), x.max(), *x.aminmax(dim=1), x[:3].argsort()),
        ]

    clean, x = normal((6, 20), (6, 20))
    x[0, 0] = x[1, 7] = x[2, 19] = x[3, 3] = x[3, 9] = math.nan
    x[1, 2], x[1, 3] = math.inf, -math.inf
    exported = assert_openvino_matches(order, [(clean,)], [(clean,), (x,)], tmp_path)
    for actual, expected in zip(exported(x), order(x), strict=True):
        np.testing.assert_array_equal(actual, expected)
