"""The five examples, at a small size, by the commands of their READMEs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import skimage.data
import torch
from PIL import Image
from support import stock_runner

from truecast.data.documents import read_document

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(cli):
    def copy(name, *flags):
        ignored = shutil.ignore_patterns("weights", "images", "*.truecast", "__pycache__")
        shutil.copytree(EXAMPLES / name, name, ignore=ignored)
        if Path(name, "prepare.py").exists():
            subprocess.run([sys.executable, f"{name}/prepare.py", *flags], check=True)
        return Path(name), Path(name, f"{name}.truecast")

    return copy


def built(cli, name, flags=""):
    result = cli(f"build {name}/recipe.yaml {flags}")
    assert result.exit_code == 0, result.stdout + result.stderr
    return result.stdout


def interface(path):
    model = onnx.load(path)
    ends = (*model.graph.input, *model.graph.output)
    shapes = {e.name: [d.dim_value or None for d in e.type.tensor_type.shape.dim] for e in ends}
    return next(each.version for each in model.opset_import if not each.domain), shapes


@pytest.mark.long
def test_encoder(cli, example):
    _, out = example("encoder", "--image", "112")
    recipe = Path("encoder/recipe.yaml")
    recipe.write_text(recipe.read_text().replace("448", "112"))
    printed = built(cli, "encoder", "--with bench.iterations=5")
    wanted = 17, {"pixel_values": [None, 3, 112, 112], "embeddings": [None, 64, 128]}
    files = sorted(out.glob("*/*.onnx"))
    assert len(files) == 4 and all(interface(each) == wanted for each in files)
    assert (out / "onnx/model.int8.onnx").stat().st_size < 0.5 * (
        out / "onnx/model.onnx"
    ).stat().st_size
    assert "--optShapes=pixel_values:4x3x112x112 --maxShapes=pixel_values:16x3x112x112" in printed
    timed = json.loads((out / "onnx/results.json").read_text())["bench"]["files"]
    assert [Path(each["file"]).name for each in timed] == [
        "PyTorch",
        "model.onnx",
        "model.int8.onnx",
    ]


@pytest.mark.skipif("TRUECAST_IAT" not in os.environ, reason="needs the published IAT checkpoints")
@pytest.mark.long
def test_iat(cli, example):
    folder, out = example("iat")
    (folder / "weights").symlink_to(os.environ["TRUECAST_IAT"])
    built(cli, "iat", "--only lol_v1")
    checks = json.loads((out / "lol_v1/manifest.json").read_text())["artifacts"][0]["checks"]
    sizes = {tuple(each["sizes"].values()) for each in checks}
    assert sizes >= {(1, 256, 256), (1, 512, 512), (1, 768, 1024), (3, 256, 256)}
    small = "--with verify_at=[] --with inputs=input:batch,3,height=16..64..160,width=16..64..160"
    built(cli, "iat", f"--only exposure --only lol_v2 {small}")
    expected = np.load(folder / "weights" / "expected.npz")
    for name in ("exposure", "lol_v1", "lol_v2"):
        outputs = stock_runner(out / name)(torch.from_numpy(expected["input"]))
        for output, actual in zip(("mul", "add", "enhanced"), outputs, strict=True):
            np.testing.assert_allclose(actual, expected[f"{name}_{output}"], atol=1e-4)
    Image.fromarray(dark := skimage.data.coffee() // 8).save("dark.png")
    assert cli(f"run {out}/lol_v1 dark.png -o bright.png").exit_code == 0
    bright = np.asarray(Image.open("bright.png"))
    assert bright.shape == dark.shape and bright.mean() > 3 * dark.mean()


@pytest.mark.long
def test_zoo(cli, example):
    folder, out = example("zoo")
    photos = {"n02123045": skimage.data.chelsea(), "n07920052": skimage.data.coffee()}
    for synset, photo in photos.items():
        (folder / "images" / "val" / synset).mkdir(parents=True)
        for k in range(33):
            Image.fromarray(photo[k:, k:]).save(folder / "images" / "val" / synset / f"{k}.JPEG")
    built(
        cli,
        "zoo",
        "--with bench.iterations=3 --with file_name=net --with inputs=x:batch=1..8,3,224,224",
    )
    assert sorted(each.name for each in out.glob("*.pte")) == [
        "net.int8.openvino.pte",
        "net.openvino.pte",
    ]
    assert (out / "net.int8.openvino.pte").stat().st_size < 0.4 * (
        out / "net.openvino.pte"
    ).stat().st_size
    pytorch, exact, small = json.loads((out / "results.json").read_text())["eval"]["files"]
    assert exact["top1"] == pytorch["top1"] and small["top5"]["value"] > 0.9
    assert small["samples"] == 66 - 16


@pytest.mark.long
def test_projector(cli, example):
    _, out = example("projector", "--small")
    built(cli, "projector")
    assert interface(out / "vision.onnx")[1] == {
        "pixel_values": [1, 3, 224, 224],
        "vision_embeds": [1, 256, 512],
    }
    results = json.loads((out / "results.json").read_text())
    ours, vendors = (file["checks"][0] for file in results["comparison"]["files"])
    assert ours["max_abs_error"] < 1e-4 < vendors["max_abs_error"] and vendors["cosine"] > 0.999
    ours, vendors = results["graphs"].values()
    assert "float16" in vendors["weight_types"] and ours["size_bytes"] > 1.9 * vendors["size_bytes"]


@pytest.mark.long
def test_stereo(cli, example):
    folder, out = example("stereo")
    inputs = dict.fromkeys(("left", "right"), "1,3,height=480,width=736")
    assert "trtexec --onnx=stereo.onnx" in built(
        cli, "stereo", f"--with 'inputs={json.dumps(inputs)}'"
    )
    (node,) = (each for each in onnx.load(out / "stereo.onnx").graph.node if each.domain)
    numbers = {each.name: each.i for each in node.attribute if each.type == each.INT}
    assert (node.op_type, numbers) == (
        "FFSGWCVolume",
        {"max_disp": 48, "cv_group": 8, "normalize": 1},
    )
    (side_file,) = out.glob("*.y*ml")
    assert read_document(side_file) == {
        "image_size": [480, 736],
        "max_disp": 192,
        "cv_group": 8,
        "valid_iters": 8,
        "normalize": True,
        "mixed_precision": True,
    }
    pair = (np.asarray(Image.open(folder / f"weights/{side}.png"))[:480, :736] for side in inputs)
    (disp,) = stock_runner(out)(
        *(torch.tensor(each).permute(2, 0, 1)[None].float() for each in pair)
    )
    truth = np.load(folder / "weights/disparities.npy")[:480, :736]
    assert np.median(np.abs(disp[0, 0] - truth)[np.isfinite(truth)]) < 3
    result = cli(
        f"build stereo/recipe.yaml --with 'inputs={json.dumps(inputs).replace('480', '500')}'"
    )
    assert result.exit_code == 2 and "not a multiple of 32" in result.stdout
