"""Scoring files on some samples. The tallies of several parts add up to those of the whole."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

import numpy as np
import psutil

from truecast.checks.statistics import mean_interval, share_interval
from truecast.data.classes import matches_logit_count, require_label_in_range
from truecast.data.samples import Padding, Sample
from truecast.errors import blamed_on_input
from truecast.parameters import signature_of
from truecast.search.clock import telling
from truecast.spec import Array, Arrays, Axis, InputSpec, sizes_of
from truecast.targets.runnable import Runnable, Runner
from truecast.tools.batches import Read, answers, in_batches, read_ahead
from truecast.tools.results import Estimate, FileScore

PYTORCH = "PyTorch"
_IN_ORDER = ("output", "label")


def _plain(outputs: Arrays) -> Any:
    """Copy the arrays, since a metric may write to them and the next file needs them too."""
    copies = tuple(map(np.array, outputs))
    return copies[0] if len(copies) == 1 else copies


def _scores(outputs: Arrays, class_count: int) -> Array | None:
    """The first output that is one row of scores, preferring one with `class_count` classes."""
    rows = [e for e in outputs if e.dtype.kind == "f" and e.ndim == 2 and len(e) == 1]
    matching_rows = [row for row in rows if matches_logit_count(class_count, row.size)]
    scores = next(iter(matching_rows or rows), None)
    return None if scores is None else np.append(0, scores[0]) if scores.size == 1 else scores[0]


def _estimate(values: Sequence[float], interval: tuple[float, float]) -> Estimate:
    return Estimate(
        value=float(np.mean(values)), low=interval[0], high=interval[1], samples=len(values)
    )


@dataclass
class Tally:
    name: str
    count: int = 0
    skipped: int = 0
    seconds: float = 0.0
    all_seconds: float = 0.0
    hits: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    values: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def add(
        self, sample: Sample, outputs: Arrays, reference: Arrays | None, class_count: int
    ) -> None:
        self.count += 1
        label, scores = sample.label, _scores(outputs, class_count)
        if scores is not None and label is not None:
            require_label_in_range(sample, len(scores))
            # A tie or a NaN must not count as a hit.
            place = 0 if scores.argmax() == label else int(np.sum(~(scores < scores[label]))) - 1
            place = place if np.isfinite(scores[label]) else len(scores)
            self.hits["top1"].append(place == 0)
            self.hits["top5"] += [place < 5] if len(scores) > 5 else []
        expected = _scores(reference or [], class_count)
        if scores is not None and expected is not None:
            self.hits["agreement"].append(scores.argmax() == expected.argmax())

    def absorb(self, other: Tally) -> None:
        for name in ("count", "skipped", "seconds", "all_seconds"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for own, more in ((self.hits, other.hits), (self.values, other.values)):
            for name, found in more.items():
                own[name] += found

    def score(self) -> FileScore:
        return FileScore(
            file=self.name,
            samples=self.count,
            metrics={name: _estimate(e, mean_interval(e)) for name, e in self.values.items()},
            runtime_share=self.seconds / self.all_seconds,
            **{name: _estimate(e, share_interval(e)) for name, e in self.hits.items() if e},
        )


def requires_reference(metric: Callable[..., Any] | None) -> bool:
    """Return whether `metric` has a parameter `reference` without a default."""
    parameter = signature_of(metric).parameters.get("reference") if metric else None
    return parameter is not None and parameter.default is parameter.empty


def _measured(
    metric: Callable[..., Any], read: Read, outputs: Arrays, reference: Arrays | None
) -> dict[str, float]:
    known = {"output": _plain(outputs), "label": read[0].label, "name": read[0].name}
    known |= {"inputs": _plain(read[1])} | ({"reference": _plain(reference)} if reference else {})
    signature = signature_of(metric)
    names = [
        parameter.name
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
    ]
    with blamed_on_input(f"the metric fails on {read[0].name}"):
        bound = signature.bind_partial()
        bound.apply_defaults()
        for index, name in enumerate(names):
            value = known[name if name in known else _IN_ORDER[index]]
            is_variadic = signature.parameters[name].kind is Parameter.VAR_POSITIONAL
            bound.arguments[name] = (value,) if is_variadic else value
        if "reference" in known.keys() & signature.parameters:
            bound.arguments["reference"] = known["reference"]
        found = metric(*bound.args, **bound.kwargs)
        named = (
            found if isinstance(found, Mapping) else {getattr(metric, "__name__", "metric"): found}
        )
        return {name: float(np.mean(value)) for name, value in named.items()}


@dataclass(frozen=True)
class Scorer:
    files: Mapping[str, Runnable]
    reference: Any
    """The eager model, if there is one."""
    specs: Sequence[InputSpec]
    batch_size: int
    padding: Padding | None
    unwanted: Collection[str]
    metric: Callable[..., Any] | None
    threads: int | None
    class_count: int = 0
    narrowed_axes: Sequence[Axis] = ()
    """The ranges of the lossy files that accept fewer sizes than `specs`."""

    def _is_accepted(self, arrays: Arrays) -> bool:
        sizes = sizes_of(self.specs, [array.shape for array in arrays])
        return all(axis.allows(sizes.get(axis.name, axis.low)) for axis in self.narrowed_axes)

    def _add(
        self, tally: Tally, run: Runner, batch: list[Read], references: Sequence[Any]
    ) -> list[Any]:
        start = time.perf_counter()
        with blamed_on_input(f"{tally.name} fails on {batch[0][0].name}"):
            found = answers(run, [arrays for _, arrays in batch], self.specs, self.padding)
        tally.seconds += time.perf_counter() - start
        for read, outputs, reference in zip(batch, found, references, strict=True):
            tally.add(read[0], outputs, reference, self.class_count)
            reference = outputs if tally.name == PYTORCH else reference
            for name, value in (
                _measured(self.metric, read, outputs, reference).items() if self.metric else ()
            ):
                tally.values[name].append(value)
        return found

    def score(self, samples: Iterable[Sample], progress: Callable[[str], None]) -> list[Tally]:
        runners = {PYTORCH: self.reference} if self.reference else {}
        runners |= {name: file.opened() for name, file in self.files.items()}
        tallies, threads = list(map(Tally, runners)), self.threads or psutil.cpu_count() or 1
        start = time.perf_counter()

        def reads() -> Iterable[Read]:
            for read in read_ahead(samples, self.specs, threads, self.unwanted):
                if read and self._is_accepted(read[1]):
                    yield read
                else:
                    tallies[0].skipped += 1

        with ExitStack() as stack:
            if self.reference:
                from truecast.capture.state import preserved  # it imports torch

                stack.enter_context(preserved(self.reference.model, threads, 0))
            batches = in_batches(reads(), self.batch_size, self.padding)
            for batch in telling(batches, lambda _: progress(f"{tallies[0].count} samples")):
                references = [None] * len(batch)
                for tally in tallies:
                    found = self._add(tally, runners[tally.name], batch, references)
                    references = found if tally.name == PYTORCH else references
        for tally in tallies:
            tally.all_seconds = time.perf_counter() - start
        return tallies
