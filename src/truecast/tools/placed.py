"""Finished files in workers, as candidates are, so that a crash is a finding."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from truecast.errors import UsageError, WorkerError
from truecast.scratch import scratch
from truecast.search.candidates import Entry, Workshop
from truecast.settings import EXACT
from truecast.targets import TARGETS
from truecast.targets.runnable import Runnable
from truecast.tools.deployed import Deployed


@dataclass(eq=False, kw_only=True)
class Placed(Entry):
    deployed: Deployed
    file: Runnable
    load_seconds: float = 0.0

    @property
    def id(self) -> str:
        return self.deployed.name

    @property
    def size_bytes(self) -> int:
        return self.deployed.size_bytes

    def runnable(self, threads: int, plugin_libraries: tuple[Path, ...]) -> Runnable:
        return self.file.model_copy(update={"threads": threads})


def placed(shop: Workshop, deployed: Deployed, file: Runnable | None = None) -> Placed:
    """Loaded in its worker."""
    file = file or deployed.file
    target = next(each for each in TARGETS.values() if each.runtime == file.format.runtime)
    precision = "lossy" if deployed.is_lossy else EXACT
    entry = Placed(target, precision, file.path.parent, {}, deployed=deployed, file=file)
    try:
        entry.load_seconds = shop.load(entry)
    except WorkerError as error:
        raise UsageError(f"{deployed.name} cannot be loaded by {target.runtime}: {error}") from None
    return entry


@contextmanager
def workshop(threads: int | None, progress: Callable[[str], None]) -> Iterator[Workshop]:
    count = threads or min(psutil.cpu_count(logical=False) or 1, psutil.cpu_count() or 1)
    with (
        scratch() as folder,
        closing(Workshop(folder, count, progress)) as shop,
    ):
        yield shop
