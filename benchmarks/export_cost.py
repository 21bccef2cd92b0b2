"""What `truecast.export` costs, checks included, beside a stock export with a free batch.

    uv run python benchmarks/export_cost.py [TIMM_NAME]

Each export runs in a fresh process, and is timed from the call to its return.
"""

import subprocess
import sys
from statistics import median

ROUNDS = 3
SCRIPT = """
import sys, tempfile, time, truecast, timm, torch
model = timm.create_model(sys.argv[1], pretrained=True).eval()
example, free = (torch.randn(1, 3, 224, 224),), {{"x": {{0: "batch"}}}}
with tempfile.TemporaryDirectory() as folder:
    start = time.perf_counter()
    {}
    print(time.perf_counter() - start)
"""
CALLS = {
    "stock": "torch.onnx.export(model, example, folder + '/m', dynamic_shapes=free, verbose=False)",
    "truecast": "truecast.export(model, example, out=folder, dynamic=free)",
}


def seconds(call, name):
    command = [sys.executable, "-c", SCRIPT.format(call), name]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "resnet50.a1_in1k"
    rounds = [[seconds(call, name) for call in CALLS.values()] for _ in range(ROUNDS)]
    for stock, ours in rounds:
        print(f"stock {stock:.1f} s, truecast {ours:.1f} s")
    print(f"median ratio {median(ours / stock for stock, ours in rounds):.2f}")
