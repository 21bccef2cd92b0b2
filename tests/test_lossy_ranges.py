"""A lossy file holds over every shape that it accepts."""

import numpy as np
import pytest
import torch
from support import stock_runner
from torch import nn

import truecast
from truecast.checks.resampling import Resampler
from truecast.search import bench
from truecast.spec import Axis, InputSpec

BATCH, LENGTH = Axis(name="batch"), Axis(name="length")
DYNAMIC = {"x": {1: ("length", 1, 512)}}


def test_text_is_joined_and_cut_between_one_start_and_one_end_token():
    specs = [
        InputSpec(name=name, dtype="int64", shape=(BATCH, LENGTH))
        for name in ("input_ids", "attention_mask")
    ]
    rows = [[101, 5, 6, 102, 0, 0], [101, 7, 8, 9, 102]]
    resampler = Resampler(specs, [[np.array([row]), 1 * (np.array([row]) > 0)] for row in rows])
    ids, mask = next(resampler.generate_inputs({"length": 7}))
    assert ids.tolist() == [[101, 5, 6, 7, 8, 9, 102]] and mask.all()
    ids, _ = next(resampler.generate_inputs({"batch": 2, "length": 3}))
    assert ids.tolist() == [[101, 5, 102], [101, 7, 102]]


def test_images_are_resized_and_tiled_in_turn():
    spec = InputSpec(name="x", dtype="float32", shape=(1, 1, 1, LENGTH))
    inputs = Resampler([spec], [[np.float32([[[[0, 4]]]])]]).generate_inputs({"length": 4})
    assert [next(inputs)[0].ravel().tolist() for _ in range(2)] == [[0, 1, 3, 4], [0, 4, 0, 4]]


def test_lengths_and_indices_follow_their_axis():
    specs = [
        InputSpec(name="x", dtype="float32", shape=(1, LENGTH, 2)),
        InputSpec(name="lengths", dtype="int64", shape=(1,)),
        InputSpec(name="edges", dtype="int64", shape=(1, 2)),
    ]
    source = [np.ones((1, 8, 2), np.float32), np.array([4]), np.array([[1, 7]])]
    x, lengths, edges = next(Resampler(specs, [source]).generate_inputs({"length": 4}))
    assert (x.shape, lengths.tolist(), edges.tolist()) == ((1, 4, 2), [2], [[1, 3]])


class SumPooling(nn.Module):
    """The last layer's input grows with the length. `width` sets that layer's part of the work."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(16, 64), nn.Linear(64, width)

    def forward(self, x):
        return self.second(self.first(x).relu().sum(1))


def create_samples():
    return [(torch.rand(1, 8 + index % 9, 16),) for index in range(100)]


def compute_error(run, model, length):
    x = torch.rand(1, length, 16)
    with torch.no_grad():
        return float((torch.as_tensor(run(x)[0]) - model(x)).norm() / model(x).norm())


def test_a_candidate_that_holds_over_the_range_is_preferred(tmp_path):
    model, data = SumPooling(32).eval(), create_samples()
    settings = {"data": data, "dynamic": DYNAMIC, "judge_as": "embedding", "precision": "int8"}
    bundle = truecast.export(model, data[0], out=tmp_path, **settings)
    artifact = bundle.manifest.artifact()
    assert artifact.inputs is None and "int8 in 1 of 2 layers" in artifact.steps
    assert {1, 512} <= {check.sizes["length"] for check in artifact.range_losses}
    assert all(compute_error(stock_runner(bundle), model, n) < 0.05 for n in (1, 12, 100, 512))


@pytest.mark.parametrize("target", ["onnx", "executorch-xnnpack"])
def test_otherwise_the_range_is_narrowed_and_the_file_raises_outside_it(target, tmp_path):
    model, data = SumPooling(4096).eval(), create_samples()
    settings = {"data": data, "dynamic": DYNAMIC, "judge_as": "embedding", "target": target}
    example = (torch.rand(1, 200, 16),)
    bundle = truecast.export(model, example, out=tmp_path, precision="int8,fp32", **settings)
    artifact = bundle.manifest.artifact()
    assert bundle.manifest.inputs[0].shape[1].high == 512
    assert (artifact.status, artifact.inputs[0].shape[1].high) == ("verified", 16)
    assert any("accepts only length=" in note for note in bundle.manifest.notes)
    assert compute_error(stock_runner(bundle), model, 16) < 0.05
    with pytest.raises(Exception):  # noqa: B017 - each runtime has its own type
        stock_runner(bundle)(*example)
    with pytest.raises(truecast.UsageError, match="fewer shapes"):
        truecast.load(bundle, artifact.id)(*example)
    assert compute_error(truecast.load(bundle), model, 200) < 1e-5  # from the exact file
    assert truecast.verify(bundle).passed
    if target == "onnx":
        new_data = [example, *create_samples()]
        assert truecast.verify(bundle, model, data=new_data).passed
        result = truecast.eval(bundle, new_data, metric=lambda output, label: 1.0)
        assert result.files[0].samples == 100 and "do not accept" in result.notes[0]


def test_verify_judges_a_file_across_its_range(tmp_path):
    model, data = SumPooling(32).eval(), create_samples()
    settings = {"dynamic": DYNAMIC, "precision": "int8", "allow_unverified": True}
    bundle = truecast.export(model, data[0], out=tmp_path, data=data[:40], **settings)
    (result,) = truecast.verify(bundle, model, data=data[40:], judge_as="embedding").files
    assert result.status == "failed" and "outside the budget at length=" in result.reason


def test_a_size_that_the_user_names_is_never_narrowed_away(tmp_path):
    model, data = SumPooling(4096).eval(), create_samples()
    settings = {"data": data, "dynamic": DYNAMIC, "judge_as": "embedding", "precision": "int8"}
    with pytest.raises(truecast.CheckError, match="outside the budget at length="):
        truecast.export(model, data[0], out=tmp_path, verify_at=[{"length": 512}], **settings)


class LimitedLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.linear = nn.Embedding(77, 16), nn.Linear(16, 64)

    def forward(self, x):
        return self.linear(x + self.positions(torch.arange(x.shape[1])))


def test_an_unbounded_axis_ends_where_it_was_last_evaluated(monkeypatch, tmp_path):
    def time_rounds(timers, count):
        return {entry: [1.0 if not entry or entry.is_exact else 0.5] * count for entry in timers}

    monkeypatch.setattr(bench, "interleaved", time_rounds)
    data = create_samples()
    settings = {"judge_as": "embedding", "precision": "int8-dynamic", "target": "onnx"}
    dynamic = {"x": {0: "batch", 1: "length"}}
    manifest = truecast.optimize(
        LimitedLength().eval(), data[0], out=tmp_path, data=data, dynamic=dynamic, **settings
    ).manifest
    assert list(map(str, manifest.artifact().inputs[0].shape)) == [
        "batch=1..",
        "length=1..77",
        "16",
    ]
    (loser,) = manifest.rejected
    assert loser.passed and "passed, not selected" in (tmp_path / "report.html").read_text()


class QueryPooling(nn.Module):
    """OpenVINO's fused kernel for it is wrong for all lengths if the first one was 1."""

    def __init__(self):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(1, 4, 10, 16))
        self.keys, self.values = nn.Linear(16, 64), nn.Linear(16, 64)

    def forward(self, x):
        k, v = (f(x).view(1, -1, 4, 16).transpose(1, 2) for f in (self.keys, self.values))
        return (self.queries @ k.mT / 4).softmax(-1) @ v


def test_the_smallest_first_input_does_not_spoil_later_ones(tmp_path):
    model, data = QueryPooling().eval(), create_samples()
    settings = {"data": data, "dynamic": DYNAMIC, "target": "openvino", "judge_as": "embedding"}
    bundle = truecast.export(model, data[0], out=tmp_path, precision="fp32,fp16", **settings)
    for artifact in bundle.manifest.artifacts:
        run = stock_runner(bundle, artifact.id)
        min_length = (artifact.inputs or bundle.manifest.inputs)[0].shape[1].low
        errors = [compute_error(run, model, length) for length in (min_length, 12, 40)]
        assert min_length <= 2 and max(errors) < 2e-3
