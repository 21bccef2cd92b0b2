"""Pretrained models on ExecuTorch and as files for TensorRT, judged on photos they never saw.

    uv run python benchmarks/targets.py DATA WORK [MODEL:TARGET:PRECISIONS ...]

DATA is as for `peers.py`.
"""

import argparse
import time
from pathlib import Path

import truecast

# isort: split
import torch
from peers import LOSSES, in_batches
from workloads import load_workload

USUAL = [
    "resnet18.a1_in1k:executorch-xnnpack:fp32,int8",
    "resnet18.a1_in1k:executorch-openvino:fp32,int8",
    "vit_small_patch16_224.augreg_in21k_ft_in1k:tensorrt:fp16,int8",
]


def judge(job, data, work):
    name, target, precisions = job.split(":")
    start, settings = time.monotonic(), {"target": target, "precision": precisions}
    bundle = truecast.export(f"timm:{name}", data=data / "images" / "calib", out=work, **settings)
    print(f"{name} for {target}, in {time.monotonic() - start:.0f} s")
    workload, (loss, budget) = load_workload(name, data), LOSSES["logits"]
    samples = workload.samples("val")
    with torch.no_grad():
        expected = torch.cat([workload.model(*each) for each in in_batches(samples, 10)])
    for artifact in bundle.manifest.artifacts:
        run = truecast.load(bundle, artifact.id)
        for size in (1, 3):
            actual = torch.cat([run(*each) for each in in_batches(samples, size)])
            share = loss(expected, actual).mean() / budget
            print(f"  {artifact.id}, batch {size}: {share:.0%} of the budget")
        print(f"    {artifact.steps[-1:]} {artifact.details}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("jobs", nargs="*", default=USUAL)
    arguments = parser.parse_args()
    for job in arguments.jobs:
        judge(job, arguments.data, arguments.work)
