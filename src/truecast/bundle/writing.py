"""Writing a bundle so that it appears whole or not at all."""

import ctypes
import hashlib
import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from truecast.bundle.manifest import MANIFEST, REPORT, RESULTS, Manifest
from truecast.bundle.ownership import ALTERNATE_RESULTS, list_user_files
from truecast.bundle.permissions import inherit_permissions
from truecast.bundle.report import Pictures, render_report
from truecast.errors import UsageError
from truecast.scratch import scratch

_HERE, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
_PRESERVED_NAMES = (RESULTS, ALTERNATE_RESULTS, ".DS_Store")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _beside(out: Path) -> Path:
    return next(parent for parent in out.parents if parent.exists())


def require_replaceable(out: Path) -> list[Path]:
    """Refuse `out` unless it is absent, empty or a bundle. Return the user's files to preserve."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file; choose another output folder")
    if Path.cwd().is_relative_to(out):
        raise UsageError(f"{out} holds the current folder; choose another output folder")
    if out.is_mount():
        raise UsageError(f"{out} is a mount point, which cannot be replaced; choose a folder in it")
    for folder in (out, _beside(out)):
        if folder.exists() and not os.access(folder, os.W_OK):
            raise UsageError(f"{folder} is read-only; choose another output folder")
    present = list(out.iterdir()) if out.exists() else []
    if all(path.name == ".DS_Store" for path in present):
        return present
    try:
        manifest = Manifest.read(out)
    except UsageError as error:
        raise UsageError(
            f"{out} is not empty and not a bundle, so it stays as it is; choose another "
            "output folder"
        ) from error
    user_files = list_user_files(out, manifest)
    if foreign := [p.name for p in user_files if p.name not in _PRESERVED_NAMES or p.is_dir()]:
        raise UsageError(
            f"{out} holds {min(foreign)}, which is not part of its bundle and would be lost; move "
            "it or choose another output folder"
        )
    return user_files


def scratch_for(out: Path) -> AbstractContextManager[Path]:
    """A private folder on the output's disk, so that finished files move and are not copied."""
    require_replaceable(out)
    return scratch(_beside(out), claim=out)


def write_whole(path: Path, text: str) -> None:
    directory = path.parent.resolve()
    with scratch(directory.parent) as temporary_directory:
        (staging_directory := temporary_directory / "bundle").mkdir()
        (staging_directory / path.name).write_text(text, encoding="utf-8")
        inherit_permissions(staging_directory, directory)
        (staging_directory / path.name).replace(path)


def _swapped(a: Path, b: Path) -> bool:
    """In one step, where the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(swap and swap(_HERE, bytes(a), _HERE, bytes(b), _EXCHANGE) == 0)


def _preserve_file(user_file: Path, staging_directory: Path) -> None:
    """A hard link keeps the metadata, and what a shell that has the file open still writes."""
    destination = staging_directory / user_file.name
    destination.unlink(missing_ok=True)  # a job on a cluster returns its copy
    try:
        os.link(user_file, destination, follow_symlinks=False)
    except OSError:  # no hard links on this file system, or to another user's file
        user_file.copy(destination, follow_symlinks=False, preserve_metadata=True)


def replace_folder(staged: Path, out: Path) -> None:
    for file in staged.iterdir():
        with file.open("r+b") as written:
            os.fsync(written.fileno())
    user_files = require_replaceable(out)  # it may have changed during the run
    if out.exists():
        inherit_permissions(staged, out)
    for user_file in user_files:
        _preserve_file(user_file, staged)
    out.parent.mkdir(parents=True, exist_ok=True)
    if _swapped(staged, out):
        return
    earlier = out.with_name(
        f"{out.name}.earlier-{os.getpid()}"
    )  # in sight, should the run be killed
    try:
        if out.exists():
            out.rename(earlier)
        staged.rename(out)
    finally:
        if earlier.exists():
            shutil.rmtree(earlier) if out.exists() else earlier.rename(out)


def publish(
    manifest: Manifest, files: Iterable[Path], pictures: Pictures, folder: Path, out: Path
) -> None:
    staged = folder / "bundle"
    staged.mkdir()
    for file in files:
        if (staged / file.name).exists() or file.name in (MANIFEST, REPORT, *_PRESERVED_NAMES):
            raise UsageError(f"two files of the bundle would be named {file.name}")
        file.rename(staged / file.name)
    (staged / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
    (staged / REPORT).write_text(render_report(manifest, pictures), encoding="utf-8")
    replace_folder(staged, out)
