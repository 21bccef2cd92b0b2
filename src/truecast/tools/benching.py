"""`bench`."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from truecast.bundle.keepsakes import INPUTS
from truecast.checks.statistics import is_clearly_faster
from truecast.checks.store import save_arrays
from truecast.checks.values import tiled
from truecast.data.files import DataFiles
from truecast.data.live import sorted_out
from truecast.data.samples import read_checked
from truecast.errors import CheckError, UsageError, WorkerError
from truecast.memory import fewer_collections
from truecast.search.candidates import Workshop
from truecast.search.clock import telling
from truecast.search.timing import crowding
from truecast.settings import BenchSettings
from truecast.spec import Array, batch_axis
from truecast.tools.deployed import Deployed, Places, open_files
from truecast.tools.placed import Placed, placed, workshop
from truecast.tools.rechecking import kept_probes
from truecast.tools.results import Benchmark, FileTiming
from truecast.workers.tasks import PAUSE_SECONDS, repeat_calls

PYTORCH = "PyTorch"
_ROUNDS = 10
_FEWEST = 3
_SECONDS_EACH = 30  # unless the counts are given
_QUICK_SECONDS = 0.1

Timer = Callable[[int], list[float]]


def _inputs(file: Deployed, settings: BenchSettings, example: Sequence[Array] = ()) -> list[Array]:
    """Real values where there are any, since the time of a branch or a loop depends on them."""
    sizes = file.sizes_at(settings.batch_size)
    shapes = [spec.shape_at(sizes) for spec in file.inputs]
    if (path := settings.data or settings.example) and not example:
        reader = file.reader.fitted(file.inputs, settings)
        data = DataFiles(file.inputs, reader, settings.model_copy(update={"data": path})).open()
        example = read_checked(next(iter(data.samples)), file.inputs)
        if not settings.inputs:
            shapes = [
                (*shape[:1], *each.shape[1:]) for shape, each in zip(shapes, example, strict=True)
            ]
    like = example or next((each[INPUTS] for each in kept_probes(file)), [])
    if not like:
        return file.made_up_inputs(settings.batch_size)
    return [
        tiled(e, shape).astype(s.dtype)
        for e, shape, s in zip(like, shapes, file.inputs, strict=True)
    ]


def _rounds(
    timers: Mapping[str, Timer], settings: BenchSettings, progress: Callable[[str], None]
) -> dict[str, list[list[float]]]:
    counts, is_quick = {}, {}
    for name, timer in timers.items():
        early = timer(min(settings.warmup, 2))  # the very first is far slower than the rest
        first = min(early, default=0.0)
        fitting = max(int(_SECONDS_EACH / max(first, 1e-9)), _FEWEST)
        warmup, counts[name] = (
            n if key in settings.model_fields_set else min(n, fitting // share)
            for key, n, share in (
                ("warmup", settings.warmup, 10),
                ("iterations", settings.iterations, 1),
            )
        )
        is_quick[name] = 0 < min([first, *timer(max(warmup - len(early), 0))]) < _QUICK_SECONDS
    count = min(_ROUNDS, *counts.values())
    rounds: dict[str, list[list[float]]] = {name: [] for name in timers}
    for number in telling(range(count), lambda done: progress(f"{done} of {count} rounds")):
        order = list(timers)
        for name in order[number % len(order) :] + order[: number % len(order)]:
            time.sleep(PAUSE_SECONDS)
            calls = len(range(number, counts[name], count))
            rounds[name].append(
                timers[name](calls + is_quick[name])[-calls:]
            )  # the first wakes threads
    return rounds


def _timing(
    name: str, rounds: Mapping[str, list[list[float]]], baseline: str, batch: int
) -> dict[str, Any]:
    medians = {key: list(map(median, each)) for key, each in rounds.items()}
    times = 1e3 * np.array(list(chain(*rounds[name])))
    p50s = {key: median(chain(*calls)) for key, calls in rounds.items()}

    def beats(fast: str, slow: str) -> bool:
        return is_clearly_faster(medians[fast], medians[slow], p50s[slow] / p50s[fast])

    return {
        "file": name,
        "iterations": len(times),
        "mean_ms": times.mean(),
        **{f"p{q}_ms": np.percentile(times, q) for q in (50, 95, 99)},
        "samples_per_second": 1e3 * batch / times.mean(),
        "speedup": p50s[baseline] / p50s[name],
        "within_noise_of": [
            key for key in rounds if key != name and not (beats(name, key) or beats(key, name))
        ],
    }


def _timer(shop: Workshop, entry: Placed, inputs: Path) -> Timer:
    def timer(calls: int) -> list[float]:
        try:
            return shop.time(entry, inputs, calls=calls) if calls else []
        except WorkerError as error:
            raise UsageError(f"{entry.id} does not run on these inputs: {error}") from None

    return timer


def _own_figures(
    shop: Workshop, entry: Placed, inputs: Path, seconds: float, profiles: bool
) -> dict[str, Any]:
    found: dict[str, Any] = {"load_ms": 1e3 * entry.load_seconds, "size_bytes": entry.size_bytes}
    found["peak_memory_bytes"] = shop.peak_memory(entry)
    if not (profiles and entry.file.format.can_profile):
        return found
    try:
        (kernels,) = shop.profile([entry], inputs, seconds, by_operator=True)
    except WorkerError as error:
        raise CheckError(f"{entry.id} could not be profiled: {error}") from None
    totals = {kind: 1e3 * math.fsum(t for k, t in kernels if k == kind) for kind, _ in kernels}
    ranked = sorted(totals.items(), key=lambda each: -each[1])
    return found | {"operators_ms": {kind: total for kind, total in ranked if total}}


@fewer_collections()
def bench(
    files: Places,
    against: Any = None,
    *,
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> Benchmark:
    """Time files in interleaved rounds, each in a process of its own."""
    checked, live = sorted_out(BenchSettings, settings | {"against": against})
    progress = progress or (lambda _: None)
    opened = open_files(files, checked)
    given = live.get("example", ())
    given = (
        given.values()
        if isinstance(given, Mapping)
        else given
        if isinstance(given, tuple | list)
        else [given]
    )
    inputs = _inputs(opened[0], checked, list(map(np.asarray, given)))
    with ExitStack() as stack:
        shop = stack.enter_context(workshop(checked.threads, progress))
        timers: dict[str, Timer] = {}
        if against is not None:
            progress("Loading the reference")
            from truecast.tools.against import adapted, reference_for  # these import torch

            threaded = checked.model_copy(update={"threads": shop.threads})
            subject = stack.enter_context(
                reference_for(opened[0], live["against"], live, threaded, progress)
            )
            adapter = adapted(opened[0], subject).adapter
            assert adapter is not None
            pairs = sorted(zip(adapter.inputs, inputs, strict=True), key=lambda each: each[0])
            own = [a.astype(s.dtype) for (_, a), s in zip(pairs, subject.eager.inputs, strict=True)]
            timers[PYTORCH] = partial(repeat_calls, stack.enter_context(subject.eager.bare(own)))
        entries = {}
        for file in opened:
            progress(f"Loading {file.name}")
            stored = save_arrays(shop.new_folder() / "inputs", _fitted(inputs, file))
            entries[file.name] = placed(shop, file), stored
            timers[file.name] = _timer(shop, *entries[file.name])
        progress("Timing")
        rounds, baseline = _rounds(timers, checked, progress), next(iter(timers))
        notes = crowding(shop.threads)
        is_batched = batch_axis(opened[0].inputs) or inputs[0].ndim > 1
        rows = [
            _timing(name, rounds, baseline, len(inputs[0]) if is_batched else 1) for name in rounds
        ]
        for row in (each for each in rows if each["file"] in entries):
            row |= _own_figures(shop, *entries[row["file"]], row["p50_ms"] / 1e3, checked.profile)
    notes += [
        f"{each.name} has no profile: its runtime gives none."
        for each in opened
        if checked.profile and not each.file.format.can_profile
    ]
    timings = [FileTiming(**row) for row in rows]
    shapes = [each.shape for each in inputs]
    return Benchmark(
        baseline=baseline, shapes=shapes, threads=shop.threads, files=timings, notes=notes
    )


def _fitted(inputs: Sequence[Array], file: Deployed) -> list[Array]:
    """Every file does the same work, or they cannot be compared."""
    if len(inputs) != len(file.inputs):
        raise UsageError(f"{file.name} takes other inputs than the first file; time it apart")
    for spec, array in zip(file.inputs, inputs, strict=True):
        if problem := spec.problem_with(array.shape):
            raise UsageError(
                f"for {file.name}, {problem}; choose sizes with --input or --batch-size"
            )
    return [array.astype(spec.dtype) for spec, array in zip(file.inputs, inputs, strict=True)]
