"""Time truecast's winner beside every usual recipe, each in its stock runtime.

    uv run python benchmarks/peers.py DATA WORK [MODEL ...] [--batch-size 8]

DATA holds `images/calib`, `images/val`, `sst2.tsv` and `iat/`. A MODEL is a name in `workloads.py`
or any timm model. Files and losses are kept in WORK, so a run can be resumed; times never are.
One rule holds for all: a file counts if its mean loss on the unseen samples is inside the budget.
"""

import argparse
import json
import logging
import sys
import time
import warnings
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, median

import truecast

# isort: split
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from peer_recipes import recipes
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS, load_workload

from truecast.bundle.manifest import Manifest
from truecast.checks.statistics import speed_ratio
from truecast.errors import summarize
from truecast.search.timing import interleaved
from truecast.workers.tasks import time_calls

THREADS = torch.get_num_threads()
ROUNDS = 16
TIMED_SENTENCES = 16
OPENVINO_DEFAULTS = {}
EXACT_SAMPLES = 8  # a peer's file in fp32 is judged on a few

# Written apart from truecast's own measures: for each kind, a loss for each row, and its budget.
LOSSES = {
    "logits": (
        lambda a, b: (a.softmax(-1) * (a.log_softmax(-1) - b.log_softmax(-1))).sum(-1),
        0.03,
    ),
    "embedding": (lambda a, b: 1 - torch.cosine_similarity(a, b, -1).mean(-1), 0.01),
    "image": (lambda a, b: (a - b).square().flatten(1).mean(1), 1e-4),
}


def stock_runner(path, options=None):
    if path.suffix == ".xml":
        config = {**(options or {}), "INFERENCE_NUM_THREADS": THREADS}
        compiled = openvino.Core().compile_model(path, "CPU", config)
        return lambda batch: compiled([x.numpy() for x in batch])[0]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = THREADS, 4
    for entry in (options or {}).items():
        settings.add_session_config_entry(*entry)
    session = onnxruntime.InferenceSession(path, settings)
    names = [each.name for each in session.get_inputs()]
    return lambda batch: session.run(None, dict(zip(names, map(np.asarray, batch), strict=True)))[0]


def ways_to_run(path):
    """By default OpenVINO computes in 16 bits where the CPU can. A peer may do either."""
    if path.suffix != ".xml":
        return {"": {}}
    usual = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    ways = {"": {"INFERENCE_PRECISION_HINT": "f32"}}
    return ways if usual == "f32" else ways | {f", run in {usual}": OPENVINO_DEFAULTS}


def in_batches(samples, size):
    """Sentences are padded to the longest of their batch."""
    groups = (samples[k : k + size] for k in range(0, len(samples) - size + 1, size))
    return [
        tuple(pad_sequence([x[0] for x in column], True) for column in zip(*group, strict=True))
        for group in groups
    ]


@cache
def peak_rates(folder):
    """Multiply-adds a second of a large matrix product, in fp32 and in int8."""
    size, rates = 1024, []
    for op, x, w, result in (
        ("MatMul", "float", np.float32, "float"),
        ("MatMulInteger", "uint8", np.int8, "int32"),
    ):
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": 20]> g ({x}[{size},{size}] x) '
            f"=> ({result}[{size},{size}] y) {{ y = {op}(x, w) }}"
        )
        weights = onnx.numpy_helper.from_array(np.ones((size, size), w), "w")
        model.graph.initializer.append(weights)
        onnx.save(model, folder / "peak.onnx")
        call = partial(stock_runner(folder / "peak.onnx"), [torch.ones(size, size).to(DTYPES[x])])
        rates.append(size**3 / min(time_calls(call, 1.0)))
    return rates


DTYPES = {"float": torch.float32, "uint8": torch.uint8}


class Contest:
    def __init__(self, name, arguments):
        self.workload = load_workload(name, arguments.data)
        self.arguments = arguments
        self.folder = arguments.work / f"{name}-batch{arguments.batch_size}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.samples = self.workload.samples("calib")
        self.seen = in_batches(self.samples, arguments.batch_size)
        self.unseen = in_batches(self.workload.samples("val"), arguments.batch_size)
        self.loss, self.budget = LOSSES[self.workload.kind]

    def kept(self, name, work):
        path = self.folder / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(work()))
        return json.loads(path.read_text())

    def reference(self, number):
        path = self.folder / f"reference-{number}.npy"
        if not path.exists():
            with torch.no_grad():
                np.save(path, self.workload.model(*self.unseen[number]).numpy())
        return torch.from_numpy(np.load(path))

    def mean_loss(self, run, is_exact):
        """It stops once the mean over all samples is sure to be outside the budget."""
        batches = self.unseen[: EXACT_SAMPLES // len(self.unseen[0][0]) or 1 if is_exact else None]
        losses = []
        for number, batch in enumerate(batches):
            losses.append(float(self.loss(self.reference(number), torch.tensor(run(batch))).mean()))
            if not sum(losses) <= self.budget * len(batches):
                break
        return float(np.mean(losses))

    def peers(self):
        def attempt(path, options, build):
            try:
                if not path.exists():
                    with redirect_stdout(sys.stderr):
                        build(path)
                is_exact = "fp32" in path.name and options is not OPENVINO_DEFAULTS
                loss = self.mean_loss(stock_runner(path, options), is_exact)
            except Exception as error:  # a recipe that fails is out, and is reported
                return {"error": summarize(error)}
            return {"path": path.name, "options": options, "loss": loss}

        found = {}
        for file, build in recipes(self.workload, self.seen, self.folder).items():
            path = self.folder / file
            for suffix, options in ways_to_run(path).items():
                name = path.stem + suffix
                found[name] = self.kept(name, partial(attempt, path, options, build))
        return found

    def search(self):
        start, dynamic = time.perf_counter(), self.workload.dynamic
        if self.arguments.batch_size > 1 and len(self.seen[0]) > 1:  # sentences come one by one
            dynamic = {name: {0: "batch", **axes} for name, axes in dynamic.items()}
        bundle = truecast.optimize(
            self.workload.model,
            self.seen[0],
            out=self.folder / "bundle",
            data=self.samples,
            dynamic=dynamic,
            judge_as=self.workload.kind,
            time_budget=self.arguments.time_budget,
            progress=lambda step: print(f"[{time.perf_counter() - start:3.0f} s] {step}"),
        )
        seconds, best = time.perf_counter() - start, bundle.manifest.artifact()
        run = stock_runner(bundle.best_path, best.options)
        loss = self.mean_loss(run, best.precision == "fp32")
        return best.model_dump(include={"id", "path", "options"}) | {"s": seconds, "loss": loss}

    def fastest_exact(self):
        artifacts = Manifest.read(self.folder / "bundle").artifacts
        exact = (each for each in artifacts if each.precision == "fp32")
        return min(exact, key=lambda each: each.timing.p50_ms)

    def floor(self, batches):
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as count:
            for batch in batches:
                self.workload.model(*batch)
        products = count.get_total_flops() / 2 / len(batches)
        return [1e3 * products / rate for rate in peak_rates(self.arguments.work)]

    def run(self):
        """Gives truecast's speed over the best peer's."""
        peers = self.peers()
        ours = self.kept("truecast", self.search)
        runners = {
            name: stock_runner(self.folder / found["path"], found["options"])
            for name, found in peers.items()
            if found.get("loss", np.inf) <= self.budget
        }
        runners["truecast"] = stock_runner(self.folder / "bundle" / ours["path"], ours["options"])
        exact = self.fastest_exact()
        runners["truecast, exact"] = stock_runner(
            self.folder / "bundle" / exact.path, exact.options
        )
        sizes_vary = len({batch[0].shape for batch in self.unseen}) > 1
        timed = self.unseen[: TIMED_SENTENCES // self.arguments.batch_size if sizes_vary else 1]

        def timer(run):
            return partial(time_calls, lambda: [run(batch) for batch in timed])

        floor = self.floor(timed)  # first, since the runtimes keep the memory that they take
        times = interleaved({name: timer(run) for name, run in runners.items()}, ROUNDS)
        print(f"\n{self.folder.name}: {ours['id']}, found in {ours['s']:.0f} s")
        print("floor: {:.1f} ms in fp32, {:.1f} ms in int8".format(*floor))
        print(f"{'':48}{'loss / budget':>14}{'p50, ms':>9}  truecast's speed over it")
        for name, found in (peers | {"truecast": ours}).items():
            text = found.get("error") or f"{found['loss'] / self.budget:14.2f}"
            if name in times:
                ratio = speed_ratio(times["truecast"], times[name])
                text += f"{1e3 * median(times[name]) / len(timed):9.1f}  {ratio:.2f}×"
            print(f"{name:48}{text}", flush=True)
        in_fp32 = [
            name for name in peers if name in times and "fp32" in name and "run in" not in name
        ]
        ratio = min(speed_ratio(times["truecast, exact"], times[name]) for name in in_fp32)
        print(f"the exact {exact.id} over the best exact peer: {ratio:.2f}×", flush=True)
        if ours["loss"] > self.budget:
            sys.exit("truecast's winner is outside the budget")
        return min(speed_ratio(times["truecast"], times[name]) for name in peers if name in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--time-budget", type=float)
    parser.add_argument("--only-peers", action="store_true", help="build and judge them, no more")
    parser.add_argument("--only-truecast", action="store_true", help="search and judge, no more")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if arguments.only_peers:
        for name in arguments.names:
            print(name, Contest(name, arguments).peers(), flush=True)
        return
    if arguments.only_truecast:
        for name in arguments.names:
            contest = Contest(name, arguments)
            result = contest.kept("truecast", contest.search)
            print(name, result, f"budget used: {result['loss'] / contest.budget:.0%}", flush=True)
        return
    ratios = {name: Contest(name, arguments).run() for name in arguments.names}
    print("\nover the best peer:", ", ".join(f"{name} {r:.2f}×" for name, r in ratios.items()))
    print(f"geometric mean {geometric_mean(ratios.values()):.2f}×, with {THREADS} threads")


if __name__ == "__main__":
    main()
