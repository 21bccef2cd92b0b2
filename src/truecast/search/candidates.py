"""Candidate files, and the workers that build and run them."""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truecast import memory
from truecast.bundle.manifest import (
    Accuracy,
    Artifact,
    LossCheck,
    ProbeCheck,
    Rejection,
    Timing,
    WorstSample,
)
from truecast.bundle.writing import sha256
from truecast.checks.store import load_arrays
from truecast.errors import WorkerError
from truecast.search.clock import telling
from truecast.settings import EXACT
from truecast.spec import Array, InputSpec, find_shape_mismatch
from truecast.targets import Details, Recipe, Target
from truecast.targets.hardware import CPU, Hardware
from truecast.targets.runnable import FORMATS, Kernels, Runnable
from truecast.workers.process import Worker
from truecast.workers.tasks import Build, Load, Machine, Peak, Profile, Run, Time

if TYPE_CHECKING:  # verifying a bundle alone imports no reader of data
    from truecast.search.evidence import Stored

_PATIENCE_SECONDS = 120
_SLOWEST = 50  # times PyTorch, beyond which a runtime is taken to hang
_LOAD_BYTES_A_SECOND = 5e6
_BUILD_PATIENCE = 5  # a quantizer gives no sign of progress
_CHUNK = 16
_PROFILE_TURN_SECONDS = 0.1
_MOST_PROFILED_CALLS = 16


@dataclass(eq=False)
class Entry:
    """A candidate, and all that has been found out about it so far."""

    target: Target
    precision: str
    folder: Path
    options: Mapping[str, str]
    device: str = CPU
    names: Mapping[str, str] = field(default_factory=dict)
    """File names by id, and under "" what the others start with."""
    variant: str = ""
    details: Details = field(default_factory=dict)
    steps: list[str] = field(default_factory=list)
    outlook: float | None = None
    """The bound on its loss on the choice samples, as a share of the budget."""
    checks: list[ProbeCheck] = field(default_factory=list)
    losses: list[LossCheck] = field(default_factory=list)
    accuracy: Accuracy | None = None
    timing: Timing | None = None
    worst: dict[Path, WorstSample] = field(default_factory=dict)
    kept: dict[Path, list[Array]] = field(default_factory=dict)
    """Its outputs for the probes that the bundle keeps. Both are by the file of the inputs."""
    inputs: list[InputSpec] | None = None
    """The shapes that a lossy file may accept, once it has been judged across the ranges."""
    range_losses: list[LossCheck] = field(default_factory=list)
    range_failure: str | None = None
    rejection: str | None = None
    is_deselected: bool = False
    is_verified: bool = False

    @property
    def id(self) -> str:
        return "-".join(filter(None, (self.target.label, self.precision, self.variant)))

    @property
    def is_exact(self) -> bool:
        return self.precision == EXACT

    @property
    def path(self) -> Path:
        suffix = self.target.suffix_on(self.device)
        if self.id in self.names:
            return (self.folder / self.names[self.id]).with_suffix(Path(f"_{suffix}").suffix)
        parts = (self.names.get("", "model"), not self.is_exact and self.precision, self.variant)
        return self.folder / (".".join(each for each in parts if each) + suffix)

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.iterdir())

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def runnable(self, threads: int, plugin_libraries: tuple[Path, ...]) -> Runnable:
        return Runnable(
            path=self.path,
            options=tuple(self.options.items()),
            threads=threads,
            device=self.device,
            plugin_libraries=plugin_libraries,
        )

    def _findings(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "runtime": self.target.runtime,
            "precision": self.precision,
            "options": self.options,
            "steps": self.steps,
            "device": self.device,
            "details": self.details,
            "size_bytes": self.size_bytes or None,
            "checks": self.checks,
            "losses": self.losses,
            "range_losses": self.range_losses,
            "accuracy": self.accuracy,
            "timing": self.timing,
        }

    def select_accepted(self, samples: Sequence[Stored]) -> list[Stored]:
        """Return the `samples` that are inside the ranges to which it was narrowed."""
        return [
            s for s in samples if not (self.inputs and find_shape_mismatch(self.inputs, s.shapes))
        ]

    def deselect(self, reason: str) -> None:
        """Leave it out of the bundle. That is no rejection, unless it failed in its ranges."""
        self.is_deselected = not self.range_failure
        self.rejection = (
            reason if self.is_deselected else f"outside the budget {self.range_failure}"
        )

    def as_rejection(self) -> Rejection:
        return Rejection(**self._findings(), reason=self.rejection or "", passed=self.is_deselected)

    def as_artifact(self, on_sample_photos: bool, model_inputs: Sequence[InputSpec]) -> Artifact:
        return Artifact(
            **self._findings(),
            path=self.path.name,
            files={file.name: sha256(file) for file in self.files},
            inputs=None if self.inputs == model_inputs else self.inputs,
            worst_samples=list(self.worst.values()),
            status="verified" if self.is_verified else "unverified",
            verified_on=f"{FORMATS[self.path.suffix].runtime} {self.device.upper()}",
            demonstration=on_sample_photos and not self.is_exact,
        )


class Workshop:
    """Each candidate stays loaded in a worker of its own, for as long as memory allows."""

    def __init__(
        self, scratch: Path, threads: int, progress: Callable[[str], None], node: Any = None
    ) -> None:
        """`node` is a Ray cluster's, if the workers are to be there."""
        self.scratch = scratch
        self.node_name: str | None = node and node.wait()
        self._progress = progress
        self._node = node
        self._new_worker: Callable[[], Worker] = node.worker if node else partial(Worker, scratch)
        self._begun: dict[Entry, Callable[[float], Details]] = {}
        self.threads = threads
        self.devices: dict[str, str] = {}
        """By target, where it is not the CPU."""
        self.names: Mapping[str, str] = {}
        self.plugin_libraries: tuple[Path, ...] = ()
        self.wants_full_range = False
        self.eager_seconds = 0.0
        """The longest that PyTorch has taken on one input."""
        self._numbers = count()
        self._builder = self._new_worker()
        self._runners: dict[Entry, Worker] = {}
        self._spare = self._new_worker()
        self._spare.start()  # it imports while the model is captured

    @cached_property
    def hardware(self) -> Hardware:
        """Of the workers."""
        return (
            Hardware(**self._builder.call(Machine(), _PATIENCE_SECONDS))
            if self._node
            else Hardware.here()
        )

    def prepare(self, targets: Iterable[Target]) -> None:
        """Capture takes one core, and meanwhile the builder can import on another."""
        self._builder.start(*(each.module for each in targets))

    def weight_bits(self, target: Target) -> int:
        """In int8. A file for a CPU may be taken to one on which 8 bits overflow."""
        if self.devices.get(target.name, CPU) != CPU:
            return 8
        may_travel = not (self.wants_full_range or target.is_symmetric)
        return 7 if may_travel or self.hardware.int8_saturates else 8

    def new_folder(self) -> Path:
        folder = self.scratch / f"work-{next(self._numbers)}"
        folder.mkdir()
        return folder

    def entry(
        self, target: Target, precision: str, options: Mapping[str, str] | None = None
    ) -> Entry:
        options, device = (
            options or target.options_for(precision),
            self.devices.get(target.name, CPU),
        )
        return Entry(target, precision, self.new_folder(), options, device, self.names)

    def _patience(self, size_bytes: int, calls: int = 1) -> float:
        loading = size_bytes / _LOAD_BYTES_A_SECOND
        return _PATIENCE_SECONDS + loading + _SLOWEST * calls * self.eager_seconds

    def _make_room(self, needed_bytes: int) -> None:
        for other in list(self._runners):
            if memory.available() < needed_bytes:
                self.release(other)

    def begin(self, entry: Entry, source: Path, recipe: Recipe) -> None:
        """Start a build that will be asked for, if there is another machine for it."""
        if self._node and self._node.has_others:
            task = Build(
                target=entry.target.name, source=source, destination=entry.path, recipe=recipe
            )
            self._begun[entry] = self._node.begin_elsewhere(task)

    def has_begun(self, entry: Entry) -> bool:
        return entry in self._begun

    def build(self, entry: Entry, source: Path, recipe: Recipe, weight_bytes: int) -> None:
        self._make_room(6 * weight_bytes)
        task = Build(target=entry.target.name, source=source, destination=entry.path, recipe=recipe)
        try:
            finish = self._begun.pop(entry, None) or partial(self._builder.call, task)
            entry.details = finish(
                _BUILD_PATIENCE * self._patience(weight_bytes, 1 + len(recipe.calibration) // 20),
            )
        except WorkerError as error:
            raise WorkerError(f"could not be built: {error}") from None
        finally:
            if memory.available() < 10 * weight_bytes:
                self._builder.close()

    def _loaded(self, entry: Entry) -> tuple[Worker, Runnable]:
        if entry not in self._runners:
            self._make_room(4 * entry.size_bytes)
            self._runners[entry], self._spare = self._spare, self._new_worker()
        return self._runners[entry], self._runnable(entry)

    def _runnable(self, entry: Entry) -> Runnable:
        return entry.runnable(self.threads, self.plugin_libraries)

    def run(self, entry: Entry, inputs: Sequence[Path]) -> Iterator[list[Array] | str]:
        """The outputs for each file of inputs, or the runtime's error. Lazy, a few at a time."""
        results = self._results(entry, inputs)
        return telling(results, lambda done: self._progress(f"{done} of {len(inputs)} inputs"))

    def _results(self, entry: Entry, inputs: Sequence[Path]) -> Iterator[list[Array] | str]:
        for start in range(0, len(inputs), _CHUNK):
            worker, file = self._loaded(entry)
            task = Run(
                file=file, inputs=list(inputs[start : start + _CHUNK]), folder=self.new_folder()
            )
            try:
                errors = worker.call(task, self._patience(entry.size_bytes))
            except WorkerError as error:
                raise WorkerError(f"failed in {entry.target.runtime}: {error}") from None
            for position, problem in enumerate(errors):
                yield problem or load_arrays(task.outputs_file(position))
            shutil.rmtree(task.folder)

    def time(self, entry: Entry, inputs: Path, seconds: float = 0, calls: int = 0) -> list[float]:
        worker, file = self._loaded(entry)
        task = Time(file=file, inputs=inputs, seconds=seconds, calls=calls)
        return list(worker.call(task, self._patience(entry.size_bytes)))

    def profile(
        self, entries: Sequence[Entry], inputs: Path, seconds: float, by_operator: bool = False
    ) -> list[Kernels]:
        """`seconds` is what a call takes."""
        calls = min(math.ceil(_PROFILE_TURN_SECONDS / seconds), _MOST_PROFILED_CALLS)
        task = Profile(
            files=list(map(self._runnable, entries)),
            inputs=inputs,
            calls_a_turn=calls,
            by_operator=by_operator,
        )
        return list(self._builder.call(task, self._patience(entries[0].size_bytes, calls)))

    def load(self, entry: Entry) -> float:
        """Gives how many seconds it took."""
        worker, file = self._loaded(entry)
        return float(worker.call(Load(file=file), self._patience(entry.size_bytes)))

    def peak_memory(self, entry: Entry) -> int | None:
        worker = self._runners.get(entry)
        return worker.call(Peak(), _PATIENCE_SECONDS) if worker else None

    def release(self, entry: Entry) -> None:
        if worker := self._runners.pop(entry, None):
            worker.close()

    def close(self) -> None:
        for worker in (self._builder, self._spare, *self._runners.values()):
            worker.close()
