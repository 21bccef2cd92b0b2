"""Quantized files: the data that they need, their verdicts, and the choice among them."""

import numpy as np
import pytest
import torch
from support import stock_runner
from torch import nn

import truecast
from truecast.bundle import summary
from truecast.search import bench
from truecast.search.evidence import Evidence
from truecast.search.subject import Given, Subject
from truecast.settings import ModelSettings

BATCH = {"input": {0: "batch"}}
EXAMPLE = (torch.zeros(1, 64),)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).eval()


def samples(count):
    return ((torch.rand(1, 64),) for _ in range(count))


def export(out, data, **settings):
    settings = {"judge_as": "logits", "precision": "int8-dynamic"} | settings
    return truecast.export(mlp(), EXAMPLE, out=out, data=data, dynamic=BATCH, **settings)


@pytest.mark.parametrize(
    ("target", "precision", "kind"),
    [
        ("onnx", "int8", "logits"),
        ("openvino", "int8", "embedding"),
        ("onnx", "int8-dynamic", "image"),
    ],
)
def test_a_quantized_file_is_small_and_inside_its_budget(target, precision, kind, tmp_path):
    bundle = export(tmp_path, samples(100), target=target, precision=precision, judge_as=kind)
    (artifact,) = bundle.manifest.artifacts
    assert artifact.status == "verified"
    assert artifact.size_bytes < 0.7 * 4 * sum(each.numel() for each in mlp().parameters())
    assert [(each.stage, each.batch_size) for each in artifact.losses[-2:]] == [
        ("verdict", 1),
        ("verdict", 4),
    ]
    assert all(
        0 < each.mean_loss < each.bound < each.budget.allowed_loss for each in artifact.losses[-2:]
    )
    assert {file.name for file in tmp_path.iterdir()} == {
        "manifest.json",
        "report.html",
        "checks.npz",
        "recipe.json",
        *artifact.files,
    }
    assert not any(
        str(tmp_path.parent).encode() in file.read_bytes() for file in tmp_path.iterdir()
    )
    x = torch.rand(50, 64)
    actual = torch.from_numpy(stock_runner(bundle)(x)[0])
    assert torch.cosine_similarity(actual, mlp()(x)).mean() >= 0.99


def test_outside_the_budget_is_refused(tmp_path):
    with pytest.raises(
        truecast.CheckError, match=r"outside the budget: 'output' has relative error"
    ):
        export(tmp_path, samples(100), judge_as=None, budget={"tensor": 1e-4})
    assert not list(tmp_path.iterdir())


def test_a_close_call_says_how_many_samples_would_settle_it(tmp_path):
    data = list(samples(80))
    first = export(tmp_path, data).manifest.artifact().losses[0]
    with pytest.raises(
        truecast.CheckError, match=r"60 verdict samples .* about 2\d\d would settle it"
    ):
        export(tmp_path, data, budget={"logits": (first.mean_loss + first.bound) / 2})


def test_too_little_data(tmp_path):
    for data in (None, samples(10), [(torch.ones(1, 64),)] * 200):
        with pytest.raises(truecast.CheckError, match="at least 64"):
            export(tmp_path, data)
    with pytest.raises(truecast.UsageError, match="calibrated on real data"):
        export(tmp_path, None, precision="int8", allow_unverified=True)
    assert export(tmp_path, None, allow_unverified=True).manifest.artifact().status == "unverified"


def test_a_real_drop_in_top1_fails_even_inside_the_budget(tmp_path):
    model = mlp()
    with torch.no_grad():  # pairs of classes so alike that rounding reorders them, at almost no KL
        model[2].weight[::2] *= 30
        model[2].weight[1::2] = model[2].weight[::2] * (1 + 0.02 * torch.randn(5, 256))
        inputs = torch.rand(400, 64)
        model[2].bias -= model(inputs).mean(0)
        labelled = torch.utils.data.TensorDataset(inputs, model(inputs).argmax(1))
    loader = torch.utils.data.DataLoader(labelled, batch_size=32)
    with pytest.raises(truecast.CheckError, match=r"top-1 falls from 100\.0%"):
        truecast.export(
            model, EXAMPLE, out=tmp_path, data=loader, precision="int8-dynamic", judge_as="logits"
        )


def evidence(data, folder):
    with Subject.opened(Given(mlp(), EXAMPLE, BATCH, data), ModelSettings(), print) as subject:
        return Evidence(subject.data(), subject.eager.inputs, folder, 0, "choice")


def test_the_three_parts_are_separate_shuffled_and_drawn_from_the_whole_stream(tmp_path):
    split = evidence(((torch.full((1, 64), float(k)),) for k in range(3000)), tmp_path)
    parts = [
        {sample.inputs[0][0, 0] for sample in part}
        for part in (split.calibration, split.choice, split.verdict)
    ]
    assert [len(part) for part in parts] == [128, 128, 744]
    assert len(set.union(*parts)) == len(list(tmp_path.iterdir())) == 1000
    assert all(1200 < np.mean(list(part)) < 1800 for part in parts)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (torch.full((1, 64), torch.nan), "holds NaN"),
        (torch.ones(1, 63), "must have shape"),
        (torch.ones(1, 64, dtype=torch.uint8), "is uint8"),
    ],
)
def test_a_bad_sample_is_named(sample, message, tmp_path):
    with pytest.raises(truecast.UsageError, match=f"sample 2, .*{message}"):
        evidence([*samples(2), (sample,)], tmp_path)


def test_without_data_only_exact_files_are_tried(tmp_path):
    manifest = truecast.optimize(mlp(), EXAMPLE, out=tmp_path, data=samples(5)).manifest
    kept = [(each.runtime, each.precision) for each in manifest.artifacts]
    assert kept == [("onnxruntime", "fp32"), ("openvino", "fp32")]
    assert all(each.timing.p50_ms > 0 for each in manifest.artifacts)
    assert "To unlock int8" in manifest.notes[0]


@pytest.mark.parametrize(("lossy_time", "best"), [(0.5, "int8-dynamic"), (0.98, "fp32")])
def test_a_lossy_file_wins_only_if_clearly_faster(lossy_time, best, monkeypatch, tmp_path):
    def clock(timers, rounds):  # real times would make this test depend on the machine
        return {
            each: [1.0 if not each or each.is_exact else lossy_time] * rounds for each in timers
        }

    monkeypatch.setattr(bench, "interleaved", clock)
    manifest = truecast.optimize(
        mlp(),
        EXAMPLE,
        out=tmp_path,
        data=samples(80),
        judge_as="logits",
        target="onnx",
        precision="int8-dynamic",
    ).manifest
    assert manifest.best == f"onnxruntime-{best}"
    assert (tmp_path / "model.int8-dynamic.onnx").exists() == (best != "fp32")
    assert [each.reason for each in manifest.rejected if each.precision != "fp32"] == (
        ["not clearly faster than the exact onnxruntime-fp32"] if best == "fp32" else []
    )


def test_duplicates_do_not_make_up_a_test_split(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/train.npy", np.random.default_rng(0).random((79, 64), np.float32))
    np.save(tmp_path / "data/val.npy", np.zeros((40, 64), np.float32))
    manifest = export(tmp_path / "out", tmp_path / "data").manifest
    assert manifest.data.verdict == manifest.artifact().losses[0].samples == 60


def test_a_model_that_is_constant_on_the_data_gets_no_verified_lossy_file(tmp_path):
    model = nn.Sequential(nn.ReLU(), nn.Linear(64, 10)).eval()
    data = [(-x,) for (x,) in samples(80)]
    with pytest.raises(truecast.CheckError, match="one output for all the samples"):
        truecast.export(model, EXAMPLE, out=tmp_path, data=data, precision="w8")


def test_a_softmax_is_recognised_and_rare_anomalies_survive_int8(tmp_path):
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2), nn.Softmax(-1)).eval()
    with torch.no_grad():
        model[0].weight.abs_(), model[2].weight.abs_()[0].zero_()
        model[2].bias[:] = torch.tensor([0.0, -14.0])
    x = torch.rand(400, 16)
    x[::200] = 2.5 + x[::200] / 2
    data = [(row[None],) for row in x]
    bundle = truecast.export(model, data[1], out=tmp_path, data=data, precision="int8")
    assert bundle.manifest.outputs[0].kind == "probabilities"
    predicted = [truecast.load(bundle)(*data[index]).argmax() for index in (0, 1, 200)]
    assert predicted == [1, 0, 1] == model(x[[0, 1, 200]]).argmax(1).tolist()


@pytest.mark.parametrize("is_labelled", [False, True])
def test_rare_samples_beyond_the_draw_are_kept(is_labelled, tmp_path):
    x, labels = torch.rand(6000, 64), torch.zeros(6000, dtype=torch.int64)
    if is_labelled:
        labels[7::2000] = 1
    else:
        x[7::2000] *= 3
    splits = evidence([(x, labels)], tmp_path)
    assert {"0[7]", "0[2007]", "0[4007]"} <= {sample.name for sample in splits.all_samples}
    assert len(splits.samples) == 1000 and len(splits.unused) <= 3


def test_a_demonstration_and_its_assumed_pixel_range_are_shown_beside_the_result(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 16), nn.Flatten()).eval()
    example = (torch.rand(1, 3, 16, 16),)
    bundle = truecast.export(model, example, out=tmp_path, precision="w8", data="sample")
    assert summary.rows(bundle.manifest)[0][-1] == (
        "best, passed as a demonstration, assuming pixels in 0..1"
    )
    assert "CPU, assuming pixels in 0..1." in (tmp_path / "report.html").read_text()
    result = truecast.verify(bundle)
    assert result.files[0].demonstration and summary.DEMONSTRATION in result.notes
