"""`build`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import truecast
from truecast.errors import TruecastError, UsageError
from truecast.memory import fewer_collections
from truecast.recipes.doing import Progress, attempt, failure
from truecast.recipes.model import Job
from truecast.recipes.reading import files_of, read_recipe
from truecast.recipes.results import Build, JobResult
from truecast.settings import BuildSettings
from truecast.workers import on_cluster


def _begun(
    name: str, job: Job, start: Callable[[str, Job], Callable[[], JobResult]], tell: Progress
) -> Callable[[], JobResult]:
    try:
        if absent := [str(e) for paths in files_of(job).values() for e in paths if not e.exists()]:
            raise UsageError(f"{' and '.join(absent)} not found")
        return start(name, job)
    except TruecastError as error:
        tell(f"{name}: {error}")
        return partial(failure, name, error)


def _finished(name: str, job: Job, wait: Callable[[], JobResult]) -> JobResult:
    assert job.out is not None
    try:
        if (result := wait()).status == "failed":
            return result
        found: dict[str, Any] = {"bundle": Path(os.path.relpath(job.out))}
        if job.run:
            own: dict[str, Any] = {"out": job.run.out, "keep_outputs": job.run.keep_outputs}
            found["run"] = truecast.run(job.out, *job.run.inputs, **own)
        return result.model_copy(update=found)
    except TruecastError as error:
        return failure(name, error)


@fewer_collections()
def build(
    recipe: str | os.PathLike[str], *, progress: Progress | None = None, **settings: Any
) -> Build:
    """Do every job of a recipe. One that fails is in the result, and does not stop the rest."""
    checked, tell = BuildSettings.checked(**settings), progress or (lambda _: None)
    jobs = read_recipe(Path(recipe).expanduser(), checked.only, checked.overrides)

    def here(name: str, job: Job) -> Callable[[], JobResult]:
        return partial(attempt, name, job, checked.force, lambda step: tell(f"{name}: {step}"))

    with ExitStack() as stack:
        start: Callable[[str, Job], Callable[[], JobResult]] = here
        if checked.ray:
            stack.enter_context(on_cluster(checked.ray))
            from truecast.recipes.remote import begin
            from truecast.workers.transfer import Sender

            start = partial(begin, settings=checked, sender=Sender())
        waits = {name: _begun(name, job, start, tell) for name, job in jobs.items()}
        results = []
        for name, wait in waits.items():
            results.append(_finished(name, jobs[name], wait))
            tell(f"{name}: {results[-1].status}")
    status = min((each.exit_status for each in results if each.exit_status), default=0)
    return Build(passed=not status, exit_status=status, jobs=results)
