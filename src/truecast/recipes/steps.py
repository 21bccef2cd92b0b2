"""What a job does with its bundle: compare, time and score."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import truecast
from truecast.errors import CheckError
from truecast.fields import Group
from truecast.recipes.model import Job
from truecast.recipes.results import Findings
from truecast.settings import Cluster, Judging, ModelSettings


def part(job: Group | bool, group: type[Group] | None = None) -> dict[str, Any]:
    """The settings that were given, of that group."""
    if isinstance(job, bool):
        return {}
    names = job.model_fields_set & (group or type(job)).model_fields.keys()
    return {name: getattr(job, name) for name in names}


def findings(job: Job, bundle: Path, key: str, progress: Callable[[str], None]) -> Findings:
    files: list[Any] = [bundle, *job.compare]
    # The files state their own shapes, and whether they take bytes.
    shared = part(job, ModelSettings) | {"inputs": None, "embed_preprocessing": None}
    shared |= {"against": job.source, "progress": progress}
    found: dict[str, Any] = {}
    if job.compare:
        comparison = truecast.verify(files, **shared, **part(job, Judging))
        others = list(map(str, job.compare))
        for file in (each for each in comparison.files if each.file not in others):
            if file.status == "failed":
                raise CheckError(f"{file.file} fails the comparison: {file.reason}")
        notes = [*comparison.notes, "Other people's files are reported, and do not decide the run."]
        found["comparison"] = comparison.model_copy(update={"passed": True, "notes": notes})
        found["graphs"] = truecast.inspect(files).files
    if job.bench:
        found["bench"] = truecast.bench(files, **shared | {"data": None}, **part(job.bench))
    if job.eval:
        found["eval"] = truecast.eval(files, **shared | part(job.eval), **part(job, Cluster))
    return Findings(key=key, **found)
