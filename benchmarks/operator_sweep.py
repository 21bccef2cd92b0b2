"""PyTorch's own operator samples, through the stock exporter and through truecast.

    python benchmarks/operator_sweep.py stock --results sweep
    python benchmarks/operator_sweep.py truecast --results sweep
    python benchmarks/operator_sweep.py report --results sweep

Each deterministic float32 operator becomes one model that applies it to a seeded choice of its
samples. The file is run in ONNX Runtime on those samples and on a second draw that no exporter saw.
A run that is stopped carries on where it was.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import truecast
from truecast.errors import summarize

SAMPLES_PER_OPERATOR = 3
SECONDS_PER_OPERATOR = 180
TOLERANCE = 1e-3
OUTCOMES = ("right", "refused", "wrong")

Tensors = tuple[torch.Tensor, ...]
Record = dict[str, Any]


class Calls(torch.nn.Module):
    """Applies one operator to several samples, whose tensors are the model's inputs."""

    def __init__(self, function: Callable[..., Any], samples: Sequence[Any]) -> None:
        super().__init__()
        leaves, self.structure = pytree.tree_flatten(
            [((sample.input, *sample.args), dict(sample.kwargs)) for sample in samples]
        )
        self.function = function
        self.is_input = [isinstance(leaf, torch.Tensor) for leaf in leaves]
        self.constants = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        supply = iter(tensors)
        leaves = [
            next(supply) if is_input else constant
            for is_input, constant in zip(self.is_input, self.constants, strict=True)
        ]
        calls = pytree.tree_unflatten(leaves, self.structure)
        results = pytree.tree_leaves([self.function(*args, **kwargs) for args, kwargs in calls])
        return tuple(
            torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
            for result in results
            if isinstance(result, torch.Tensor)
        )


def tensors_of(samples: Sequence[Any]) -> Tensors:
    leaves = pytree.tree_leaves([((s.input, *s.args), dict(s.kwargs)) for s in samples])
    return tuple(
        leaf.detach().clone(memory_format=torch.contiguous_format)
        for leaf in leaves
        if isinstance(leaf, torch.Tensor)
    )


def eager_results(model: Calls, tensors: Tensors) -> list[Any]:
    with torch.no_grad():
        return [result.numpy().copy() for result in model(*(t.clone() for t in tensors))]


def is_usable(operator: Any, sample: Any) -> bool:
    """Whether the sample maps dense tensors to dense tensors, and draws no random numbers."""
    state = torch.get_rng_state()
    try:
        tensors = tensors_of([sample])
        feeds = [tensor.numpy() for tensor in tensors]
        results = eager_results(Calls(operator.op, [sample]), tensors)
    except Exception:
        return False
    return bool(feeds and results) and torch.equal(state, torch.get_rng_state())


def draw(operator: Any, seed: int) -> list[Any]:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    return list(operator.sample_inputs("cpu", torch.float32, set_seed=False))


def build(operator: Any) -> tuple[Calls, list[Tensors]] | None:
    """The model, and its example followed by the unseen draw where that fits the same call."""
    samples, others = draw(operator, 0), draw(operator, 1)
    order = random.Random(operator.full_name).sample(range(len(samples)), len(samples))
    usable = (index for index in order if is_usable(operator, samples[index]))
    chosen = [index for _, index in zip(range(SAMPLES_PER_OPERATOR), usable, strict=False)]
    if not chosen:
        return None
    model = Calls(operator.op, [samples[index] for index in chosen]).eval()
    inputs = [tensors_of([samples[index] for index in chosen])]
    if len(others) == len(samples):
        unseen = tensors_of([others[index] for index in chosen])
        if [(t.shape, t.dtype) for t in unseen] == [(t.shape, t.dtype) for t in inputs[0]]:
            inputs.append(unseen)
    return model, inputs


def operators() -> Iterator[Any]:
    database: Any = import_module("torch.testing._internal.common_methods_invocations")

    # The database hides randomness by seeding around such calls; `is_usable` has to see it.
    database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    for operator in database.op_db:
        on_cpu = torch.float32 in operator.supported_dtypes("cpu")
        uninitialised = operator.has_nondeterministic_output or "empty" in operator.name
        if on_cpu and not uninitialised:
            yield operator


def export_stock(model: Calls, example: Tensors, folder: Path) -> Path:
    torch.onnx.export(model, example, folder / "model.onnx", verbose=False)
    return folder / "model.onnx"


def export_truecast(model: Calls, example: Tensors, folder: Path) -> Path:
    bundle = truecast.export(model, example, out=folder / "bundle")
    return Path(bundle.path / bundle.manifest.artifacts[0].path)


EXPORTERS = {"stock": export_stock, "truecast": export_truecast}


def difference(result: Any, reference: Any) -> str | None:
    """The rule for exact files, kept apart from truecast's own so that it can judge it."""
    if result.shape != reference.shape:
        return f"shape {result.shape}, not {reference.shape}"
    if reference.dtype.kind != "f":
        return None if np.array_equal(result, reference) else "integers differ"
    result, reference = result.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(reference)
    if not np.array_equal(result[~finite], reference[~finite], equal_nan=True):
        return "non-finite values differ"
    error = np.abs(result[finite] - reference[finite]).max(initial=0)
    scale = np.abs(reference[finite]).max(initial=0)
    return None if error <= TOLERANCE * scale else f"off by {error:.3g} at scale {scale:.3g}"


def judge(path: Path, model: Calls, inputs: Sequence[Tensors]) -> str | None:
    """What is wrong with the file, if anything."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [value.name for value in session.get_inputs()]
        for tensors in inputs:
            try:
                references = eager_results(model, tensors)
            except Exception:
                continue  # The second draw may not suit the first draw's other arguments.
            results = session.run(None, dict(zip(names, (t.numpy() for t in tensors), strict=True)))
            for result, reference in zip(results, references, strict=True):
                if problem := difference(result, reference):
                    return problem
    except Exception as error:
        return f"does not run: {summarize(error)}"
    return None


def attempt(exporter: str, operator: Any) -> Record:
    built = build(operator)
    if built is None:
        return {"outcome": "skipped"}
    model, inputs = built
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = EXPORTERS[exporter](model, tuple(t.clone() for t in inputs[0]), Path(folder))
        except Exception as error:
            cause: BaseException = error
            while not isinstance(cause, truecast.TruecastError) and cause.__cause__:
                cause = cause.__cause__
            return {"outcome": "refused", "detail": summarize(cause)}
        problem = judge(path, model, inputs)
    return {"outcome": "wrong", "detail": problem} if problem else {"outcome": "right"}


def read(path: Path) -> dict[str, Record]:
    """The last record of each operator."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["operator"]: record for record in map(json.loads, lines)}


def work(exporter: str, path: Path, only: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    done = read(path)
    with path.open("a", buffering=1) as log:
        for operator in operators():
            name = operator.full_name
            if name in done or (only and name not in only):
                continue
            # This record stands if the process dies before it writes the next.
            crash = {"operator": name, "outcome": "refused", "detail": "crashed or hung"}
            print(json.dumps(crash), file=log)
            signal.alarm(SECONDS_PER_OPERATOR)
            start = time.perf_counter()
            record = {"operator": name, **attempt(exporter, operator)}
            record["seconds"] = round(time.perf_counter() - start, 2)
            print(json.dumps(record), file=log)


def supervise(path: Path) -> None:
    """Restart the worker after each crash, for as long as it makes progress."""
    command = [sys.executable, *sys.argv, "--worker"]
    environment = {**os.environ, "TORCH_LOGS": "-all"}
    while True:
        before = len(read(path))
        if subprocess.run(command, env=environment, check=False).returncode == 0:
            return
        if len(read(path)) == before:
            sys.exit("the sweep stopped without finishing an operator")


def report(folder: Path) -> None:
    print("| exporter | operators | right | refused | wrong | minutes |")
    print("| --- | --- | --- | --- | --- | --- |")
    for exporter in EXPORTERS:
        records = read(folder / f"{exporter}.jsonl").values()
        counts = Counter(record["outcome"] for record in records)
        cells = [counts[outcome] for outcome in OUTCOMES]
        minutes = round(sum(record.get("seconds", 0) for record in records) / 60)
        print("|", " | ".join(map(str, [exporter, sum(cells), *cells, minutes])), "|")
    for name, record in read(folder / "truecast.jsonl").items():
        if record["outcome"] in ("refused", "wrong"):
            print(f"{record['outcome']}: {name}: {record['detail']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=[*EXPORTERS, "report"])
    parser.add_argument("--results", type=Path, required=True, help="folder for the records")
    parser.add_argument("--only", nargs="+", default=[], metavar="OPERATOR")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    path = arguments.results / f"{arguments.action}.jsonl"
    if arguments.worker:
        work(arguments.action, path, arguments.only)
        return
    if arguments.action != "report":
        supervise(path)
    report(arguments.results)


if __name__ == "__main__":
    main()
