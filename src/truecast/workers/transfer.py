"""Files to and from a Ray node, which shares no disk with the caller."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ray

Parcels = Mapping[str, list[Any]]
"""For each relative path, references to the pieces of its content."""

_PIECE = 1 << 26


class Sender:
    """Each file goes into Ray's store once, however many tasks read it."""

    def __init__(self) -> None:
        self._sent: dict[tuple[Path, int, int], list[Any]] = {}

    def parcels(self, files: Iterable[Path], root: Path) -> Parcels:
        return {file.relative_to(root).as_posix(): self._pieces(file) for file in files}

    def _pieces(self, file: Path) -> list[Any]:
        status = file.stat()
        key = file, status.st_size, status.st_mtime_ns
        if key not in self._sent:
            with file.open("rb") as stream:
                self._sent[key] = [ray.put(each) for each in iter(lambda: stream.read(_PIECE), b"")]
        return self._sent[key]


def unpack(parcels: Parcels, root: Path) -> None:
    """Those that are not there yet."""
    for name, pieces in parcels.items():
        if not (file := root / name).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb") as stream:
                stream.writelines(map(ray.get, pieces))


def contents(folder: Path) -> dict[str, bytes]:
    """To be returned by value: a reference would be lost with the worker that made it."""
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def restore(found: Mapping[str, bytes], folder: Path) -> None:
    for name, content in found.items():
        (folder / Path(name).name).write_bytes(content)
