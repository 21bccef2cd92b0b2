"""One job of a recipe, or as much of it as has changed."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

from truecast.bundle.loading import require_unchanged
from truecast.bundle.manifest import RESULTS, Manifest
from truecast.bundle.ownership import ALTERNATE_RESULTS, is_build_results
from truecast.bundle.writing import require_replaceable, write_whole
from truecast.errors import TruecastError, UsageError, summarize
from truecast.extras import is_own
from truecast.recipes.dependencies import extend_key, is_key_current, record_dependencies
from truecast.recipes.fingerprint import Digest, of_model
from truecast.recipes.model import Job
from truecast.recipes.reading import files_of
from truecast.recipes.results import Findings, JobResult
from truecast.recipes.steps import findings, part
from truecast.search.subject import Given, Subject
from truecast.settings import Settings
from truecast.targets import needs_bounds
from truecast.targets.runnable import with_companions

Progress = Callable[[str], None]


@contextmanager
def _own_imports() -> Iterator[Callable[[], set[str]]]:
    """Gives those made so far. They are undone: another job may have a module of that name."""
    before, path = set(sys.modules), sys.path.copy()
    invalidate_caches()
    try:
        yield lambda: sys.modules.keys() - before
    finally:
        own = [name for name in sys.modules.keys() - before if is_own(sys.modules[name])]
        sys.path[:] = path
        for name in own:
            del sys.modules[name]
        gc.collect()  # the next model may need the memory


def _get_current_key(bundle: Path, key: str) -> str | None:
    """Return the bundle's key if it extends `key` and the bundle is intact."""
    with suppress(TruecastError):
        manifest = Manifest.read(bundle)
        if is_key_current(manifest.build_key, key, bundle):
            for digests in (manifest.side_files, *(each.files for each in manifest.artifacts)):
                require_unchanged(bundle, digests)
            return manifest.build_key
    return None


def _bundle(job: Job, force: bool, progress: Progress) -> tuple[str, bool]:
    """Gives its key, and whether it was made anew."""
    assert job.out and job.source
    settings = Settings.checked(**part(job, Settings))
    require_replaceable(job.out.resolve())
    with (
        _own_imports() as imported,
        record_dependencies() as dependencies,
        Subject.opened(Given(job.source), settings, progress, needs_bounds(job.target)) as subject,
    ):
        digest = of_model(subject, imported())
        digest.add(
            (
                job.command,
                job.source,
                settings.model_dump(exclude={"out"}),
                sorted(settings.model_fields_set),
            )
        )
        digest.add_files([*files_of(job)["data"], *job.plugin_library])
        if not force and (stored_key := _get_current_key(job.out, str(digest))):
            return stored_key, False
        from truecast.search.producing import COMMANDS, produce  # slow to import

        kind = COMMANDS[job.command]
        kind.check(settings)
        extend = partial(extend_key, dependencies=dependencies, bundle=job.out)
        produce(kind, subject, settings, progress, extend, str(digest))
        return extend(str(digest)), True


def _findings(job: Job, bundle_key: str, progress: Progress) -> tuple[Findings, bool]:
    assert job.out is not None
    paths = [job.out / RESULTS, job.out / ALTERNATE_RESULTS]
    previous_paths = list(filter(is_build_results, paths))
    if not (job.compare or job.bench or job.eval):
        for path in previous_paths:
            path.unlink()
        return Findings(), False
    digest = Digest(bundle_key, job.model_dump(include={"compare", "bench", "eval"}))
    digest.add_files(each for file in files_of(job)["later"] for each in with_companions(file))
    writable_paths = [
        p for p in paths if p in previous_paths or not p.exists(follow_symlinks=False)
    ]
    if not writable_paths:
        raise UsageError(f"truecast wrote neither {paths[0]} nor {paths[1]}; move one of them")
    results_path = writable_paths[0]
    with suppress(OSError, ValueError):
        found = Findings.model_validate_json(results_path.read_bytes())
        if is_key_current(found.key, str(digest), job.out):
            return found, False
    with _own_imports(), record_dependencies() as dependencies:
        found = findings(job, job.out, str(digest), progress)
        found = found.model_copy(update={"key": extend_key(str(digest), dependencies, job.out)})
    if results_path.name != RESULTS:
        progress(f"Writing {results_path.name}, since truecast did not write {RESULTS}")
    write_whole(results_path, found.model_dump_json(indent=1) + "\n")
    for path in set(previous_paths) - {results_path}:
        path.unlink()
    return found, True


def failure(name: str, error: Exception, seconds: float = 0.0) -> JobResult:
    told, status = (
        (str(error), error.exit_status)
        if isinstance(error, TruecastError)
        else (summarize(error), 1)
    )
    return JobResult(name=name, status="failed", error=told, exit_status=status, seconds=seconds)


def attempt(name: str, job: Job, force: bool, progress: Progress) -> JobResult:
    start = time.monotonic()
    try:
        progress("Loading the model")
        key, is_new = _bundle(job, force, progress)
        found, are_new = _findings(job, key, progress)
    except Exception as error:  # even a bug costs only its own job
        return failure(name, error, time.monotonic() - start)
    result: dict[str, Any] = dict(found, status="built" if is_new or are_new else "unchanged")
    return JobResult(name=name, seconds=time.monotonic() - start, **result)
