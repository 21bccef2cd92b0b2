"""Export real architectures with truecast and with the stock exporter, and judge both alike.

    uv run python benchmarks/architectures.py results.jsonl [NAME ...]

Results are appended, and those already there are kept, so a run can be resumed or split.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import truecast

# isort: split
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves
from zoo import ZOO, seeded

from truecast.checks.exact import compare
from truecast.errors import summarize

TIME_LIMIT = 600


def stock(model, example, dynamic, folder):
    path = folder / "model.onnx"
    torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=dynamic, verbose=False)
    return path


def ours(model, example, dynamic, folder):
    return truecast.export(model, example, dynamic=dynamic, out=folder).best_path


EXPORTERS = {"stock": stock, "truecast": ours}


def judge(path, model, architecture):
    """The first problem on sizes that the exporter was not told, if there is one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(path, options)
    torch.manual_seed(2)
    for sizes in (architecture.example, *architecture.probes):
        inputs = architecture.inputs(*sizes)
        with torch.no_grad():
            expected = [each.numpy() for each in tree_leaves(model(**inputs)) if each is not None]
        assert all(each.size for each in expected), "an empty result would prove nothing"
        actual = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        for reference, output in zip(expected, actual, strict=True):
            if problem := compare(reference, output).problem:
                return f"at {sizes}, an output {problem}"
    return None


def attempt(name, exporter):
    architecture = ZOO[name]
    model = seeded(architecture)
    example = architecture.inputs(*architecture.example)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        try:
            path = EXPORTERS[exporter](model, example, architecture.dynamic, Path(folder))
        except Exception as error:
            detail = str(error) if exporter == "truecast" else summarize(error.__cause__ or error)
            return {"outcome": "refused", "detail": detail}
        seconds = round(time.perf_counter() - start, 1)
        try:
            problem = judge(path, model, architecture)
        except AssertionError:
            raise
        except Exception as error:
            return {"outcome": "fails to run", "detail": summarize(error), "seconds": seconds}
    return {"outcome": "wrong" if problem else "right", "detail": problem, "seconds": seconds}


def read(results):
    rows = map(json.loads, results.read_text().splitlines()) if results.exists() else ()
    return {(row["name"], row["exporter"]): row for row in rows}


def record(results, name, exporter, finding):
    with results.open("a") as file:
        print(json.dumps({"name": name, "exporter": exporter, **finding}), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", default=list(ZOO))
    parser.add_argument("--exporter", choices=EXPORTERS, action="append")
    parser.add_argument("--in-process", action="store_true", help="quicker, but with no time limit")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    for name in arguments.names:
        for exporter in arguments.exporter or EXPORTERS:
            if (name, exporter) in read(arguments.results):
                continue
            if arguments.in_process:
                record(arguments.results, name, exporter, attempt(name, exporter))
                continue
            command = [sys.executable, __file__, arguments.results, name, "--in-process"]
            try:
                subprocess.run(
                    [*command, "--exporter", exporter],
                    timeout=TIME_LIMIT,
                    check=True,
                    stdout=subprocess.DEVNULL,
                )
            except subprocess.SubprocessError as error:
                record(
                    arguments.results,
                    name,
                    exporter,
                    {"outcome": "crashed", "detail": summarize(error)},
                )
    rows = read(arguments.results)
    for (name, exporter), row in rows.items():
        result = f"{row['outcome']:13} {row.get('seconds', ''):6} {row['detail'] or ''}"
        print(f"{name:32} {exporter:9} {result}")
    for exporter in EXPORTERS:
        print(
            exporter,
            dict(Counter(row["outcome"] for key, row in rows.items() if key[1] == exporter)),
        )


if __name__ == "__main__":
    main()
