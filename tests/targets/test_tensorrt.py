"""Files for TensorRT. They run on ONNX Runtime here; no test builds an engine."""

import shlex

import onnx
import pytest
import torch
from networks import Function, Transformer
from support import stock_runner
from torch import nn

import truecast


def test_fp16_and_symmetric_int8_with_their_commands(tmp_path):
    def forward(m, x):
        return m.body(m.patches(x).relu().flatten(2).transpose(1, 2))

    model = Function(forward, patches=nn.Conv2d(3, 32, 3, 2, 1), body=Transformer(2)).eval()
    data = [(torch.rand(1, 3, 8, 8),) for _ in range(64)]
    settings = {"data": data, "judge_as": "embedding", "precision": "fp16,int8", "device": "cpu"}
    bundle = truecast.export(
        model, inputs="x:batch=1..4..16,3,8,8", out=tmp_path, target="tensorrt", **settings
    )
    half, small = bundle.manifest.artifacts
    for artifact in (half, small):
        assert (artifact.runtime, artifact.verified_on) == ("tensorrt", "onnxruntime CPU")
        actual = torch.from_numpy(stock_runner(bundle, artifact.id)(x := torch.rand(9, 3, 8, 8))[0])
        assert torch.cosine_similarity(actual, model(x)).mean() > 0.99
    assert shlex.split(small.details["trtexec"]) == [
        *(
            "trtexec",
            "--onnx=model.int8.tensorrt.onnx",
            "--saveEngine=model.int8.engine",
            "--noTF32",
        ),
        *("--minShapes=x:1x3x8x8", "--optShapes=x:4x3x8x8", "--maxShapes=x:16x3x8x8"),
    ]
    assert "TensorRT did not run" in (tmp_path / "report.html").read_text()
    graph = onnx.load(tmp_path / small.path).graph
    held = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [held[node.input[2]] for node in graph.node if "uantizeLinear" in node.op_type]
    assert len(zeros) > 20 and all(each.dtype == "int8" and not each.any() for each in zeros)
    assert not {node.domain for node in graph.node} - {""}
    types = {each.data_type for each in onnx.load(tmp_path / half.path).graph.initializer}
    assert onnx.TensorProto.FLOAT16 in types


@pytest.mark.parametrize(
    ("forward", "settings", "message"),
    [
        (lambda m, x: (x * 9).long() & 5, {}, "does not take BitwiseAnd"),
        (lambda m, x: nn.functional.max_pool2d(x, 2, dilation=2), {}, "MaxPool with dilations"),
        (lambda m, x: x + 1, {"opset": 25}, "opsets up to 24"),
    ],
)
def test_what_tensorrt_would_refuse(tmp_path, forward, settings, message):
    with pytest.raises(truecast.TruecastError, match=message):
        truecast.export(
            Function(forward), torch.rand(1, 1, 6, 6), out=tmp_path, target="tensorrt", **settings
        )
