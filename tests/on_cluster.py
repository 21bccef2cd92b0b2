"""Run by `test_cluster.py`, in a network namespace with loopback only.

It starts two Ray nodes, neither of which can see the current folder, and ends them again.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
from PIL import Image

import truecast

ADDRESS = "127.0.0.2:6399"  # Ray would swap 127.0.0.1 for the machine's own address
CODE = """
import torch
from parts.layers import body
def net():
    torch.manual_seed(0)
    return body().eval()
def largest(output, label):
    return output.max()
"""
LAYERS = """
from torch import nn
class Gain(nn.Module):
    def forward(self, x):
        return 9 * x
def body():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.ReLU(), nn.Linear(64, 2), Gain())
"""
RECIPE = """
source: net.py:net
inputs: input:batch=1..8,3,8,8
data: photos
judge_as: logits
jobs:
  small: {precision: [fp32, w8], eval: true}
  timed: {bench: {iterations: 3}}
  refused: {precision: w8, budget: {logits: 1e-12}}
"""


@contextmanager
def cluster():
    ray = Path(sys.executable).with_name("ray")
    shared = "--block --disable-usage-stats "
    shared += "--num-cpus 1 --node-ip-address 127.0.0.2 --object-store-memory 200000000"
    with TemporaryDirectory(prefix="ray") as folder:
        head = f"--head --port 6399 --temp-dir {folder} --include-dashboard false"
        nodes = []
        try:
            for flags in (head, f"--address {ADDRESS} --resources '{{\"timing\": 1}}'"):
                script = f"mount -t tmpfs none '{Path.cwd()}' && cd /"
                script += f" && exec {ray} start {shared} {flags}"
                nodes.append(
                    node := subprocess.Popen(
                        ["unshare", "-m", "sh", "-c", script],
                        env=os.environ | {"HOME": folder, "PYTHONUNBUFFERED": "1"},
                        stdout=subprocess.PIPE,
                        text=True,
                    )
                )
                next(line for line in node.stdout if "--block" in line)
            yield [psutil.Process(each.pid) for each in nodes]
        finally:
            for node in reversed(nodes):
                family = psutil.Process(node.pid).children(recursive=True)
                node.terminate()
                node.wait()
                for each in psutil.wait_procs(family, timeout=5)[1]:
                    each.kill()


def killer(nodes, title):
    """Kills the first worker of the cluster that is doing this."""
    killed = []

    def watch():
        while not killed:
            time.sleep(0.01)
            for each in (child for node in nodes for child in node.children(recursive=True)):
                try:
                    if not killed and each.cmdline() and each.cmdline()[0].startswith(title):
                        each.send_signal(signal.SIGKILL)
                        killed.append(each.pid)
                except psutil.Error:
                    pass

    threading.Thread(target=watch, daemon=True).start()
    return killed


def findings(bundle):
    manifest = json.loads(Path(bundle, "manifest.json").read_text())
    tried = manifest["artifacts"] + manifest["rejected"]
    return {
        e["id"]: ([c["grade"] for c in e["checks"]], e["losses"][:1])
        for e in tried
        if "tuned" not in e["id"]
    }


def main():
    Path("parts").mkdir()
    for name, text in {"net.py": CODE, "parts/layers.py": LAYERS, "recipe.yaml": RECIPE}.items():
        Path(name).write_text(text)
    for number in range(600):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{number % 2}/{number}.png")
    torch.set_num_threads(1)
    search = {"inputs": "input:batch=1..8,3,8,8", "data": "photos", "judge_as": "logits"}
    search |= {"target": "onnx", "precision": "w8,int8-dynamic", "objective": "size"}
    scoring = {"against": "net.py:net", "metric": "net.py:largest", "threads": 1}
    local = truecast.optimize("net.py:net", out="local", **search)
    scores = truecast.eval(local, "photos", **scoring)
    built = truecast.build("recipe.yaml", overrides={"out": "here"})
    with cluster() as nodes:
        killed = killer(nodes, "ray::_Mirror.perform")
        remote = truecast.optimize(
            "net.py:net", out="remote", ray=ADDRESS, ray_resource="timing", **search
        )
        assert killed and findings(remote) == findings(local)
        assert remote.manifest.best == local.manifest.best != "onnxruntime-fp32"
        assert remote.manifest.environment.node and truecast.verify(remote).passed

        killed = killer(nodes, "ray::_score")
        sharded = truecast.eval(local, "photos", ray=ADDRESS, **scoring)
        assert killed and sharded.notes == scores.notes
        for a, b in zip(sharded.files, scores.files, strict=True):
            assert (a.samples, a.top1, a.agreement) == (b.samples, b.top1, b.agreement)
            assert abs(a.metrics["largest"].value - b.metrics["largest"].value) < 1e-3

        killed = killer(nodes, "ray::_on_node")
        there = truecast.build("recipe.yaml", overrides={"out": "there"}, ray=ADDRESS)
        assert killed and [job.status for job in there.jobs] == ["built", "built", "failed"], there
        assert there.jobs[2].error == built.jobs[2].error
        assert findings("there/small") == findings("here/small")
        assert there.jobs[0].eval.files[1].top1 == built.jobs[0].eval.files[1].top1
        assert (
            Path("there/timed/model.onnx").read_bytes()
            == Path("here/timed/model.onnx").read_bytes()
        )
        again = truecast.build("recipe.yaml", overrides={"out": "there"}, only="timed", ray=ADDRESS)
        assert again.jobs[0].status == "unchanged"


if __name__ == "__main__":
    main()
