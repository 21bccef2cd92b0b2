"""A recipe's job on a Ray node, which gets copies of its files and code in the same layout."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from truecast.bundle.manifest import RESULTS
from truecast.bundle.ownership import ALTERNATE_RESULTS
from truecast.bundle.writing import replace_folder, scratch_for
from truecast.data.files import files_in
from truecast.errors import UsageError
from truecast.recipes.doing import attempt
from truecast.recipes.model import Job
from truecast.recipes.reading import files_of, with_paths
from truecast.recipes.results import JobResult
from truecast.settings import BuildSettings
from truecast.sources.checkpoints import checkpoint_files
from truecast.targets.runnable import with_companions
from truecast.workers.cluster import RETRIES, ray, result_of, whole_node
from truecast.workers.transfer import Parcels, Sender, contents, restore, unpack

_MOST_CODE_FILES = 5000
_ROOT = Path("/")


def _code_in(folder: Path) -> Iterator[Path]:
    count = 0
    for root, folders, names in os.walk(folder):
        folders[:] = [
            n for n in folders if n[0] != "." and not Path(root, n, "pyvenv.cfg").exists()
        ]
        yield from (found := [Path(root, name) for name in names if name.endswith(".py")])
        if (count := count + len(found)) > _MOST_CODE_FILES:
            raise UsageError(
                f"{folder} holds over {_MOST_CODE_FILES} Python files, too many to send"
            )


def _needed(job: Job) -> Iterator[Path]:
    assert job.out is not None
    named = [each for paths in files_of(job).values() for each in paths]
    places = (Path((text or "").removeprefix("hf:")) for text in (job.source, job.tokenizer))
    for path in (*named, *job.ship, job.out, *(each for each in places if each.is_absolute())):
        if path.exists():
            yield from files_in(path) if path.is_dir() else with_companions(path)
    yield from checkpoint_files(job.checkpoint) if job.checkpoint else ()
    for folder in {*job.root, *(each.parent for each in named if each.suffix == ".py")}:
        yield from _code_in(folder)


def _on_node(name: str, job: Job, force: bool, parcels: Parcels) -> tuple[str, dict[str, bytes]]:
    """The folder is the same each time, since a model may hold its own path, and so its key."""
    mirror = (
        Path.home()
        / ".cache"
        / "truecast"
        / hashlib.sha256(bytes(job.out or _ROOT)).hexdigest()[:16]
    )
    shutil.rmtree(mirror, ignore_errors=True)

    def copy(path: Path) -> Path:
        return mirror / path.relative_to(_ROOT)

    try:
        unpack(parcels, mirror)
        job = with_paths(job, _ROOT, lambda path: str(copy(path)), lambda path: copy(path).exists())
        assert job.out is not None
        result = attempt(name, job, force, lambda _: None)
        made = contents(job.out) if result.status == "built" else {}
        prefix = str(mirror).encode()
        made |= {
            k: v.replace(prefix, b"") for k, v in made.items() if k in (RESULTS, ALTERNATE_RESULTS)
        }
        return result.model_dump_json().replace(str(mirror), ""), made
    finally:
        shutil.rmtree(mirror, ignore_errors=True)


def begin(name: str, job: Job, settings: BuildSettings, sender: Sender) -> Callable[[], JobResult]:
    """A job that times anything gets a node to itself. Gives a function that waits for it."""
    force, resource = settings.force, settings.ray_resource or job.ray_resource
    demand = (
        whole_node(resource)
        if job.command == "optimize" or job.bench or resource
        else {"CPU": job.threads or 1}
    )
    cpus = int(demand.pop("CPU"))
    task: Any = ray.remote(max_calls=1)(_on_node)  # a fresh process, for the next job's imports
    sent = job.model_copy(update={"run": None, "ray": None, "threads": job.threads or cpus})
    options = {"num_cpus": cpus, "resources": demand, "max_retries": RETRIES}
    pending = task.options(**options).remote(name, sent, force, sender.parcels(_needed(job), _ROOT))

    def wait() -> JobResult:
        assert job.out is not None
        text, made = result_of(pending)
        if made:
            with scratch_for(job.out.resolve()) as folder:
                (staged := folder / "bundle").mkdir()
                restore(made, staged)
                replace_folder(staged, job.out.resolve())
        return JobResult.model_validate_json(text)

    return wait
