"""What a worker can be asked to do. Tasks name files and hold nothing else of size."""

import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from truecast import memory
from truecast.checks.store import load_arrays, save_arrays
from truecast.errors import TruecastError, summarize
from truecast.spec import Record
from truecast.targets import TARGETS, Details, Recipe
from truecast.targets.hardware import Hardware
from truecast.targets.runnable import Kernels, Runnable, Runner

PAUSE_SECONDS = 0.06  # a runtime's threads spin for a while after its last call
_PROFILE_TURNS = 10
_SHARE_OF_MEMORY = 0.8

Pulse = Callable[[], None]
"""Tells the caller that the task has not hung."""


@lru_cache(maxsize=1)
def _opened(file: Runnable) -> Runner:
    return file.open()


class _Task(Record):
    @property
    def reads(self) -> list[Path]:
        """Every file that it names."""
        values = (part for value in self.model_dump().values() for part in _leaves(value))
        return [each for each in values if isinstance(each, Path) and each.is_file()]

    @property
    def writes(self) -> Path | None:
        """The folder."""
        return None

    @property
    def steps(self) -> int:
        """How many signs of progress it gives."""
        return 1


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


class Machine(_Task):
    kind: Literal["machine"] = "machine"

    def perform(self, pulse: Pulse) -> dict[str, Any]:
        return Hardware.here().model_dump()


class Build(_Task):
    kind: Literal["build"] = "build"
    target: str
    source: Path
    destination: Path
    recipe: Recipe

    @property
    def writes(self) -> Path:
        return self.destination.parent

    def perform(self, pulse: Pulse) -> Details:
        return TARGETS[self.target].build(self.source, self.destination, self.recipe)


class Run(_Task):
    kind: Literal["run"] = "run"
    file: Runnable
    inputs: list[Path]
    folder: Path

    @property
    def writes(self) -> Path:
        return self.folder

    @property
    def steps(self) -> int:
        return len(self.inputs)

    def outputs_file(self, position: int) -> Path:
        return self.folder / f"{position}.npz"

    def perform(self, pulse: Pulse) -> list[str | None]:
        """For each input, the runtime's error, or None once its outputs are stored."""
        runner = _opened(self.file)
        errors: list[str | None] = []
        for position, file in enumerate(self.inputs):
            pulse()
            inputs = load_arrays(file)
            try:
                outputs = runner(inputs)
            except Exception as error:  # the runtimes' errors share no other base
                errors.append(summarize(error))
            else:
                save_arrays(self.outputs_file(position).with_suffix(""), outputs)
                errors.append(None)
        return errors


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """The first call, which finds cold caches and sleeping threads, counts only if it is long."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[1:] or times


def repeat_calls(
    call: Callable[[], object], count: int, pulse: Pulse = lambda: None
) -> list[float]:
    times = []
    for _ in range(count):
        times += time_calls(call, 0)
        if times[-1] > 1:
            pulse()
    return times


class Load(_Task):
    kind: Literal["load"] = "load"
    file: Runnable

    def perform(self, pulse: Pulse) -> float:
        self.file.format.module()  # its import is not the file's doing
        return time_calls(lambda: _opened(self.file), 0)[0]


class Peak(_Task):
    kind: Literal["peak"] = "peak"

    def perform(self, pulse: Pulse) -> int | None:
        return memory.peak()


class Time(_Task):
    """So many calls, or else for so long."""

    kind: Literal["time"] = "time"
    file: Runnable
    inputs: Path
    seconds: float
    calls: int

    def perform(self, pulse: Pulse) -> list[float]:
        runner, inputs = _opened(self.file), load_arrays(self.inputs)
        if self.calls:
            return repeat_calls(lambda: runner(inputs), self.calls, pulse)
        return time_calls(lambda: runner(inputs), self.seconds)


class Profile(_Task):
    """The files take turns, so that the machine's drift falls on all alike."""

    kind: Literal["profile"] = "profile"
    files: list[Runnable]
    inputs: Path
    calls_a_turn: int
    by_operator: bool

    def perform(self, pulse: Pulse) -> list[Kernels]:
        inputs = load_arrays(self.inputs)
        profilers = [file.profiler() for file in self.files]
        for profiler in profilers * _PROFILE_TURNS:
            pulse()
            time.sleep(PAUSE_SECONDS)
            profiler.run(inputs, self.calls_a_turn)
        return [profiler.kernels(self.by_operator) for profiler in profilers]


Task = Build | Machine | Load | Peak | Run | Time | Profile
TASKS: TypeAdapter[Task] = TypeAdapter(Annotated[Task, Field(discriminator="kind")])


def reply_to(task: Task, pulse: Pulse) -> dict[str, Any]:
    try:
        with memory.ceiling(_SHARE_OF_MEMORY), memory.fewer_collections():
            return {"result": task.perform(pulse)}
    except Exception as error:  # the caller reports it as this candidate's fate
        return {"error": str(error) if isinstance(error, TruecastError) else summarize(error)}
