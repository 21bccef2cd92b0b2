import inspect
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import assert_gives_answers, stock_runner
from torch import nn

import truecast
from truecast.settings import SourceSettings
from truecast.sources import load_source


def small_cnn():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def export_cnn(out, model=None, **settings):
    dynamic = {"input": {0: ("batch", 1, 16), 2: ("height", 8, 100_000)}}
    example = (torch.randn(1, 3, 12, 12),)
    return truecast.export(model or small_cnn(), example, out=out, dynamic=dynamic, **settings)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model = small_cnn().eval()
    out = tmp_path_factory.mktemp("a b'é") / "bundle"
    return model, export_cnn(out, model, target="openvino,onnx", metadata={"team": "<b>vision"})


def test_public_names():
    assert {"export", "optimize", "load", "TruecastError"} <= set(truecast.__all__)
    public = [getattr(truecast, name) for name in truecast.__all__]
    assert all(public)
    functions = filter(inspect.isfunction, public)
    assert "model" in {name for each in functions for name in inspect.signature(each).parameters}


def test_the_manifest_is_all_that_a_stock_runtime_needs(exported):
    model, bundle = exported
    manifest = json.loads((bundle.path / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["best"]) == (2, "openvino-fp32")
    assert manifest["metadata"] == {"team": "<b>vision"}
    assert manifest["probing"]["sizes"]["batch"][-1] == 16
    assert manifest["probing"]["sizes"]["height"][0] == 8
    for artifact in manifest["artifacts"]:
        assert (artifact["status"], artifact["verified_on"]) == (
            "verified",
            f"{artifact['runtime']} CPU",
        )
        assert_gives_answers(bundle, model, [(torch.randn(5, 3, 31, 12),)], artifact["id"])
    names = {each.name for each in bundle.path.iterdir()}
    assert names == {"manifest.json", "report.html", "checks.npz", "recipe.json"} | {
        "model.onnx",
        "model.xml",
        "model.bin",
    }
    assert [each.name for each in bundle.path.parent.iterdir()] == ["bundle"]


def test_the_printed_code_runs(exported):
    model, bundle = exported
    x = torch.randn(2, 3, 12, 12)
    for best in ("openvino-fp32", "onnxruntime-fp32"):
        chosen = truecast.Bundle(bundle.path, bundle.manifest.model_copy(update={"best": best}))
        exec(chosen.loading_code, names := {"input": x.numpy()})
        np.testing.assert_allclose(names["outputs"][0], model(x).detach(), atol=1e-5)


def test_nothing_private_enters_a_file(exported):
    _, bundle = exported
    private = [Path(__file__).name, str(Path.cwd()), str(bundle.path.parent.parent), sys.prefix]
    for file in bundle.path.iterdir():
        for text in (*private, "site-packages", "stack_trace", ".truecast-"):
            assert text.encode() not in file.read_bytes(), (file.name, text)


def test_load(exported):
    model, bundle = exported
    loaded, x = truecast.load(bundle), torch.randn(3, 3, 9, 12)
    torch.testing.assert_close(loaded(x), model(x))
    assert isinstance(
        truecast.load(str(bundle.path), "onnxruntime-fp32")(input=x.numpy()), np.ndarray
    )
    for bad in (torch.zeros(17, 3, 9, 12), torch.zeros(1, 3, 9, 13), x.byte()):
        with pytest.raises(truecast.UsageError, match="'input' must"):
            loaded(bad)


def test_load_needs_no_torch(exported):
    code = (
        "import sys, numpy, truecast;"
        "truecast.load(sys.argv[1])(numpy.ones((1, 3, 12, 12), 'float32'));"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, exported[1].path], check=True)


def test_load_refuses_what_is_not_as_it_was_written(tmp_path):
    bundle = export_cnn(tmp_path)
    with bundle.best_path.open("ab") as file:
        file.write(b"\0")
    with pytest.raises(truecast.CheckError, match="has changed"):
        truecast.load(bundle)
    path = tmp_path / "manifest.json"
    original = path.read_text()
    for old, new, message in [
        ('"model.onnx"', '"../model.onnx"', "outside the bundle"),
        ('"format_version": 2', '"format_version": 3', "upgrade truecast"),
        ("{", "", "not JSON"),
    ]:
        path.write_text(original.replace(old, new))
        with pytest.raises(truecast.UsageError, match=message):
            truecast.load(tmp_path)


def test_the_model_and_torch_are_left_as_they_were(tmp_path):
    model = small_cnn().train()
    model[2].eval()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    example = (torch.randn(1, 3, 12, 12),)
    random_state, iterate = torch.get_rng_state(), torch.Tensor.__iter__
    bundle = truecast.export(model, example, out=tmp_path, threads=2)
    assert [module.training for module in model][:3] == [True, True, False]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (torch.is_grad_enabled(), torch.get_num_threads()) == (True, 1)
    assert torch.Tensor.__iter__ is iterate
    assert "eval mode" in bundle.manifest.repairs[0].detail
    assert_gives_answers(bundle, model.eval(), [example])


def test_only_a_bundle_is_replaced(tmp_path):
    first = export_cnn(tmp_path / "out").manifest.artifact().files
    assert export_cnn(tmp_path / "out").manifest.artifact().files != first
    (tmp_path / "out" / "notes.txt").write_text("mine")
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    for out in (tmp_path / "out", tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(truecast.UsageError, match="another output folder"):
            export_cnn(out)
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    truecast.load(tmp_path / "out")


def test_a_failed_run_leaves_the_earlier_bundle_whole(tmp_path):
    export_cnn(tmp_path / "out")
    before = {each.name: each.read_bytes() for each in (tmp_path / "out").iterdir()}
    with pytest.raises(truecast.ExportError):
        export_cnn(tmp_path / "out", nn.Sequential(nn.Flatten(), nn.Linear(432, 2)))
    assert {each.name: each.read_bytes() for each in (tmp_path / "out").iterdir()} == before
    assert len(list(tmp_path.iterdir())) == 1


@dataclass
class Result:
    total: torch.Tensor
    nothing: None
    parts: dict


class ManyArguments(nn.Module):
    def forward(self, a, unused, pair, scale=1.0, *, mode="add", mask=None):
        total = (a + pair[0] if mode == "add" else a - pair[0]) * scale * mask
        return Result(
            total, None, {"a": a, "again": total, "count": a.shape[0], "list": [pair[1] + 1]}
        )


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_arguments_and_results_of_any_form(target, tmp_path):
    a, unused, first, second, mask = torch.randn(5, 2, 3)
    example = {
        "mask": mask,
        "mode": "sub",
        "pair": (first, second),
        "a": a,
        "unused": unused,
        "scale": 2.0,
    }
    bundle = truecast.export(torch.compile(ManyArguments()), example, out=tmp_path, target=target)
    assert [each.name for each in bundle.manifest.inputs] == [
        "a",
        "unused",
        "pair_0",
        "pair_1",
        "mask",
    ]
    names = [each.name for each in bundle.manifest.outputs]
    assert names == ["total", "parts_a", "parts_again", "parts_count", "parts_list_0"]
    total = (a - first) * 2 * mask
    outputs = truecast.load(bundle)(a, unused, first, second, mask=mask)
    torch.testing.assert_close(outputs, (total, a, total, torch.tensor(2), second + 1))


@pytest.mark.parametrize("opset", [17, 18, 23])
def test_the_opset_asked_for_is_written(opset, tmp_path):
    written = onnx.load(export_cnn(tmp_path, opset=opset).best_path)
    assert [(each.domain, each.version) for each in written.opset_import] == [("", opset)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "coreml"}, "not one of onnx, openvino"),
        ({"precision": "int3"}, "not one of fp32"),
        ({"target": "openvino", "precision": "int8-dynamic"}, "is not one of"),
        ({"judge_as": {"boxes": "image"}}, "no output 'boxes'"),
        ({"judge_as": "picture"}, "judge_as"),
        ({"threads": 0}, "threads"),
        ({"precission": "int8"}, "precission"),
        ({"dynamic": {"y": {0: "batch"}}}, "the inputs are"),
        ({"dynamic": {"input": {7: "batch"}}}, "no axis 7"),
        ({"dynamic": {"input": {0: ("batch", 4, 2)}}}, "low <= high"),
        ({"dynamic": {"input": {0: ("batch", 2, 4)}}}, "outside its range"),
        ({"example": (torch.zeros(1, 4, 12, 12),)}, "fails on the example"),
        ({"example": {"x": torch.zeros(1)}}, "does not fit forward"),
    ],
)
def test_bad_usage_names_its_cause(settings, message, tmp_path):
    with pytest.raises(truecast.UsageError, match=message):
        truecast.export(
            small_cnn(), **{"example": (torch.ones(1, 3, 12, 12),)} | settings, out=tmp_path / "o"
        )
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_gives_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(truecast.UsageError, match=r'pip install "\.\[openvino\]"'):
        export_cnn(tmp_path, target="openvino")


SCRIPT = """
import torch, truecast
print("started")
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.stack([row / row.norm() for row in x]) * len(x)
truecast.export(Model(), (torch.rand(1, 4),), out="out", dynamic={"x": {0: "batch"}})
"""


def test_a_class_in_main_with_no_guard_and_no_source(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("started\n", "")
    np.testing.assert_allclose(
        stock_runner(tmp_path / "out")(torch.ones(3, 4))[0], np.full((3, 4), 1.5)
    )


@pytest.mark.skipif("TRUECAST_IAT" not in os.environ, reason="needs the published IAT checkpoints")
def test_iat_on_openvino(tmp_path):
    code = Path(__file__).parents[1] / "examples" / "iat" / "model.py"
    weights = Path(os.environ["TRUECAST_IAT"]) / "best_Epoch_lol_v1.pth"
    model = load_source(f"{code}:IAT", SourceSettings(checkpoint=weights)).model.eval()
    inputs = "input:batch,3,height,width"
    bundle = truecast.export(model, inputs=inputs, out=tmp_path, target="openvino")
    assert_gives_answers(bundle, model, [(torch.rand(3, 3, 75, 131),)])


class Registry(dict):
    def __getitem__(self, name):
        return super().__getitem__(name)()


ACTIVATIONS = Registry(tanh=nn.Tanh)


def test_the_models_module_is_left_as_it_was(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return ACTIVATIONS["tanh"](x) * float(len(x)) * np.sqrt(x.shape[0])

    before = dict(globals())
    truecast.export(Model(), (torch.rand(2, 3),), out=tmp_path, dynamic={"x": {0: "batch"}})
    assert globals() == before
    assert dict(ACTIVATIONS.items()) == {"tanh": nn.Tanh}


def test_a_runtime_may_come_from_a_package_of_another_name(tmp_path, monkeypatch):
    version = metadata.version

    def with_gpu_package(name):
        return version({"onnxruntime": "absent", "onnxruntime-gpu": "onnxruntime"}.get(name, name))

    monkeypatch.setattr(metadata, "version", with_gpu_package)
    packages = {"onnxruntime": ["onnxruntime-gpu"]}
    monkeypatch.setattr(metadata, "packages_distributions", lambda: packages)
    bundle = truecast.export(torch.nn.Linear(2, 2), (torch.randn(1, 2),), out=tmp_path)
    assert bundle.manifest.environment.versions["onnxruntime"] == version("onnxruntime")
