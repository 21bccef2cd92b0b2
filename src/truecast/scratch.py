"""Temporary folders that go away however the run ends."""

import errno
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from truecast.errors import UsageError
from truecast.filenames import link_as_utf8

_PREFIX = ".truecast-"
_NAME = re.compile(r"\.truecast-[0-9a-f]*-([0-9]{19})-\w+")
_LOCK = "owner.lock"
_SETTLING_SECONDS = 5  # a new folder is not locked at once
_FULL_BYTES = 1 << 20

# It outlives a caller that is killed. Workers may take a moment to notice, and still write.
_JANITOR = """
import shutil, sys, time
sys.stdin.read()
for pause in (0, 1):
    time.sleep(pause)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


def _is_in_use(folder: Path) -> bool:
    """One that is not is removed, as after a power cut."""
    if not (found := _NAME.fullmatch(folder.name)):
        return False
    is_old = time.time() - int(found[1]) / 1e9 > _SETTLING_SECONDS
    with suppress(OSError):
        try:
            with FileLock(folder / _LOCK, blocking=False):
                pass
        except Timeout:
            return True
        if is_old:
            shutil.rmtree(folder)
    return False


@contextmanager
def _swept(folder: Path) -> Iterator[None]:
    command = [sys.executable, "-I", "-S", "-c", _JANITOR, str(folder)]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as janitor:
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            janitor.kill()


@contextmanager
def scratch(parent: Path | None = None, claim: Path | None = None) -> Iterator[Path]:
    """Only one at a time can have the same claim."""
    parent = parent or Path(tempfile.gettempdir())
    start = _PREFIX + (hashlib.sha256(bytes(claim)).hexdigest()[:12] if claim else "")
    with ExitStack() as stack:
        try:
            folder = Path(tempfile.mkdtemp(prefix=f"{start}-{time.time_ns()}-", dir=parent))
            stack.enter_context(_swept(folder))
            stack.enter_context(FileLock(folder / _LOCK))
        except OSError as error:
            raise UsageError(f"cannot write in {parent}: {error.strerror}") from None
        for other in (each for each in parent.glob(f"{_PREFIX}*") if each != folder):
            if _is_in_use(other) and claim and other.name.startswith(start) and other < folder:
                raise UsageError(f"another run is writing {claim}; wait, or choose another folder")
        try:
            yield stack.enter_context(link_as_utf8(folder))  # runtimes accept only UTF-8 paths
        except Exception as error:  # each library has its own way to report it
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if (
                is_full
                or "No space left" in str(error)
                or shutil.disk_usage(parent).free < _FULL_BYTES
            ):
                raise UsageError(f"the disk of {parent} is full; nothing was written") from error
            raise
