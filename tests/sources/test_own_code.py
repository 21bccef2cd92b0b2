"""Own code, saved models and parts of models, by flags alone."""

import io
import json
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import onnx
import pytest
import torch
from support import assert_gives_answers

import truecast
from truecast.settings import SourceSettings
from truecast.sources import load_source

CODE = """
import argparse
import imp
import torch
from gone.tools import unused
from .layers import Scale

class Net(torch.nn.Module):
    def __init__(self, width=2, eps=0.0):
        super().__init__()
        self.args = argparse.Namespace(repeats=1)
        self.body = torch.nn.Sequential(torch.nn.Conv2d(3, width, 2, 2), Scale(1 + eps))
        self.head = torch.nn.Conv2d(width, 1, 1)

    def forward(self, x):
        features = self.body(x)
        return {"features": features, "score": self.head(features) * self.args.repeats}

def pooled(model, image):
    return model.body(image).mean((2, 3))

def uses_stub():
    return unused()
"""
LAYERS = """
import torch
class Scale(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
    def forward(self, x):
        return x * self.gain
"""
CODE_FLAGS = "--root repo --stub-module imp,gone.tools"
EXPORT = f"export research.main:Net {CODE_FLAGS} -o out --json"


@pytest.fixture(autouse=True)
def repo(cli, tmp_path):
    package = tmp_path / "repo" / "research"
    package.mkdir(parents=True)
    (package / "main.py").write_text(CODE)
    (package / "layers.py").write_text(LAYERS)
    (tmp_path / "c.yaml").write_text("model:\n  net: {Width: 9, eps: 1e-1, lr: 3}\nother: 1\n")
    yield
    for name in ("imp", "gone", "gone.tools"):
        sys.modules.pop(name, None)


@pytest.fixture
def trained():
    flags = {"root": "repo", "stub_module": "imp,gone.tools", "args": {"width": 4, "eps": 0.1}}
    model = load_source("research.main:Net", SourceSettings(random_weights=True, **flags)).model
    torch.save({"state_dict": model.state_dict()}, "w.pt")
    return model


BUILT = "-c w.pt --config c.yaml:model.net --arg width=4"


def test_config_arguments_attributes_and_names(cli, trained):
    result = cli(
        f"{EXPORT} {BUILT} --set args.repeats=3 --input-names pixels --keep-outputs score "
        "--output-names y --input pixels:1,3,height=20..100,width=64 --multiple-of height=32"
    )
    manifest = json.loads(result.stdout)
    assert "the constructor does not take: lr." in manifest["notes"][0]
    assert manifest["probing"]["sizes"] == {"height": [32, 64, 96]}
    graph = onnx.load("out/model.onnx").graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["pixels", "y"]
    assert_gives_answers("out", lambda x: 3 * trained(x)["score"], [(torch.rand(1, 3, 96, 64),)])
    with pytest.raises(truecast.UsageError, match="multiples of 32"):
        truecast.load("out")(np.zeros((1, 3, 40, 64), np.float32))


def test_a_submodule_needs_only_its_own_weights(cli, trained):
    torch.save(trained.body.state_dict(), "w.pt")
    assert cli(f"{EXPORT} {BUILT} --submodule body --input input:1x3x8x8").exit_code == 0
    assert_gives_answers("out", trained.body, [(torch.rand(1, 3, 8, 8),)])


def test_a_wrapper_function_from_a_file_in_a_package(cli, trained):
    result = cli(f"{EXPORT} {BUILT} --wrap repo/research/main.py:pooled --input image:batch,3,8,8")
    assert result.exit_code == 0
    assert_gives_answers("out", lambda x: trained.body(x).mean((2, 3)), [(torch.rand(3, 3, 8, 8),)])


def test_a_pickled_module_needs_trust(cli, trained):
    torch.save(trained.half(), "whole.pth")
    line = f"export whole.pth {CODE_FLAGS} -o out --input x:1x3x8x8 --set args.repeats=2"
    assert "--trust-pickle" in cli(line).stderr and not Path("out").exists()
    assert cli(f"{line} --trust-pickle").exit_code == 0
    trained.args.repeats = 2
    assert_gives_answers("out", trained.float(), [(torch.rand(1, 3, 8, 8),)])


def test_an_exported_program_brings_its_example_and_ranges(cli, trained):
    free = {"x": {0: torch.export.Dim("batch", max=9)}}
    program = torch.export.export(trained.eval(), (torch.rand(2, 3, 8, 8),), dynamic_shapes=free)
    torch.export.save(program, "net.pt2")
    result = cli("export net.pt2 -o out --json")
    assert json.loads(result.stdout)["inputs"][0]["shape"][0]["high"] == 9
    assert_gives_answers("out", trained, [(torch.rand(n, 3, 8, 8),) for n in (1, 9)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config c.yaml:modle", "no section 'modle'"),
        ("--config c.yaml", "takes none of the keys"),
        ("--config missing.yaml:a", "cannot read missing.yaml"),
        ("--arg 'width=__import__(\"os\").getpid()'", "could not load"),
        ("--set args.repeat=2", "nearest are ['repeats']"),
        ("--submodule bdy", "nearest are ['body'"),
        ("--keep-outputs scores", "the outputs are ['features', 'score']"),
        ("--output-names a", "one name for each"),
        ("--output-names x,y", "that nothing else has"),
        ("--multiple-of height=3", "height is 8, not a multiple of 3"),
        ("--multiple-of depth=2", "names 'depth'"),
        ("--mean 1,2", "--mean has 2 values"),
        ("--mean 124,116,104", "--scale 255"),
        ("--scale 0.0039", "--scale"),
        ("--root nowhere", "--root nowhere"),
    ],
)
def test_bad_flags(cli, flags, message):
    result = cli(f"{EXPORT} --random-weights --input x:1,3,height=8,8 {flags}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr and "Probing" not in result.stderr
    assert not Path("out").exists()


def test_another_projects_module_of_the_same_name_is_not_taken():
    for gain in (2, 3):
        Path(f"p{gain}").mkdir()
        Path(f"p{gain}/nets.py").write_text(f"{LAYERS}\nnet = Scale({gain})")
        assert load_source("nets:net", SourceSettings(root=f"p{gain}")).model.gain == gain


def test_a_missing_import_and_a_stub_in_use_are_explained(cli):
    export = "export research.main:Net --root repo"
    assert "--stub-module imp" in cli(export).stderr
    assert "--stub-module gone" in cli(f"{export} --stub-module imp").stderr
    assert "cannot be stubbed" in cli(f"export research.main:uses_stub {CODE_FLAGS}").stderr


def test_a_misspelt_setting_and_weights_for_a_live_model():
    with pytest.raises(truecast.UsageError, match="nearest is 'precision'"):
        truecast.export(torch.nn.ReLU(), torch.rand(2), precisoin="int8")
    with pytest.raises(truecast.UsageError, match="left as it is"):
        truecast.export(torch.nn.ReLU(), torch.rand(2), set={"inplace": True})


FOR_A_GPU = """
import torch
from {layers} import Scale

class Net(torch.nn.Module):
    def __init__(self, device="cuda"):
        super().__init__()
        self.modules = [Scale(3)]
        self.head = torch.nn.Linear(4, 2).to(device)
        self.shift = torch.ones(2).cuda()

    def forward(self, x):
        return self.modules[0](self.head(x)) + self.shift
"""


@pytest.mark.parametrize("layers", [".layers", "..research.layers", "research.layers"])
def test_a_file_of_a_repository_needs_no_root(cli, layers):
    Path("repo/research/gpu.py").write_text(FOR_A_GPU.format(layers=layers))
    weights = torch.nn.Linear(4, 2).state_dict(prefix="head.")
    torch.save(weights, "w.pt")
    assert cli("export repo/research/gpu.py:Net -c w.pt --input x:1x4 -o out").exit_code == 0
    x = torch.rand(1, 4)
    expected = 3 * (x @ weights["head.weight"].T + weights["head.bias"]) + 1
    torch.testing.assert_close(truecast.load("out")(x), expected)


class MakesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


def test_a_program_runs_no_pickle_unless_trusted(cli):
    torch.export.save(torch.export.export(torch.nn.Linear(4, 2), (torch.rand(1, 4),)), "a.pt2")
    torch.save(MakesAFile(), pickled := io.BytesIO())
    with ZipFile("a.pt2") as whole, ZipFile("b.pt2", "w") as changed:
        for name in whole.namelist():
            is_example = "sample_inputs" in name
            changed.writestr(name, pickled.getvalue() if is_example else whole.read(name))
    assert "--trust-pickle" in cli("export b.pt2").stderr and not Path("ran").exists()
    cli("export b.pt2 --trust-pickle")
    assert Path("ran").exists()


def test_the_recipe_does_not_name_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "repo"))
    assert cli(f"{EXPORT} --random-weights --input x:1x3x4x4").exit_code == 0
    assert "repo" not in Path("out/recipe.json").read_text()
    assert cli("build out/recipe.json").exit_code == 0


@pytest.mark.parametrize(("content", "cause"), [("", "empty"), ("<!DOCTYPE html>", "web page")])
def test_a_failed_download_is_named(cli, content, cause):
    Path("w.pth").write_text(content)
    assert cause in cli(f"{EXPORT} -c w.pth --input x:1x3x4x4").stderr


ANNOTATED = """
from typing import TYPE_CHECKING
import torch

if TYPE_CHECKING:
    from torch import Tensor

class Gain(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

class Net(torch.nn.Module):
    def __init__(self, width: int, start: Tensor | None = None):
        super().__init__()
        self.body, self.gain = torch.nn.Linear(4, width), Gain()

    def forward(self, x: Tensor) -> Tensor:
        return self.gain(self.body(x))

def body_of(model: Net, x: Tensor) -> Tensor:
    return model.body(x)

def error(output: Tensor, reference: Tensor) -> float:
    return float(abs(output - reference).max())
"""


def test_annotations_that_only_a_type_checker_can_resolve(cli):
    Path("typed.py").write_text(ANNOTATED)
    Path("config.yaml").write_text("width: 3")
    np.save("rows.npy", np.ones((4, 4), "float32"))
    source = "typed.py:Net --config config.yaml --random-weights"
    for line in (
        f"export {source} --input x:batch=1,4 -o whole",
        f"verify whole --against {source}",
        f"eval whole --data rows.npy --metric typed.py:error --against {source}",
        f"export {source} --input x:1,4 --wrap typed.py:body_of -o part",
        f"export {source} --input x:1,4 --plugin gain=Gain -o with_node",
    ):
        result = cli(line)
        assert result.exit_code == 0, (line, result.stderr)
