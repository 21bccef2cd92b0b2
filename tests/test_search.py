"""What `optimize` tries: rewritten graphs, files made to measure, objectives and time."""

import numpy as np
import onnx
import pytest
import torch
from networks import Function, Residual, Transformer
from support import assert_gives_answers, stock_runner
from torch import nn

import truecast
from truecast.capture.probing import Prober
from truecast.search import bench, ladder
from truecast.search.savings import Savings
from truecast.targets.hardware import Hardware

BATCH = {"x": {0: "batch"}}


@pytest.fixture
def later_is_faster(monkeypatch):
    """Real times would make these tests depend on the machine."""

    def clock(timers, rounds):
        return {each: [0.8**number] * rounds for number, each in enumerate(timers)}

    def savings(in_floats, in_int8, work):
        assert any(key in names for key in work for names, _ in in_int8)
        slow, fast = ([(f"{key}_Conv", n / rate) for key, n in work.items()] for rate in (1, 3))
        return Savings(slow, fast, work)

    monkeypatch.setattr(bench, "interleaved", clock)
    monkeypatch.setattr(ladder, "Savings", savings)
    monkeypatch.setattr("truecast.search.exploration.Exploration._try", lambda *_: None)


def wrapped(*layers):
    return Function(lambda m, x: m.f(x), f=nn.Sequential(*layers)).eval()


def cosine(bundle, model, x):
    with torch.no_grad():
        actual = torch.from_numpy(stock_runner(bundle)(x)[0])
        return float(torch.cosine_similarity(actual, model(x), -1).mean())


def repeated_tokens(batch=1):
    rows = torch.randn(batch, 8, 32).repeat_interleave(8, 1) + 0.02 * torch.randn(batch, 64, 32)
    return torch.cat([torch.zeros(batch, 1, 32), rows], 1)


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_a_transformer_made_to_measure(target, later_is_faster, tmp_path):
    model, data = Transformer(4).eval(), [(repeated_tokens(),) for _ in range(80)]
    bundle = truecast.optimize(
        model, data[0], out=tmp_path, data=data, dynamic=BATCH, judge_as="embedding", target=target
    )
    best = bundle.manifest.artifact()
    assert "tuned" in best.id
    assert "fuse attention" in best.steps
    assert any("tokens merged" in step for step in best.steps)
    assert 0.99 < cosine(bundle, model, repeated_tokens(37)) < 1 - 1e-6
    exact = bundle.manifest.artifacts[0].id
    assert_gives_answers(bundle, model, [(torch.randn(3, 65, 32),)], exact)


@pytest.mark.parametrize("full_range", [False, True])
def test_a_cnn_that_plain_int8_ruins(full_range, later_is_faster, tmp_path):
    first, wide, last = (
        nn.Conv2d(3, 64, 3, padding=1),
        nn.Conv2d(64, 64, 3, 1, 1, groups=64),
        nn.Conv2d(64, 16, 1, bias=False),
    )
    with torch.no_grad():
        for tensor in (first.weight, first.bias, wide.bias):
            tensor[:8] *= 2000
        last.weight[:, :8] /= 2000
    model = wrapped(first, nn.ReLU(), wide, nn.ReLU(), last, nn.Flatten())
    data = [(torch.randn(1, 3, 12, 12),) for _ in range(80)]
    settings = {"data": data, "dynamic": BATCH, "judge_as": "embedding"}
    settings["full_range_int8"] = full_range
    bundle = truecast.export(model, data[0], out=tmp_path, precision="int8", **settings)
    assert "outside the budget" in bundle.manifest.rejected[0].reason
    assert bundle.manifest.best == "onnxruntime-int8"
    assert cosine(bundle, model, torch.randn(20, 3, 12, 12)) > 0.99
    bundle = truecast.optimize(model, data[0], out=tmp_path, target="openvino", **settings)
    assert "int8 in 3 of 3 layers" in bundle.manifest.artifact().steps
    assert cosine(bundle, model, torch.randn(20, 3, 12, 12)) > 0.99


@pytest.mark.parametrize("make", [truecast.export, truecast.optimize])
def test_int8_is_right_on_a_cpu_without_vnni(make, later_is_faster, monkeypatch, tmp_path):
    model = wrapped(nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.Flatten())
    for weight in (each for each in model.parameters() if each.ndim > 1):
        nn.init.uniform_(weight, 0.5, 1)  # so that pairs of products pass 16 bits
    data = [(torch.rand(1, 32, 8, 8),) for _ in range(80)]
    settings = {"data": data, "judge_as": "tensor", "target": "openvino", "precision": "int8"}
    portable = make(model, data[0], out=tmp_path / "7", **settings)
    full = make(model, data[0], out=tmp_path / "8", full_range_int8=True, **settings)
    assert portable.manifest.artifact().precision == "int8"
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")  # for the workers
    assert truecast.verify(portable).passed
    assert truecast.verify(full).passed == Hardware.here().int8_saturates


def test_a_residual_stream_in_int8(later_is_faster, tmp_path):
    model, data = Residual().eval(), [(torch.randn(1, 3, 12, 12),) for _ in range(80)]
    settings = {"data": data, "dynamic": BATCH, "judge_as": "embedding", "target": "openvino"}
    bundle = truecast.optimize(model, data[0], out=tmp_path, **settings)
    assert "int8 in 1 residual streams" in bundle.manifest.artifact().steps
    assert cosine(bundle, model, torch.randn(20, 3, 12, 12)) > 0.99


def mlp():
    return wrapped(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64))


def rows(count=80):
    return [(torch.rand(1, 64),) for _ in range(count)]


@pytest.mark.parametrize("target", ["onnx", "openvino"])
@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.56), ("w8", 0.4), ("w4", 0.36)])
def test_smaller_weights(target, precision, share, tmp_path):
    model, data = mlp(), rows()
    settings = {"target": target, "precision": precision, "judge_as": "embedding"}
    bundle = truecast.export(model, data[0], out=tmp_path, data=data, dynamic=BATCH, **settings)
    assert bundle.manifest.artifact().size_bytes < share * 4 * 2 * 64 * 512
    assert cosine(bundle, model, torch.rand(20, 64)) > 0.99


def test_fp16_keeps_what_would_overflow_in_fp32(tmp_path):
    def forward(m, x):
        large = (m.a(x) * 1e3).square()
        return m.b((large + 1).log())

    model, data = Function(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 8)).eval(), rows()
    bundle = truecast.export(
        model, data[0], out=tmp_path, data=data, precision="fp16", judge_as="embedding"
    )
    file = onnx.load(bundle.best_path)
    del file.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(file).graph
    types = {each.name: each.type.tensor_type.elem_type for each in graph.value_info}
    inputs = {node.op_type: types.get(node.input[0]) for node in graph.node}
    assert (inputs["Log"], inputs["Gemm"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def test_the_objective_size_picks_the_smallest(tmp_path):
    data = rows()
    manifest = truecast.optimize(
        mlp(),
        data[0],
        out=tmp_path,
        data=data,
        target="onnx",
        objective="size",
        judge_as="embedding",
    ).manifest
    assert manifest.best == "onnxruntime-w4"
    assert manifest.artifact().size_bytes == min(
        each.size_bytes for each in (*manifest.artifacts, *manifest.rejected)
    )


def test_throughput_is_timed_in_a_batch_and_a_spent_budget_still_gives_a_file(tmp_path):
    data = rows()
    settings = {"target": "onnx", "objective": "throughput", "time_budget": 0.001}
    manifest = truecast.optimize(
        mlp(), data[0], out=tmp_path, data=data, dynamic=BATCH, **settings
    ).manifest
    assert (manifest.best, manifest.timed_at) == ("onnxruntime-fp32", {"batch": 8})
    assert "The time budget left no room for onnxruntime-int8-dynamic" in manifest.notes[0]


def test_more_data_does_not_crowd_out_the_lossy_files(monkeypatch, tmp_path):
    monkeypatch.setattr(Prober, "call_seconds", 0.5)
    data, settings = rows(1000), {"target": "onnx", "precision": "int8-dynamic", "time_budget": 700}
    manifest = truecast.optimize(mlp(), data[0], out=tmp_path, data=data, **settings).manifest
    assert (manifest.data.verdict, manifest.data.choice) == (175, 87)
    assert "int8-dynamic" in {each.precision for each in manifest.artifacts + manifest.rejected}


def test_settings_that_cannot_apply_are_refused(tmp_path):
    with pytest.raises(truecast.UsageError, match="batch size of 4: make its first axis free"):
        truecast.optimize(mlp(), rows(1)[0], out=tmp_path, batch_size=4)
    with pytest.raises(truecast.UsageError, match="time_budget steers a search"):
        truecast.export(mlp(), rows(1)[0], out=tmp_path, time_budget=9)


def test_a_wrong_rewrite_is_rejected_and_the_plain_files_stay(monkeypatch, tmp_path):
    def spoil(network):
        for node in network.calls(torch.ops.aten.relu.default):
            network.replace(node, node.args[0])
        return ["spoil"]

    monkeypatch.setattr("truecast.search.rewritten.rewrite", spoil)
    manifest = truecast.optimize(mlp(), rows(1)[0], out=tmp_path).manifest
    assert [each.id for each in manifest.artifacts] == ["onnxruntime-fp32", "openvino-fp32"]
    assert [(each.steps, "is off by" in each.reason) for each in manifest.rejected] == [
        (["spoil"], True)
    ] * 2


def test_a_step_is_not_computed_both_inside_a_branch_and_after_it(tmp_path):
    def forward(m, x):
        x = m.a(x.sin() if x.shape[0] > 2 else x.cos())
        return x + (x.softmax(-1) if x.shape[0] > 2 else x.tanh())

    model = Function(forward, a=nn.Linear(64, 64)).eval()
    bundle = truecast.export(model, rows(1)[0], out=tmp_path, dynamic=BATCH)
    nodes = onnx.load(bundle.best_path).graph.node
    branches = [each.g.node for node in nodes for each in node.attribute if each.g.node]
    counts = [sum(node.op_type == "Gemm" for node in each) for each in (nodes, *branches)]
    assert np.max(np.add(counts[0], counts[1:])) == 1
    assert_gives_answers(bundle, model, [(torch.rand(size, 64),) for size in (2, 5)])
