import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_gives_answers

import truecast
from truecast.capture.signature import unique_names
from truecast.errors import UsageError
from truecast.shapes import InputShape, Named

MODEL = """
import torch
print("importing")
class Net(torch.nn.Module):
    def __init__(self, width=2, gain=1.0):
        super().__init__()
        self.conv, self.gain = torch.nn.Conv2d(3, width, 3), gain
    def forward(self, x):
        return self.conv(x) * self.gain
class Dice(torch.nn.Module):
    def forward(self, x):
        return x + torch.rand(1)
"""


@pytest.fixture
def run(cli, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    return cli


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "truecast", "export", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--checkpoint" in done.stdout
    assert not {"torch", "numpy", "onnxruntime"} & set(done.stderr.split())


def test_workers_build_and_run_onnx_and_openvino_without_torch():
    packages = ("onnx.build", "onnx.runner", "openvino.build", "openvino.runner")
    imports = ", ".join(f"truecast.targets.{each}" for each in packages)
    code = f"import sys, truecast.workers.tasks, {imports}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_own_code_with_a_checkpoint(run):
    conv = torch.nn.Conv2d(3, 5, 3)
    torch.save({f"conv.{key}": value for key, value in conv.state_dict().items()}, "weights.pt")
    result = run(
        "export net.py:Net -c weights.pt --arg width=5 --arg gain=2e0 -o out --json "
        "--input x:batch=1..4,3,height=8..40,16"
    )
    assert result.exit_code == 0 and "Capturing" in result.stderr
    assert json.loads(result.stdout)["probing"]["sizes"]["height"][-1] == 40
    assert_gives_answers("out", lambda x: conv(x) * 2, [(torch.rand(3, 3, 9, 16),)])


def test_an_example_file(run):
    np.save("example.npy", np.random.default_rng(0).random((2, 3, 7, 9), np.float32))
    result = run("export net:Net --random-weights --example example.npy --json")
    assert json.loads(result.stdout)["inputs"][0]["shape"] == [2, 3, 7, 9]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("export net.py:Dice --input x:1x3", 1, "different answers"),
        ("export net.py:Net --input x:1x3x8x8", 2, "--random-weights"),
        ("export net.py:Net --random-weights", 2, "--input"),
        ("export net.py:Net --random-weights --input y:1x3x8x8", 2, "does not fit forward"),
        ("export net.py:Net --random-weights --input x:1x3x8x8 --opset 3", 2, "opset"),
        ("export net.py:Net -c net.py --input x:1x3x8x8", 2, "cannot read the checkpoint net.py"),
        ("export net.py:Net --arg depth=3", 2, "depth"),
        ("export net.py:Nett", 2, "Nett"),
        ("export other.py:Net", 2, "other.py does not exist"),
        ("export resnet18", 2, "a source is"),
        ("export timm:no_such_net", 2, "no_such_net"),
        ("optimize net.py:Net --data photos", 2, "photos does not exist"),
        ("optimize net.py:Net --device tpu", 2, "--device"),
    ],
)
def test_failures(run, line, status, message, tmp_path):
    result = run(line)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr and "Traceback" not in result.stderr
    assert {each.name for each in tmp_path.iterdir()} <= {"net.py", "__pycache__"}


def test_the_main_job(run, tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    result = run(re.search("^uv run truecast (optimize .*)", readme, re.MULTILINE)[1])
    assert result.exit_code == 0
    folder = tmp_path / "resnet18.a1_in1k.truecast"
    manifest = json.loads((folder / "manifest.json").read_text())
    tried = {each["id"] for each in manifest["artifacts"] + manifest["rejected"]}
    assert tried >= {"onnxruntime-fp32", "openvino-fp32"}
    assert "onnxruntime-int8-dynamic" in tried or "time budget" in str(manifest["notes"])
    assert not [each for each in manifest["rejected"] if "built" in each["reason"]]
    assert manifest["data"]["demonstration"] and manifest["outputs"][0]["kind"] == "logits"
    for text in (result.stdout, (folder / "report.html").read_text()):
        assert "Demonstration only" in text and "speed-up" in text and "rejected: " in text


@pytest.mark.parametrize(
    ("text", "dims"),
    [
        ("x:1x3x224x224", (1, 3, 224, 224)),
        ("x: 1 X 3", (1, 3)),
        ("x:[1, 3]", (1, 3)),
        ("x:batch=1..16,3,max_len=4..", (Named("batch", 1, 16), 3, Named("max_len", 4))),
        ("x:index,8:int64", (Named("index"), 8)),
        ("x:batch=1..4..16,height=608", (Named("batch", 1, 16, 4), Named("height", 608, 608))),
    ],
)
def test_shapes(text, dims):
    assert InputShape.parse(text).dims == dims


@pytest.mark.parametrize(
    "text", ["1x3", "x:", "x:0x3", "x:-1,3", "x:n=5..2", "x:n=1..9..4", "x:batchx3x8x8", "x:1:text"]
)
def test_bad_shapes(text):
    with pytest.raises(UsageError, match="--input"):
        InputShape.parse(text)


def test_images_are_not_read_in_another_range_than_the_examples(run):
    np.save("x.npy", np.random.default_rng(0).uniform(0, 255, (1, 3, 8, 8)).astype(np.float32))
    line = "export net.py:Net --random-weights --precision w8 --data sample -o out"
    refused = run(f"{line} --example x.npy")
    assert refused.exit_code == 2 and "--scale" in refused.stderr
    assert "in 0..1" not in run(f"{line} --example x.npy --scale 255").stdout
    assert "read in 0..1, and" in run(f"{line} --input x:1x3x8x8").stdout


def test_a_bundle_remembers_that_its_example_was_not_in_the_assumed_range(tmp_path):
    model, example = torch.nn.Conv2d(3, 1, 1).eval(), (255 * torch.rand(1, 3, 8, 8),)
    bundle = truecast.export(model, example, out=tmp_path / "bundle")
    Image.new("RGB", (8, 8), "white").save(image := tmp_path / "white.png")
    with pytest.raises(truecast.UsageError, match="--scale, --mean and --std"):
        truecast.run(bundle, image)
    truecast.run(bundle, image, scale=255, out=tmp_path / "y.npy")
    expected = model(torch.full((1, 3, 8, 8), 255.0)).detach()
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, rtol=1e-5)


def test_generated_names_do_not_collide_with_given_ones():
    assert unique_names(["a", "a", "a_1"]) == ["a", "a_1", "a_1_1"]
