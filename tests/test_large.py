"""A model past protobuf's 2 GB that is cheap to run, and work that cannot fit."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from support import stock_runner
from torch import nn

import truecast
from truecast import memory

WIDTH = 4096


@pytest.mark.long
def test_past_2_gb(tmp_path):
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(33)]
    model = nn.Sequential(*(each for layer in layers for each in (layer, nn.LayerNorm(WIDTH))))
    data = [(torch.randn(1, WIDTH),) for _ in range(64)]
    settings = {"out": tmp_path / "out", "data": data, "judge_as": "embedding"}
    bundle = truecast.export(model, data[0], precision="fp32,int8", **settings)
    exact, small = bundle.manifest.artifacts
    assert list(exact.files) == ["model.onnx", "model.onnx.data"] and exact.size_bytes > 2**31
    assert list(small.files) == ["model.int8.onnx"] and small.status == "verified"
    assert small.size_bytes < 0.26 * exact.size_bytes
    x = torch.randn(1, WIDTH)
    with torch.no_grad():
        torch.testing.assert_close(truecast.load(bundle)(x), model(x), rtol=0, atol=1e-3)
        actual = torch.from_numpy(stock_runner(bundle, small.id)(x)[0])
        assert torch.cosine_similarity(actual, model(x)) > 0.99
    shutil.rmtree(bundle)


@pytest.mark.parametrize("what", ["memory", "disk space"])
def test_what_cannot_fit_is_refused_before_the_model_runs(tmp_path, monkeypatch, what):
    if what == "memory":
        monkeypatch.setattr(memory, "available", lambda: 2e7)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2e7))
    with pytest.raises(truecast.UsageError, match=rf"0.07 GB more {what}, and 0.02 GB is free"):
        truecast.export(nn.Linear(WIDTH, WIDTH), torch.rand(1), out=tmp_path / "out")
    assert not list(tmp_path.iterdir())
