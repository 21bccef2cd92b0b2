"""A runtime that crashes, hangs or is killed costs one candidate, and nothing phones home."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
from support import can_unshare

import truecast
from truecast.capture.eager import Eager
from truecast.capture.probing import Prober
from truecast.checks.store import save_arrays
from truecast.search import candidates
from truecast.search.timing import crowding, interleaved
from truecast.settings import Interface
from truecast.targets.runnable import Runnable
from truecast.workers.process import Worker
from truecast.workers.protocol import CALLER_PID_VARIABLE
from truecast.workers.tasks import Run

# Runs at the start of each worker, and makes the fault happen when OpenVINO is first imported.
FAULT = """
import ctypes, os, signal, sys, time
def hook(event, arguments):
    if event == "import" and arguments[0] == "openvino":
        {}
sys.addaudithook(hook)
"""


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("ctypes.string_at(0)", "crashed (SIGSEGV)"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "lack of memory"),
        ("bytearray(2**60)", "MemoryError"),
        ("time.sleep(1000)", "hung"),
    ],
)
def test_a_fault_costs_one_candidate(fault, reason, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT.format(fault))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if reason == "hung":
        monkeypatch.setattr(candidates, "_BUILD_PATIENCE", 0.02)
    manifest = truecast.optimize(
        torch.nn.Linear(4, 4), (torch.ones(1, 4),), out=tmp_path / "out"
    ).manifest
    assert [each.runtime for each in manifest.artifacts] == ["onnxruntime"]
    lost = [each for each in manifest.rejected if each.runtime == "openvino"]
    assert lost and all(reason in each.reason for each in lost)
    assert not [
        each for each in psutil.Process().children() if "truecast.workers" in each.cmdline()
    ]


def test_a_probe_that_outgrows_memory_is_skipped_and_not_blamed_on_the_model(tmp_path):
    class Greedy(torch.nn.Module):
        def forward(self, x):
            torch.empty(psutil.virtual_memory().available // 2 * (len(x) > 4), dtype=torch.uint8)
            return x + 1

    before = psutil.Process().rlimit(psutil.RLIMIT_DATA)
    prober = Prober(
        Eager(Greedy(), (torch.ones(2, 3),), {"x": {0: "batch"}}, Interface()), tmp_path, 0
    )
    assert prober.probe({"batch": 3}) and not prober.probe({"batch": 5})
    assert not prober.rejections and not prober.can_afford({"batch": 6}, ())
    assert psutil.Process().rlimit(psutil.RLIMIT_DATA) == before


def test_a_worker_ends_with_its_caller():
    worker = subprocess.run([sys.executable, "-m", "truecast.workers"], input=b"", timeout=60)
    assert worker.returncode == 0


def test_a_busy_worker_ends_with_a_caller_that_is_not_its_parent(tmp_path):
    (tmp_path / "slow.py").write_text("import os, time; os.write(2, b'.'); time.sleep(1000)")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as caller:
        environment = os.environ | {CALLER_PID_VARIABLE: str(caller.pid)}
        command = [sys.executable, "-m", "truecast.workers", "slow"]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as worker:
            try:
                assert worker.stderr.read(1) == b"."
                caller.kill()
                caller.wait()
                assert worker.wait(timeout=30) == 0
            finally:
                worker.kill()


def test_stdin_is_not_read_while_a_library_loads(tmp_path):
    """The library gets the line only if no other thread has a read pending."""
    library = "import os, time; time.sleep(0.5); os.write(2, os.read(0, 5))"
    (tmp_path / "library.py").write_text(library)
    command = [sys.executable, "-m", "truecast.workers", "library"]
    worker = subprocess.run(command, cwd=tmp_path, input=b"line\n", capture_output=True, timeout=60)
    assert (worker.returncode, worker.stderr) == (0, b"line\n")


def test_paths_reach_a_worker_whatever_its_stdio_encoding(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    (directory := tmp_path / "модель 模型 caf\udce9").mkdir()
    model = shutil.copy(Path(__file__).with_name("bundles") / "version-1/model.onnx", directory)
    inputs = save_arrays(directory / "inputs", [torch.ones(1, 4).numpy()])
    task = Run(file=Runnable(path=model), inputs=[inputs], folder=directory)
    with closing(Worker(tmp_path)) as worker:
        assert worker.call(task, 60) == [None]
    assert task.outputs_file(0).is_file()


def test_candidates_take_turns_after_a_warm_up():
    turns = []

    def timer(name):
        return lambda seconds: [turns.append(name) or turns.count(name)] if name != "dead" else []

    medians = interleaved({name: timer(name) for name in ("a", "b", "dead")}, rounds=3)
    assert medians == {"a": [2, 3, 4], "b": [2, 3, 4]}
    assert all(set(turns[k : k + 2]) == {"a", "b"} for k in range(0, 8, 2))


# Records, in every process, the setting that each runtime is imported with, and any use of sockets.
WATCH = """
import os, sys
SWITCHES = {"onnxruntime": "ORT_DISABLE_TELEMETRY",
            "openvino": "OPENVINO_TELEMETRY_OPTOUT", "nncf": "NNCF_CI"}
def hook(event, arguments):
    is_runtime = event == "import" and arguments[0] in SWITCHES
    if is_runtime or event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        with open(os.environ["LOG"], "a") as log:
            setting = is_runtime and f"{arguments[0]}={os.environ.get(SWITCHES[arguments[0]])}"
            print(setting or event, file=log)
        if not is_runtime:
            raise OSError("no network in this test")
sys.addaudithook(hook)
"""
JOB = """
import truecast, torch
data = [(torch.rand(1, 64),) for _ in range(64)]
model = torch.nn.Linear(64, 64)
truecast.optimize(model, data[0], data=data, out="out")
assert truecast.verify(truecast.export(model, data[0], out="out", target="openvino"), model).passed
"""


@pytest.mark.skipif(not (can_unshare() and shutil.which("strace")), reason="needs unshare, strace")
def test_telemetry_is_off_and_no_connection_is_attempted(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    (home := tmp_path / "home").mkdir()
    clean = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTHONPATH": str(tmp_path),
        "LOG": "log",
    }
    tracing = "strace --seccomp-bpf -f -o calls -e trace=connect,sendto,sendmsg,sendmmsg,exit_group"
    script = f'ip link set lo up && exec {tracing} "$0" -c "$1"'
    command = ["unshare", "-rn", "sh", "-c", script, sys.executable, JOB]
    subprocess.run(command, cwd=tmp_path, env=clean, check=True)
    calls = (tmp_path / "calls").read_text()
    assert "exit_group" in calls and "AF_INET" not in calls
    assert set((tmp_path / "log").read_text().split()) == {"onnxruntime=1", "openvino=1", "nncf=1"}
    stored = [each for each in home.rglob("*") if each.is_file() and "fontlist" not in each.name]
    assert not stored, "a client id was stored"


def test_a_crowded_machine_is_noted():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            notes = [note for _ in range(5) for note in crowding(psutil.cpu_count())]
        finally:
            busy.kill()
    assert "Other programs" in notes[0]
    assert crowding(0) == []
