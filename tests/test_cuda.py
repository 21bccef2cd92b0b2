"""These need a GPU, and onnxruntime-gpu in the place of onnxruntime."""

import copy

import onnxruntime
import pytest
import torch
from networks import Residual, Transformer
from patterns import PATTERNS, Host

import truecast

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available()
    or "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs CUDA",
)
BATCH = {"x": {0: ("batch", 1, 16)}}


def images(count=80):
    return [(torch.randn(1, 3, 12, 12),) for _ in range(count)]


def assert_matches(bundle, model, x, atol=1e-4, artifact=None):
    with torch.no_grad():
        expected = copy.deepcopy(model).cpu()(x)
    torch.testing.assert_close(truecast.load(bundle, artifact)(x), expected, rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        *(("onnx", each) for each in ("fp32", "fp16", "int8", "int8-dynamic", "w8")),
        *(("aoti", each) for each in ("fp32", "fp16", "bf16")),
    ],
)
def test_each_precision_is_verified_on_the_gpu(target, precision, tmp_path):
    model, data = Residual().eval(), images()
    settings = {"target": target, "precision": precision, "judge_as": "embedding", "data": data}
    bundle = truecast.export(model, data[0], out=tmp_path, dynamic=BATCH, device="cuda", **settings)
    assert bundle.manifest.artifact().verified_on.endswith(" CUDA")
    assert not next(model.parameters()).is_cuda
    x = torch.randn(5, 3, 12, 12)
    cosine = torch.cosine_similarity(truecast.load(bundle)(x), model(x), -1)
    assert cosine.mean() > (0.999_999 if precision == "fp32" else 0.99)
    assert truecast.verify(bundle).passed


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_that_lives_on_the_gpu_stays_there(device, tmp_path):
    model, x = Residual().eval().cuda(), torch.randn(1, 3, 12, 12, device="cuda")
    data = [(each.cuda(),) for (each,) in images()]
    settings = {"target": "onnx", "device": device, "data": data, "judge_as": "embedding"}
    bundle = truecast.optimize(model, (x,), out=tmp_path, dynamic=BATCH, **settings)
    assert all(each.is_cuda for each in model.state_dict().values())
    assert_matches(
        bundle, model, torch.randn(3, 3, 12, 12), artifact=bundle.manifest.artifacts[0].id
    )
    y = truecast.load(bundle)(x)
    assert y.device == x.device and torch.cosine_similarity(y, model(x), -1).mean() > 0.99


@pytest.mark.parametrize(
    "name", ["elif_on_size", "two_value_branches", "cell_with_tuple_state", "while_on_value"]
)
def test_repairs_hold_on_the_gpu(name, tmp_path):
    model, free = Host(PATTERNS[name]).eval(), {"x": {0: "batch", 1: "time"}}
    bundle = truecast.export(
        model, (torch.randn(1, 6, 8),), out=tmp_path, dynamic=free, device="cuda"
    )
    assert_matches(bundle, model, torch.randn(3, 9, 8))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_code_that_names_the_gpu(device, tmp_path):
    def step(self, x):
        return self.a(x.cuda()) + torch.arange(8, device="cuda")

    model, x = Host(step).eval().cuda(), torch.randn(2, 6, 8)
    bundle = truecast.export(model, (x,), out=tmp_path, device=device)
    torch.testing.assert_close(truecast.load(bundle)(x), model(x).cpu(), rtol=0, atol=1e-4)


def test_the_tools_take_a_device(tmp_path):
    model, x = Transformer().eval(), torch.randn(1, 65, 32)
    bundle = truecast.export(model, (x,), out=tmp_path / "out", dynamic=BATCH)
    assert truecast.verify(bundle, model, device="cuda").passed
    timings = truecast.bench(bundle, model, device="cuda", profile=True, iterations=20).files
    assert len(timings) == 2 and timings[1].operators_ms

    def error(output, reference):
        return abs(output - reference).max()

    data = [(torch.randn(1, 65, 32),) for _ in range(9)]
    scores = truecast.eval(bundle, data, model, device="cuda", metric=error).files
    assert scores[1].metrics["error"].value < 1e-4
    with torch.no_grad():
        next(model.parameters()).mul_(1.5)
    assert not truecast.verify(bundle, model, device="cuda").passed


def test_a_side_that_no_probe_takes_is_checked_on_the_gpu(tmp_path):
    def step(self, x):
        return self.a(x) if x[0, 0, 0] == 123.5 else self.b(x)

    model, x = Host(step).eval(), torch.randn(2, 6, 8)
    bundle = truecast.export(model, (x,), out=tmp_path, device="cuda")
    assert "condition negated" in bundle.manifest.notes[0]
    assert_matches(bundle, model, torch.full_like(x, 123.5), atol=1e-2)
