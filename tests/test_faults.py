"""The real command, in real processes, meeting signals, full disks and limits."""

import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import sys
import time
import zlib
from itertools import cycle
from pathlib import Path

import psutil
import pytest
import torch
from support import can_unshare

import truecast
from truecast.scratch import scratch

CODE = """
import os, pathlib, torch
class Net(torch.nn.Linear):
    def __init__(self, width=4):
        super().__init__(4, width)
class Blur(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 3, 1, 1)
"""
# Sends the signal to the command itself as it prints a stage, or just before it publishes.
STRIKE = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
from truecast import api, cli
from truecast.bundle import writing
stage, number = os.environ["STAGE"], int(os.environ["SIGNAL"])
def striking(function, is_due):
    def call(*args, **kwargs):
        if is_due(*args):
            os.kill(os.getpid(), number)
        return function(*args, **kwargs)
    return call
sys.stderr.write = striking(sys.stderr.write, lambda text: stage in text)
writing._swapped = striking(writing._swapped, lambda *_: stage == "Publishing")
cli.main()
"""
EXPORT = ["export", "net.py:Net", "--random-weights", "--input", "input:1x4", "-o", "out"]
COMMAND = [sys.executable, "-m", "truecast"]


@pytest.fixture
def earlier(cli, tmp_path):
    """Checks that the bundle which was there is as it was, and that nothing else is left."""
    Path("net.py").write_text(CODE)
    shutil.copytree(Path(__file__).with_name("bundles") / "version-1", "out")
    before = {each.name: each.read_bytes() for each in Path("out").iterdir()}

    def strays():
        owned = (each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(tmp_path))
        return [*(each for each in owned if each.pid != os.getpid()), *tmp_path.glob(".truecast-*")]

    def check():
        deadline = time.monotonic() + 20
        while strays() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not strays()
        assert {each.name: each.read_bytes() for each in Path("out").iterdir()} == before

    return check


STAGES = (
    "Probing the model",
    "Capturing",
    "Writing ONNX",
    "Checking",
    "Building",
    "Timing",
    "Publishing",
)


# The first two share their handler, so they take turns.
@pytest.mark.parametrize(
    ("stage", "number"),
    [*zip(STAGES, cycle([signal.SIGINT, signal.SIGTERM])), *zip(STAGES, cycle([signal.SIGKILL]))],
)
def test_a_signal_at_each_stage(earlier, stage, number):
    command = "optimize" if stage in ("Building", "Timing") else "export"
    line = [sys.executable, "-c", STRIKE, command, *EXPORT[1:], "--target", "onnx"]
    settings = os.environ | {"STAGE": stage, "SIGNAL": str(int(number))}
    done = subprocess.run(line, env=settings, capture_output=True, text=True)
    assert done.returncode == (-9 if number == signal.SIGKILL else 130)
    assert "Traceback" not in done.stderr
    earlier()


def test_a_worker_that_is_stuck_in_native_code_dies_with_its_caller(earlier, tmp_path):
    Path("sitecustomize.py").write_text(
        "import ctypes, os, sys\n"
        "def hook(event, arguments):\n"
        "    is_worker = 'truecast.workers' in sys.orig_argv\n"
        "    if is_worker and event == 'import' and arguments[0] == 'onnxruntime':\n"
        "        os.kill(os.getppid(), 9), ctypes.PyDLL(None).sleep(100)\n"
        "sys.addaudithook(hook)\n"
    )
    done = subprocess.run([*COMMAND, *EXPORT], env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == -9
    earlier()


def test_what_a_power_cut_left_is_swept_and_the_next_run_works(earlier, cli):
    Path(f".truecast-0a1b-{time.time_ns() - 10**11}-x/work-0").mkdir(parents=True)
    assert cli(" ".join(EXPORT)).exit_code == 0
    assert truecast.verify("out").passed and not list(Path().glob(".truecast-*"))
    assert json.loads(Path("out/manifest.json").read_text())["model"] == "Net"


def test_two_runs_with_one_output(earlier, tmp_path):
    with scratch(tmp_path, claim=tmp_path / "out") as first:
        done = subprocess.run([*COMMAND, *EXPORT], capture_output=True, text=True)
        assert done.returncode == 2 and "another run is writing" in done.stderr and first.exists()
    earlier()


@pytest.mark.skipif(not can_unshare(), reason="it needs user namespaces")
@pytest.mark.parametrize(
    ("mounting", "message"),
    [
        ("mount -t tmpfs -o size=1m none disk && cp -r out disk", "is full"),
        ("mount --bind . disk && mount -o remount,bind,ro disk", "is read-only"),
    ],
)
def test_a_full_disk_and_a_read_only_folder(earlier, mounting, message):
    Path("disk").mkdir()
    line = f"{' '.join(COMMAND + EXPORT[:4])} input:batch,4 --arg width=20000 -o disk/out"
    after = "echo $?; diff -r out disk/out && ls -a disk | grep -c ^.truecast"
    script = f"{mounting} && {{ {line}; {after}; }}"
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["2", "0"] and message in done.stderr
    earlier()


def test_paths_with_spaces_quotes_and_other_scripts(tmp_path):
    folder = tmp_path / 'it\'s a "модель" 模型 $(x) *'
    folder.mkdir()
    (folder / "my net.py").write_text(CODE)
    torch.save(torch.nn.Linear(4, 4).state_dict(), folder / "вес 1.pt")
    settings = {"checkpoint": folder / "вес 1.pt", "inputs": "input:1x4", "target": "onnx,openvino"}
    bundle = truecast.export(
        f"{folder / 'my net.py'}:Net", out=folder / "出 力", file_name="a 'b'", **settings
    )
    assert truecast.verify(bundle).passed and truecast.build(bundle.path / "recipe.json").passed
    exec(bundle.loading_code, space := {"input": torch.ones(1, 4).numpy()})
    assert space["outputs"][0].shape == (1, 4)


@pytest.mark.parametrize("path", ["../net.py", "/etc/hostname", "other.onnx"])
def test_a_manifest_that_points_elsewhere(earlier, cli, path):
    manifest = json.loads(Path("out/manifest.json").read_text())
    manifest["artifacts"][0]["path"] = path
    Path("out/manifest.json").write_text(json.dumps(manifest))
    for line in ("verify out", "inspect out", " ".join(EXPORT)):
        assert cli(line).exit_code == 2
    assert Path("net.py").exists() and Path("out/model.onnx").exists()


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (6 * 10**9,) * 2)

    return subprocess.run(
        [*COMMAND, *arguments], preexec_fn=cap, timeout=240, capture_output=True, text=True
    )


BLUR = ("export", "net.py:Blur", "-o", "blur", "--input")


@pytest.mark.long
def test_a_huge_range_is_probed_as_far_as_memory_allows(earlier):
    done = capped(*BLUR, "x:1,3,height=1..100000,width=1..100000")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*BLUR, "x:1x3x900000x900000"), "for the inputs alone"),
        (
            (*BLUR, "x:1,3,height,width", "--verify-at", "height=900000,width=900000"),
            "for the inputs alone",
        ),
        ((*BLUR, "x:1x3x8x8", "--precision", "w8", "--data", "bomb.png"), "over 150000000 pixels"),
        (("build", "huge.yaml"), "is over 1048576 bytes"),
    ],
)
def test_past_a_limit_comes_a_refusal(earlier, arguments, message):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 13000, 13000, 8, 2, 0, 0, 0))
    Path("bomb.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    Path("huge.yaml").write_text("#" * 2**21)
    done = capped(*arguments)
    assert done.returncode == 2 and message in done.stderr
