"""`bench`, `eval`, `run`, `inspect`, `doctor`, and embedded preprocessing."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import openvino
import pytest
import torch
from networks import Function
from PIL import Image
from support import bert_folder, stock_runner
from torch import nn

import truecast
from truecast.checks.statistics import share_interval
from truecast.settings import BenchSettings
from truecast.tools import benching

PIXELS = "--mean 0.5,0.4,0.3 --std 0.1"


def test_bench(cli, project):
    flags = "--iterations 23 --warmup 2 --batch-size 3 --threads 1 --profile"
    line = f"bench {project.bundle} --against {project.source} {flags}"
    found = json.loads(cli(f"{line} --json").stdout)
    assert (found["baseline"], found["shapes"], found["threads"]) == ("PyTorch", [[3, 3, 8, 8]], 1)
    for each in found["files"]:
        assert each["iterations"] == 23 and 0 < each["p50_ms"] <= each["p95_ms"] <= each["p99_ms"]
        assert each["samples_per_second"] == pytest.approx(3e3 / each["mean_ms"])
    exact = found["files"][1]
    assert exact["size_bytes"] == (project.bundle / "model.onnx").stat().st_size
    assert (
        exact["load_ms"] > 0
        and exact["peak_memory_bytes"] > 1e6
        and "Conv" in exact["operators_ms"]
    )
    assert "speed-up" in cli(f"bench {project.stock_export('stock.onnx')} --profile").stdout


def test_bench_says_what_is_within_the_noise_and_shrinks_for_slow_files():
    noise = iter(np.random.default_rng(0).uniform(0.9, 1.1, 1000))
    timers = {
        name: lambda n, t=t: [t * next(noise) for _ in range(n)]
        for name, t in {"a": 3, "b": 3.01, "c": 6}.items()
    }
    rounds = benching._rounds(timers, BenchSettings(), print)
    a, c = (benching._timing(name, rounds, "c", 1) for name in "ac")
    assert (a["within_noise_of"], c["within_noise_of"]) == (["b"], [])
    assert (
        a["speedup"] == pytest.approx(2, rel=0.15) and 3 <= c["iterations"] < a["iterations"] < 12
    )


@pytest.mark.parametrize(("name", "flags"), [("stock.onnx", "--batch-size 7"), ("fixed.onnx", "")])
def test_eval_of_a_bare_file_with_a_last_short_batch(cli, project, name, flags):
    path = project.stock_export(name, free=name == "stock.onnx")
    line = f"eval {path} --data {project.data} {PIXELS} {flags}"
    metric = f"--metric {project.folder / 'small.py'}:confidence"
    result = cli(f"{line} --classes {project.folder / 'classes.txt'} {metric} --json")
    (score,) = json.loads(result.stdout)["files"]
    assert (score["top1"]["value"], score["top5"]["value"]) == pytest.approx((66 / 131, 99 / 131))
    assert score["metrics"].keys() == {"largest", "label"}
    result = cli(line)
    assert result.exit_code == 2 and "--classes" in result.stderr


def test_eval_of_a_bundle_leaves_out_its_calibration_and_compares_with_pytorch(cli, project):
    found = truecast.eval(project.bundle, project.data, against=project.model)
    pytorch, exact, _ = found.files
    assert exact.samples == 131 - 32 and "32 samples" in found.notes[0]
    assert exact.top1 == pytorch.top1 and exact.agreement.value == 1
    assert "top-5" in cli(f"eval {project.bundle} --data {project.data} --limit 9").stdout
    x = torch.randn(5, 3, 8, 8)
    live = truecast.eval(
        project.bundle, [(x, project.model(x).argmax(1))], artifact="onnxruntime-fp32"
    )
    assert live.files[0].top1.value == 1


def test_a_metrics_reference_is_never_the_files_own_output(project):
    def measure_error(output, *, reference):
        output -= reference
        return np.abs(output).max()

    path, other = project.stock_export("stock.onnx"), project.code["other"]()
    data = [(x := torch.rand(1, 3, 8, 8),)]
    with pytest.raises(truecast.UsageError, match="pass --against"):
        truecast.eval(path, data, metric=measure_error)
    with pytest.raises(truecast.UsageError, match="the file's own output"):
        truecast.eval(path, data, against=path, metric=measure_error)
    scores = truecast.eval(path, data, against=other, metric=measure_error).files
    expected = (project.model(x) - other(x)).abs().max().item()
    errors = [score.metrics["measure_error"].value for score in scores]
    assert errors == pytest.approx([0, expected], abs=1e-4)


def test_eval_scores_the_output_that_matches_the_classes(tmp_path):
    model = Function(lambda m, x: (x.repeat(1, 2).roll(1), x * 2)).eval()
    torch.onnx.export(model, (torch.ones(1, 3),), path := tmp_path / "model.onnx", verbose=False)
    data, classes = [(torch.eye(3), torch.arange(3))], tmp_path / "classes.txt"
    classes.write_text("label\nant\nbee\ncat")
    assert truecast.eval(path, data, classes=classes).files[0].top1.value == 1
    classes.write_text("ant\nbee")
    with pytest.raises(truecast.UsageError, match="lists 2 classes"):
        truecast.eval(path, data, classes=classes)


def test_wilsons_interval():
    assert share_interval([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_run_gives_labels_and_tensor_files(cli, project):
    photos = sorted(project.data.rglob("*.png"))[:2]
    expected = torch.cat([project.model(project.prepared(np.array(Image.open(p)))) for p in photos])
    result = cli(f"run {project.bundle} '{photos[0]}' '{photos[1]}' -o y.npy --json")
    np.testing.assert_allclose(np.load("y.npy"), expected.detach(), atol=1e-4)
    name, chance = json.loads(result.stdout)["answers"][0]["top"][0]
    assert name == "abcdefgh"[expected[0].argmax()]
    assert chance == pytest.approx(expected[0].softmax(0).max().item(), abs=1e-4)
    torch.save(x := torch.randn(3, 3, 8, 8), "x.pt")
    assert "Wrote y.pt" in cli(f"run {project.stock_export('stock.onnx')} x.pt -o y.pt").stdout
    torch.testing.assert_close(torch.load("y.pt"), project.model(x), rtol=0, atol=1e-4)
    assert "would be lost" in cli(f"run {project.bundle} x.pt -o x.pt").stderr


def test_run_and_eval_on_text(cli):
    model = bert_folder(Path("bert"))
    truecast.export("hf:bert", out="out")
    shutil.rmtree("bert")
    best = int(model(torch.tensor([[2, 5, 7, 3]])).logits.argmax())
    assert truecast.run("out", "a c").answers[0].top[0][0] == ("bad", "good")[best]
    Path("rows.tsv").write_text(f"text\tlabel\na c\t{best}\nb d e f\t-1\na c\t{1 - best}\n")
    (score,) = truecast.eval("out", "rows.tsv").files
    assert (score.samples, score.top1.samples, score.top1.value) == (3, 2, 0.5)


def test_run_writes_an_image_at_its_own_size_and_keeps_to_the_rules(cli):
    model = Function(lambda m, x: (x.mean(), 1 - x))
    free = "x:1,3,height=8..64,width=8..64"
    truecast.export(model, inputs=free, out="out", multiple_of={"width": 4})
    pixels = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    Image.fromarray(pixels).save("a.png")
    Image.fromarray(pixels[:, :10]).save("b.png")
    assert cli("run out a.png -o negative.png").exit_code == 0
    np.testing.assert_array_equal(Image.open("negative.png"), 255 - pixels)
    assert "multiples of 4" in cli("run out b.png -o negative.png").stderr


def test_inspect(cli, project):
    path = project.stock_export("stock.onnx")
    openvino.save_model(openvino.convert_model(path), "stock.xml")
    found = truecast.inspect([path, "stock.xml", project.bundle / "model.w8.onnx"]).files
    stock, halves, small = found.values()
    products = 36 * 16 * 27 + 16 * 16 * 144 + 16 * 32 * 16 + 32 * 8
    assert [each.multiply_adds for each in found.values()] == [products] * 3
    assert stock.size_bytes == sum(
        each.stat().st_size for each in project.folder.glob("stock.onnx*")
    )
    assert (stock.operators["Conv"], stock.quantized_share, stock.is_lossy) == (3, 0, False)
    assert halves.weight_types["float16"] > 3000 and halves.is_lossy
    assert small.weight_types["int8"] == 16 * 144 and 0.6 < small.quantized_share < 0.7
    assert "image: float32 [" in cli(f"inspect {path}").stdout


def test_a_bare_pte(cli, project):
    truecast.export(project.model, torch.rand(1, 3, 8, 8), out="out", target="executorch-xnnpack")
    shutil.copy("out/model.xnnpack.pte", "bare.pte")
    assert "XnnpackBackend" in truecast.inspect("bare.pte").files["bare.pte"].operators
    assert truecast.verify("bare.pte", project.model).passed
    Path("bare.pte").write_bytes(Path("bare.pte").read_bytes()[:-4000])
    assert cli("bench bare.pte").exit_code == 2


def test_doctor(cli):
    found = json.loads(cli("doctor --json").stdout)
    libraries = {each["name"]: each for each in found["libraries"]}
    assert (
        libraries["torch"]["version"] in torch.__version__ and "CPU" in found["devices"]["OpenVINO"]
    )
    assert libraries["tensorrt"]["version"] or ".[tensorrt]" in cli("doctor").stdout


@pytest.mark.parametrize(("padding", "left"), [(0, []), (1, ["Add"])])
def test_embedded_preprocessing(tmp_path, padding, left):
    model = Function(lambda m, x: m.conv(x), conv=nn.Conv2d(3, 4, 3, padding=padding)).eval()
    flags = {"mean": (0.5, 0.4, 0.3), "std": 0.2, "inputs": "x:batch,3,height=4..20,9"}
    bundle = truecast.export(
        model, out=tmp_path, embed_preprocessing=True, target="onnx,openvino", **flags
    )
    kinds = [
        node.op_type
        for node in onnx.load(bundle.best_path).graph.node
        if not node.name.startswith("range_guard")
    ]
    assert kinds == ["Cast", "Transpose", *left, "Conv"]
    pixels = torch.randint(256, (2, 7, 9, 3), dtype=torch.uint8)
    expected = model(((pixels / 255 - torch.tensor(flags["mean"])) / 0.2).permute(0, 3, 1, 2))
    for artifact in bundle.manifest.artifacts:
        actual = stock_runner(bundle, artifact.id)(pixels)[0]
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
    Image.fromarray(pixels[0].numpy()).save(tmp_path / "a.png")
    truecast.run(bundle, tmp_path / "a.png", out=tmp_path / "y.npy")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected[:1].detach(), atol=1e-4)
    assert truecast.verify(bundle, model).passed
    assert not truecast.verify(bundle, model, mean=0.5).passed


@pytest.mark.parametrize(
    "command",
    [
        "inspect {}",
        "bench {}",
        "run {} x.npy",
        "eval {} --data x.npy",
        "verify {} --against net.py:net",
    ],
)
def test_broken_files(cli, project, command):
    stock = project.stock_export("stock.onnx")
    np.save("x.npy", np.zeros((1, 3, 8, 8), np.float32))
    Path("cut.onnx").write_bytes((project.bundle / "model.onnx").read_bytes()[:999])
    Path("empty.onnx").touch()
    Path("page.xml").write_text("<html></html>")
    Path("text.pte").write_text("text")
    shutil.copy(stock, "alone.onnx")
    Path("newer").mkdir()
    Path("newer/manifest.json").write_text('{"format_version": 99}')
    for name, message in {
        **dict.fromkeys(
            ("cut.onnx", "empty.onnx", "page.xml", "text.pte"), "is cut short, or is no"
        ),
        "alone.onnx": "stock.onnx.data, which is missing",
        "newer": "format version 99",
        "x.npy": "is not a bundle, nor one of",
        "gone.onnx": "does not exist",
    }.items():
        result = cli(command.format(name))
        assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros((1, 3, 9, 8)), "must have shape"), (np.zeros((1, 3, 8, 8), int), "is int64")],
)
def test_wrong_inputs(cli, project, array, message):
    np.save("x.npy", array)
    result = cli(f"run {project.bundle} x.npy -o y.npy")
    assert result.exit_code == 2 and message in result.stderr and not Path("y.npy").exists()
