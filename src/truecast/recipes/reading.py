"""A recipe's file as its jobs, each whole and with its paths resolved."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from truecast.data.documents import read_document
from truecast.errors import UsageError
from truecast.recipes.model import JOB_NAME, Job, Recipe
from truecast.settings import SAMPLE_PHOTOS, Searching
from truecast.sources.arguments import split_config
from truecast.sources.paths import moved

MOST_JOBS = 1000
_WHOLE = ("inputs", "data", "file_name", "judge_as", "run")  # a job's own replaces the recipe's


def _merged(outer: Mapping[str, Any], inner: Mapping[str, Any]) -> dict[str, Any]:
    def both(key: str) -> bool:
        return key not in _WHOLE and all(
            isinstance(each.get(key), Mapping) for each in (outer, inner)
        )

    return {**outer, **{key: {**outer[key], **v} if both(key) else v for key, v in inner.items()}}


def _nested(overrides: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in overrides.items():
        first, dot, rest = key.partition(".")
        found = _merged(found, Job.by_own_names({first: {rest: value} if dot else value}))
    return found


def with_paths(
    job: Job,
    folder: Path,
    move: Callable[[Path], str] = str,
    exists: Callable[[Path], bool] = Path.exists,
) -> Job:
    """Each path, as seen from the folder, goes through `move`."""
    given = job.model_dump(mode="json", exclude_unset=True, exclude={"args", "set"})
    given = moved(given, folder, move, exists)
    if isinstance(given.get("eval"), Mapping):
        given["eval"] = moved(given["eval"], folder, move, exists)
        given |= (
            {"root": root} if (root := given["eval"].pop("root", None)) and not job.root else {}
        )
    if job.run:
        given["run"] |= {
            "inputs": [folder / each for each in job.run.inputs],
            "out": folder / job.run.out,
        }
    return Job.checked(**given, args=job.args or None, set=job.set or None)


def _job(given: Mapping[str, Any], folder: Path) -> Job:
    job = Job.checked(**given)
    if not job.source:
        raise UsageError("it names no source; add one, or pass --with source=SOURCE")
    if job.command == "export" and (flags := job.given_of(Searching)):
        raise UsageError(f"{flags[0]} steers a search, so it needs `command: optimize`")
    return with_paths(job, folder)


def _mapping(value: Any, what: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{what} must be a mapping, as in `key: value`")
    return value


def _jobs(path: Path, content: Any, overrides: Mapping[str, Any]) -> Iterator[tuple[str, Job]]:
    shared = Recipe.by_own_names(
        {k: v for k, v in _mapping(content, "it").items() if k != "$schema"}
    )
    jobs, changes = _mapping(shared.pop("jobs", None) or {}, "jobs"), _nested(overrides)
    folder = path.absolute().parent
    out = changes.pop("out", None) or shared.get("out") or f"{path.stem}.truecast"
    if len(jobs) > MOST_JOBS:
        raise UsageError(f"it has over {MOST_JOBS} jobs")
    if not jobs:
        name = folder.name if path.stem == "recipe" else path.stem
        yield name, _job(_merged(shared, changes) | {"out": out}, folder)
    for name, own in jobs.items():
        try:
            if not re.fullmatch(JOB_NAME, str(name)):
                raise UsageError(
                    "its name is a folder's, so it takes letters, digits and . _ - only"
                )
            own = Job.by_own_names(_mapping(own or {}, "it"))
            given = _merged(_merged(shared | {"out": f"{out}/{name}"}, own), changes)
            yield str(name), _job(given, folder)
        except UsageError as error:
            raise UsageError(f"in the job {name}, {error}") from None


def read_recipe(
    path: Path, only: Sequence[str] = (), overrides: Mapping[str, Any] | None = None
) -> dict[str, Job]:
    content = read_document(path)
    try:
        jobs = dict(_jobs(path, content, overrides or {}))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    for name in set(only) - jobs.keys():
        raise UsageError(
            f"{path} has no job {name!r}; the nearest is {get_close_matches(name, jobs, 1, 0)[0]!r}"
        )
    folders = [Path(str(job.out).casefold()) for job in jobs.values()]
    if len(set(folders)) < len(folders) or not set(folders).isdisjoint(
        p for f in folders for p in f.parents
    ):
        raise UsageError(f"{path}: two jobs have one output folder, or one inside the other")
    return {name: job for name, job in jobs.items() if name in (only or jobs)}


def files_of(job: Job) -> dict[str, list[Path]]:
    """What the bundle is made from, and what only the later steps read."""

    def of_code(text: str | None) -> list[Path]:
        place = Path(text.rpartition(":")[0] if ".py:" in text else text) if text else Path()
        return [place] if place.is_absolute() else []

    data = list(job.data.values()) if isinstance(job.data, dict) else [job.data]
    config = split_config(job.config)[0] if job.config else None
    own = [
        job.checkpoint,
        job.example,
        job.classes,
        config,
        *job.plugin_library,
        *of_code(job.source),
        *of_code(job.wrap),
        *(path for text in job.plugin_implementations.values() for path in of_code(text)),
    ]
    later = [*job.compare, *(job.run.inputs if job.run else ())]
    if not isinstance(job.eval, bool):
        later += [*filter(None, [job.eval.data]), *of_code(job.eval.metric)]
    data = [each for each in data if each != Path(SAMPLE_PHOTOS)]
    return {"model": list(filter(None, own)), "data": list(filter(None, data)), "later": later}
