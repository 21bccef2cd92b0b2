"""A ceiling on memory, so that a run that needs too much fails by itself, not with the machine."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from truecast.errors import UsageError

_GROUP = Path("/sys/fs/cgroup")
_YOUNG_OBJECTS = 100_000


def available() -> int:
    """In bytes. A container may have less than its machine."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # no control group, or no limit in it
        figures = dict(line.split() for line in (_GROUP / "memory.stat").read_text().splitlines())
        return min(free, int((_GROUP / "memory.max").read_text()) - int(figures["anon"]))
    return free


@contextmanager
def ceiling(share: float) -> Iterator[None]:
    """On Linux, allocations fail once the process has grown by this share of what is free."""
    gc.collect(1)  # cycles that hold tensors may have waited long, under `fewer_collections`
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    before = soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    limit = process.memory_info().data + int(share * available())
    limit = limit if soft == psutil.RLIM_INFINITY else min(limit, soft)
    process.rlimit(psutil.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, before)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """PyTorch makes millions of lasting objects, which Python by default rescans too often."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _YOUNG_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def require_room_for(elements: float, what: str) -> None:
    """Inputs are made in float64 and then copied, so each element takes 16 bytes."""
    if 16 * elements > (free := available()):
        raise UsageError(
            f"{what} needs {16 * elements / 1e9:.3g} GB for the inputs alone, "
            f"and {free / 1e9:.1f} GB is free"
        )


def peak() -> int | None:
    """The most bytes that this process has had resident, on Linux."""
    with suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return None


def ran_out(error: BaseException | None) -> bool:
    """PyTorch's allocator raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError) or any(
        words in str(error) for words in ("can't allocate memory", "bad_alloc")
    )
