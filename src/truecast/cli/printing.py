"""Results as tables, or as JSON."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import singledispatch
from typing import Any

from rich.console import Console
from rich.table import Table

from truecast.bundle import summary
from truecast.bundle.loading import Bundle
from truecast.bundle.manifest import Manifest
from truecast.recipes.results import Build
from truecast.spec import describe_sizes
from truecast.tools import results

_PIPED_WIDTH = 200
_WRAPPED = ("error", "verdict", "file", "install", "")
_GRADES = ("same form", "match", "close", "excused", "lossy", "miss")
_MOST_OPERATORS = 12


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Without the columns that are empty."""
    rows = list(rows)
    kept = [k for k in range(len(columns)) if any(row[k] for row in rows)]
    table = Table(*(columns[k] for k in kept), box=None, pad_edge=False, show_header=any(columns))
    for column in table.columns:
        column.no_wrap, column.overflow = column.header not in _WRAPPED, "fold"
    for row in rows:
        table.add_row(
            *(row[k] for k in kept), style="green" if row[-1].startswith("best") else None
        )
    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)


def _figure(value: float | None, form: str = ".3g") -> str:
    return "" if value is None else format(value, form)


@singledispatch
def _print_body(result: Any) -> None:
    raise NotImplementedError


def show(result: Any, as_json: bool) -> int:
    """Gives the exit status."""
    record = result.manifest if isinstance(result, Bundle) else result
    if as_json:
        print(record.model_dump_json(indent=1))
    else:
        _print(result)
    return int(getattr(result, "exit_status", not getattr(result, "passed", True)))


def _print(result: Any) -> None:
    _print_body(result)
    for note in getattr(result, "notes", ()):
        print(f"Note: {note}")


@_print_body.register
def _(bundle: Bundle) -> None:
    manifest = bundle.manifest
    _table(summary.COLUMNS, summary.rows(manifest))
    lines = [
        f"Repair: {each.detail}" + (f" ({each.where})" if each.where else "")
        for each in manifest.repairs
    ]
    if steps := manifest.artifact().steps:
        lines.append(f"Steps: {'; '.join(steps)}")
    lines += [f"{each.id}: {line}" for each in manifest.artifacts for line in summary.details(each)]
    lines += [f"Note: {note}" for note in manifest.notes]
    print(
        "", *lines, f"Wrote {bundle.path}. To run the best file:", "", bundle.loading_code, sep="\n"
    )


def _worst_rows(checks: Iterable[results.OutputCheck]) -> Iterable[Sequence[str]]:
    """For each output and shape, the probe that came off worst."""
    groups = defaultdict(list)
    for check in checks:
        groups[describe_sizes(check.sizes), check.output].append(check)
    for names, group in groups.items():
        c = max(group, key=lambda each: (_GRADES.index(each.grade), each.max_abs_error or 0))
        errors = (_figure(each, ".2e") for each in (c.max_abs_error, c.mean_abs_error))
        measure = f"{c.measure or ''} {_figure(c.value)}".strip()
        yield *names, c.values, *errors, _figure(c.cosine, ".6f"), measure, c.grade


@_print_body.register
def _(verification: results.Verification) -> None:
    columns = ("sizes", "output", "values", "max error", "mean error", "cosine", "measure", "grade")
    for file in verification.files:
        print(f"{file.file}: {file.status}: {file.reason}")
        _table(columns, _worst_rows(file.checks))
        for loss in file.losses:
            print(f"{loss.budget.output}, at batch {loss.batch_size or 'size as given'}: {loss}")
        for loss in file.range_losses:
            print(f"{loss.budget.output}, at {describe_sizes(loss.sizes)}: {loss}")
        if file.accuracy:
            print(f"top-1 {file.accuracy.top1:.1%}, against {file.accuracy.pytorch_top1:.1%}")
        print()


@_print_body.register
def _(benchmark: results.Benchmark) -> None:
    times = ("mean, ms", "p50", "p95", "p99")
    _table(
        ("file", *times, "samples/s", "speed-up", "load, ms", "peak memory", "size", "calls"),
        (
            (
                each.file,
                *map(
                    _figure,
                    (each.mean_ms, each.p50_ms, each.p95_ms, each.p99_ms),
                    [".2f"] * 4,
                    strict=True,
                ),
                _figure(each.samples_per_second, ".4g"),
                f"{each.speedup:.2f}×",
                _figure(each.load_ms, ".0f"),
                *map(summary.size, (each.peak_memory_bytes, each.size_bytes)),
                str(each.iterations),
            )
            for each in benchmark.files
        ),
    )
    shapes = ", ".join("x".join(map(str, shape)) for shape in benchmark.shapes)
    print(
        f"\nAt {shapes}, with {benchmark.threads} threads. Speed-ups are over {benchmark.baseline}."
    )
    for each in benchmark.files:
        for other in (name for name in each.within_noise_of if name > each.file):
            print(f"The difference between {each.file} and {other} is within the noise.")
    for each in (file for file in benchmark.files if file.operators_ms):
        total, top = (
            sum(each.operators_ms.values()),
            list(each.operators_ms.items())[:_MOST_OPERATORS],
        )
        print(f"\n{each.file}")
        _table(("operator", "ms", "share"), ((k, f"{t:.3f}", f"{t / total:.0%}") for k, t in top))


def _estimate(found: results.Estimate | None, form: str = ".1%") -> str:
    return f"{found.value:{form}} ({found.low:{form}} to {found.high:{form}})" if found else ""


@_print_body.register
def _(evaluation: results.Evaluation) -> None:
    metrics = list(dict.fromkeys(name for each in evaluation.files for name in each.metrics))
    _table(
        ("file", "samples", "top-1", "top-5", "agrees with PyTorch", *metrics),
        (
            (
                each.file,
                str(each.samples),
                *map(_estimate, (each.top1, each.top5, each.agreement)),
                *(_estimate(each.metrics.get(name), ".4g") for name in metrics),
            )
            for each in evaluation.files
        ),
    )
    print("\nThe intervals are at 95%.")


@_print_body.register
def _(found: results.Answers) -> None:
    for answer in found.answers:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in answer.shapes.items())
        print(
            f"{answer.input}: {shapes}",
            *(f"  {p:6.1%}  {name}" for name, p in answer.top),
            sep="\n",
        )
    for path in found.written:
        print(f"Wrote {path}")


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


@_print_body.register
def _(inspection: results.Inspection) -> None:
    for name, file in inspection.files.items():
        outputs = (
            f"{each.name}: {each.dtype} {list(each.shape)}".replace("None", "?")
            for each in file.outputs
        )
        at = f" at {describe_sizes(file.counted_at)}" if file.counted_at else ""
        rows = {
            "inputs": "\n".join(map(str, file.inputs)),
            "outputs": "\n".join(outputs),
            "size": summary.size(file.size_bytes),
            "opset": _figure(file.opset, "d"),
            "parameters": _figure(file.parameters, ","),
            "weight types": _counts(file.weight_types),
            "quantized": _figure(file.quantized_share, ".1%"),
            "multiply-adds": "" if file.multiply_adds is None else f"{file.multiply_adds:,}{at}",
            "operators": _counts(file.operators),
            "custom nodes": _counts(file.custom_nodes),
        }
        print(f"{name} ({file.runtime})")
        _table(("", ""), (row for row in rows.items() if row[1]))
        print()


@_print_body.register
def _(found: results.Diagnosis) -> None:
    print(
        f"Python {found.python} on {found.cpu}: {found.cores} cores,",
        summary.size(found.free_memory_bytes),
        "free",
    )
    print(f"CPU features: {' '.join(found.cpu_features)}")
    print(
        *(f"{name} devices: {', '.join(each)}" for name, each in found.devices.items()),
        "",
        sep="\n",
    )
    _table(
        ("library", "version", "for", "install"),
        ((e.name, e.version or "missing", e.purpose, e.install or "") for e in found.libraries),
    )
    if any(each.install for each in found.libraries):
        print("\nRun an install command in your truecast checkout.")


@_print_body.register
def _(build: Build) -> None:
    for job in build.jobs:
        if job.bundle:
            print(f"== {job.name}")
            _print(Bundle(job.bundle, Manifest.read(job.bundle)))
            for result in filter(None, (job.comparison, job.bench, job.eval, job.run)):
                print()
                _print(result)
            print()
    _table(
        ("job", "status", "seconds", "verdict"),
        (
            (job.name, job.status, f"{job.seconds:.0f}", job.error or str(job.bundle))
            for job in build.jobs
        ),
    )
