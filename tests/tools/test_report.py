"""`report.html`, as a real browser shows it."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from networks import Function
from PIL import Image
from torch import nn

import truecast
from truecast.bundle.report import render_report

HOSTILE = "<script>document.title='ran'</script>$x^$"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "photos").mkdir()
    for number in range(64):
        pixels = np.random.default_rng(number).integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "photos" / f"<b onclick=x>{number}.png")
    layers = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3, 1))
    model = Function(lambda m, x: x + m.f(x) / 9 if len(x) < 3 else x * 0.9, f=layers).eval()
    settings = {
        "data": folder / "photos",
        "judge_as": "image",
        "pictures": True,
        "target": "tensorrt",
    }
    return truecast.export(
        model, inputs="x:batch=1..4,3,16,16", out=folder / "out", precision="int8", **settings
    )


def test_its_parts_in_order(bundle):
    page = (bundle.path / "report.html").read_text()
    parts = [
        "Verified",
        "Candidates",
        "batch=4",
        "test_report.py:",
        ">f.0<",
        "&lt;b onclick",
        "difference;",
        "import onnxruntime",
    ]
    places = [page.index(each) for each in parts]
    assert places == sorted(places) and page.count("data:image/png") == 9
    assert not re.search(r'(src|href)="(?!data:|#)', page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs Chromium")
@pytest.mark.parametrize(("scheme", "is_light"), [(1, True), (0, False)])
def test_in_a_browser(tmp_path, bundle, scheme, is_light):
    timing = truecast.bundle.manifest.Timing(p50_ms=2, round_medians_ms=[2], speedup=3)
    changes = {"model": HOSTILE, "sensitivity": {HOSTILE: 0.1}, "pytorch_timing": timing}
    changes["artifacts"] = [bundle.manifest.artifact().model_copy(update={"timing": timing})]
    (tmp_path / "page.html").write_text(render_report(bundle.manifest.model_copy(update=changes)))
    command = [
        *("chromium", "--headless", "--disable-gpu", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
        *(f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"),
        f"--blink-settings=preferredColorScheme={scheme}",
        *["--no-sandbox"] * (os.geteuid() == 0),
        (tmp_path / "page.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<script" not in dom and "<b onclick" not in dom and dom.count("&lt;script&gt;") == 3
    assert ">budget</text>" in dom and ">tensorrt-int8</text>" in dom
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("L"))
    assert (np.median(pixels) > 128) == is_light and pixels.std() > 10
