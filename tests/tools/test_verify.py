import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import openvino
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16

import truecast
from truecast.bundle.writing import sha256

FLAGS = "--mean 0.5,0.4,0.3 --std 0.1 --judge-as logits"


def test_a_stock_export_that_dropped_a_branch_fails(cli, project):
    line = f"verify {project.stock_export('stock.onnx')} --against {project.source}"
    result = cli(line)
    assert result.exit_code == 1 and "failed: on typical values at" in result.stdout
    result = cli(f"{line} --input image:batch=1..16,3,8,8 --verify-at batch=11 --json")
    (verdict,) = json.loads(result.stdout)["files"]
    assert (result.exit_code, verdict["status"]) == (0, "passed")
    assert {1, 11, 16} <= {each["sizes"]["batch"] for each in verdict["checks"]}
    for check in verdict["checks"]:
        assert check["mean_abs_error"] <= check["max_abs_error"] < 1e-3 and check["cosine"] > 0.9999


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_a_miss_names_the_first_module_that_departs(project, suffix):
    path = project.stock_export("other.onnx", "other", free=False)
    if suffix == ".xml":
        openvino.save_model(openvino.convert_model(path), path := path.with_suffix(suffix), False)
    found = truecast.verify(path, project.model)
    assert not found.passed and "is 'body.1'; 'body.0' is still there" in found.files[0].reason


def test_the_reference_may_be_a_file(project):
    right, wrong = (
        project.stock_export("fixed.onnx", free=False),
        project.stock_export("other.onnx", "other", False),
    )
    first, second = truecast.verify([right, wrong], project.bundle).files
    assert (first.status, second.status) == ("passed", "failed")
    assert "first tensor of the reference" in second.reason


def test_a_vendors_lossy_file_needs_data(cli, project):
    model = onnx.load(project.stock_export("stock.onnx"))
    for weight in (each for each in model.graph.initializer if len(each.dims) == 4):
        coarse = onnx.numpy_helper.to_array(weight).round(3)
        weight.CopyFrom(onnx.numpy_helper.from_array(coarse, weight.name))
    onnx.save(convert_float_to_float16(model), "half.onnx")
    line = f"verify half.onnx --against {project.source} --input image:batch=1..4,3,8,8 {FLAGS}"
    result = cli(line)
    assert (
        result.exit_code == 1
        and "unverified: it is lossy" in result.stdout
        and "KL" in result.stdout
    )
    assert "passed: inside the budget on 131" in cli(f"{line} --data {project.data}").stdout
    assert (
        "failed: outside the budget"
        in cli(f"{line} --data {project.data} --budget logits=1e-12").stdout
    )


def test_a_lossy_file_that_dropped_a_branch_does_not_pass_on_data_that_avoids_it(cli, project):
    onnx.save(convert_float_to_float16(onnx.load(project.stock_export("stock.onnx"))), "half.onnx")
    result = cli(f"verify half.onnx --against {project.source} --data {project.data} {FLAGS}")
    assert result.exit_code == 1 and "may lack a branch" in result.stdout


def test_a_bundle_against_its_model_and_another(project):
    assert truecast.verify(project.bundle, project.source).passed
    found = truecast.verify(project.bundle, project.code["other"]())
    assert [each.status for each in found.files] == ["failed", "failed"]


def test_a_bundle_alone_needs_no_torch(project):
    code = (
        "import sys, truecast; print(truecast.verify(sys.argv[1]).passed, 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, project.bundle], capture_output=True, text=True
    )
    assert done.stdout.split() == ["True", "False"]


def test_a_bundle_alone_with_data_is_judged_on_unseen_samples(project):
    found = truecast.verify(project.bundle, data=project.data)
    assert found.passed and not found.notes
    assert found.files[1].losses[0].samples == 131 - project.manifest.data.calibration


def test_a_machine_that_computes_otherwise_is_found_out(cli, project, tmp_path):
    folder = shutil.copytree(project.bundle, tmp_path / "copy")
    assert "only that this machine computes" in cli("verify copy").stdout
    shutil.copy(project.stock_export("other-free.onnx", "other"), tmp_path / "wrong.onnx")
    shutil.copy(project.folder / "other-free.onnx.data", tmp_path)
    onnx.save(onnx.load("wrong.onnx"), folder / "model.w8.onnx")
    result = cli("verify copy")
    assert result.exit_code == 1 and "has changed since" in result.stderr
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["artifacts"][1]["files"]["model.w8.onnx"] = sha256(folder / "model.w8.onnx")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    result = cli("verify copy")
    assert result.exit_code == 1 and "times as far from PyTorch's" in result.stdout


@pytest.mark.parametrize("keep", [None, 40])
def test_samples_are_stored_only_on_request(tmp_path, keep):
    model, data = torch.nn.Linear(64, 64).eval(), [(torch.rand(1, 64),) for _ in range(64)]
    truecast.export(model, data[0], out=tmp_path, data=data, precision="w8", keep_samples=keep)
    stored = np.load(tmp_path / "checks.npz").values()
    count = sum(any(e.size and np.allclose(e, x, atol=0.1) for e in stored) for (x,) in data)
    (verdict,) = truecast.verify(tmp_path).files
    assert count == (keep or 0) and verdict.status == "passed"
    assert [each.samples for each in verdict.losses] == [keep] * bool(keep)
