"""Float arithmetic on sizes rounds as in Python, and is probed where float32 would not."""

import math

import pytest
import torch
from networks import Function
from support import assert_gives_answers

import truecast


def test_conditions_keep_the_order_of_float_operations(tmp_path):
    def forward(_, x):
        n = x.shape[0]
        x = x + 1 if n * 0.7 + n * 0.1 >= 8 else x  # 0.7999999999999999 * 10 is less than 8
        x = x + x.round().argsort(stable=True) if math.ceil(n * 0.1 * 3) > 9 else x
        return x[: int(n * 0.7)] if n * 0.7 < 63 else x, x[: int(n // 1.1)]

    model = Function(forward)
    truecast.export(
        model, torch.randn(20), out=tmp_path, dynamic={"x": {0: "n"}}, target=["onnx", "openvino"]
    )
    probes = [(torch.ones(n),) for n in range(1, 400)]
    for artifact_id in (None, "openvino-fp32"):
        assert_gives_answers(tmp_path, model, probes, artifact_id)


def test_a_rounding_of_two_sizes_is_probed_where_float32_differs(tmp_path):
    model = Function(lambda _, x: x.flatten()[: int(x.shape[0] * 0.7 + x.shape[1] * 0.001)])
    dynamic = {"x": {0: "height", 1: "width"}}
    with pytest.raises(truecast.TruecastError, match=r"openvino-fp32 is rejected.*has shape"):
        truecast.export(
            model, torch.randn(20, 31), out=tmp_path, dynamic=dynamic, target="openvino"
        )
