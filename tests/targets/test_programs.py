"""ExecuTorch and AOTInductor, in their real runtimes."""

from pathlib import Path

import pytest
import torch
from networks import Function, Residual
from support import assert_gives_answers, bert_folder, stock_runner
from torch import nn

import truecast

BATCH = {"x": {0: ("batch", 1, 4)}}


class ScaledBySum(nn.Module):
    def forward(self, x, y):
        return x.relu() * y.sum()


def cnn():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 200)]
    return Function(lambda m, x: m.f(x).cumsum(1), f=nn.Sequential(*layers)).eval()


@pytest.mark.parametrize("back_end", ["xnnpack", "openvino"])
def test_executorch_in_fp32_and_int8(tmp_path, back_end):
    model, data = cnn(), [(torch.rand(1, 3, 8, 8),) for _ in range(64)]
    settings = {"dynamic": BATCH, "data": data, "judge_as": "embedding", "precision": "fp32,int8"}
    bundle = truecast.export(
        model, data[0], out=tmp_path, target=f"executorch-{back_end}", **settings
    )
    exact, small = bundle.manifest.artifacts
    assert exact.verified_on == "executorch CPU" and small.size_bytes < 0.7 * exact.size_bytes
    assert_gives_answers(bundle, model, [(torch.randn(n, 3, 8, 8),) for n in (1, 3)])
    x = torch.rand(3, 3, 8, 8)
    actual = torch.from_numpy(stock_runner(bundle, small.id)(x)[0])
    assert torch.cosine_similarity(actual, model(x)).min() > 0.99
    if back_end == "xnnpack":
        assert 0.3 < exact.details["delegated"] < 1
        assert "aten_cumsum_default ×1" in (tmp_path / "report.html").read_text()
    else:
        assert exact.details["tied_to"].keys() == {"device", "hardware", "openvino"}


@pytest.mark.long
def test_a_text_model_on_both_back_ends_with_a_bounded_batch(cli):
    model = bert_folder(Path("bert"))
    bundle = truecast.export("hf:bert", out="out", target="executorch-xnnpack,executorch-openvino")
    assert [axis.high for axis in bundle.manifest.inputs[0].shape] == [16, 24]
    ids, mask = torch.randint(5, 12, (2, 7)), (torch.arange(7) < torch.tensor([[7], [3]])).long()
    for artifact in bundle.manifest.artifacts:
        assert_gives_answers(bundle, model, [(ids, mask, 0 * ids)], artifact.id)


def test_executorch_competes(tmp_path):
    model, x = Residual().eval(), torch.rand(1, 3, 8, 8)
    bundle = truecast.optimize(model, x, out=tmp_path, target="onnx,executorch-xnnpack")
    assert bundle.manifest.artifact("executorch-xnnpack-fp32").timing.p50_ms > 0
    torch.testing.assert_close(
        truecast.load(bundle, "executorch-xnnpack-fp32")(x), model(x), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize(
    ("forward", "dynamic", "message"),
    [
        (lambda m, x: x + 1, {"x": {0: "batch"}}, "needs an upper end for the axis 'batch'"),
        (lambda m, x: x + 1 if len(x) < 4 else x * 2, BATCH, "only one side of"),
        (lambda m, x: x + 1 if x.sum() > 0 else x * 2, BATCH, "conditions on values"),
    ],
)
def test_what_a_program_cannot_hold_is_refused(tmp_path, forward, dynamic, message):
    settings = {"out": tmp_path, "dynamic": dynamic, "target": "executorch-xnnpack"}
    with pytest.raises(truecast.TruecastError, match=message):
        truecast.export(Function(forward), torch.randn(2, 4), **settings)


@pytest.mark.parametrize(
    "target", ["executorch-xnnpack", pytest.param("aoti", marks=pytest.mark.long)]
)
def test_shapes_outside_the_range_raise(tmp_path, capfd, target):
    model = ScaledBySum()
    axes = {0: ("batch", 1, 4), 1: ("length", 4, 16)}
    settings = {"dynamic": {"x": axes, "y": axes}, "multiple_of": {"length": 2}, "target": target}
    example = torch.rand(2, 8, 3), torch.rand(2, 8, 3)
    bundle = truecast.export(model, example, out=tmp_path, **settings)
    run = stock_runner(bundle)
    for x_shape, y_shape, message in (
        ((1, 18, 3), (1, 18, 3), "16"),
        ((2, 2, 3), (2, 2, 3), "length=4..16"),
        ((2, 5, 3), (2, 5, 3), "length=4..16 in multiples of 2"),
        ((2, 8, 3), (1, 8, 3), "batch=1..4 and one size in all inputs"),
        ((2, 8, 3), (2, 8, 2), "shape[2]=3"),
    ):
        with pytest.raises(RuntimeError) as error:
            run(torch.rand(x_shape), torch.rand(y_shape))
        assert message in str(error.value) + capfd.readouterr().err
    if target == "aoti":
        for x in (example[0].double(), torch.rand(8, 2, 3).transpose(0, 1)):
            with pytest.raises(RuntimeError):
                run(x, example[1])
    inputs = [(torch.randn(shape), torch.rand(shape)) for shape in ((1, 4, 3), (4, 16, 3))]
    for x, y in inputs:
        torch.testing.assert_close(torch.from_numpy(run(x, y)[0]), model(x, y))


@pytest.mark.long
def test_an_aoti_package(tmp_path):
    model = cnn()
    bundle = truecast.export(
        model, torch.rand(1, 3, 8, 8), out=tmp_path, dynamic=BATCH, target="aoti"
    )
    assert "fold scales" in bundle.manifest.artifact().steps
    assert_gives_answers(bundle, model, [(torch.randn(n, 3, 8, 8),) for n in (1, 3)])
    assert str(tmp_path.parent).encode() not in bundle.best_path.read_bytes()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(
    ("target", "device"),
    [
        ("onnx", "cuda"),
        ("aoti", "cuda"),
        ("tensorrt", "cuda"),
        ("executorch-openvino", "NPU"),
        ("onnx", "npu"),
    ],
)
def test_a_missing_device_is_an_error(tmp_path, target, device):
    with pytest.raises(truecast.UsageError, match=f"(?i){device}|tensorrt"):
        truecast.export(cnn(), torch.rand(1, 3, 8, 8), out=tmp_path, target=target, device=device)
