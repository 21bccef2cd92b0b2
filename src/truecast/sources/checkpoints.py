"""A checkpoint's files as one flat dict of tensors."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from truecast.errors import UsageError, summarize
from truecast.sources.unpickling import read_pickled_weights

Place = tuple[str, str]
"""The keys of the dicts around a state dict, each with a dot after it, and the key in that."""

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_SHARD = re.compile(r"-[0-9]+-of-([0-9]+)")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_DEEPEST = 40


def _in_folder(folder: Path) -> Path:
    files = sorted(folder.glob("*.index.json"), key=lambda path: "safetensors" not in path.name)[:1]
    files = files or sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES)
    if len({_SHARD.sub("", path.name) for path in files}) != 1:
        found = ", ".join(path.name for path in files[:8]) or "none"
        raise UsageError(f"--checkpoint must name one of the files of weights in {folder}: {found}")
    return files[0]


def checkpoint_files(path: Path) -> list[Path]:
    """The file, or all shards of which it is the folder, the index or one."""
    if not path.exists():
        raise UsageError(f"the checkpoint {path} does not exist")
    path = _in_folder(path) if path.is_dir() else path
    if path.suffix.lower() == ".json":
        try:
            names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            files = [path.with_name(name) for name in names]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is not an index of shards: {summarize(error)}") from None
    elif shard := _SHARD.search(path.name):
        count = shard[1]
        files = [
            path.with_name(_SHARD.sub(f"-{k:0{len(count)}}-of-{count}", path.name))
            for k in range(1, min(int(count), 10_000) + 1)
        ]
    else:
        files = [path]
    for file in files:
        if not file.is_file():
            raise UsageError(f"the shard {file} does not exist")
    return files


def _why(path: Path, error: Exception) -> str:
    if isinstance(error, UsageError | OSError):
        return str(error)
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    if not start:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is only a Git LFS pointer; run git lfs pull"
    if start.startswith((b"<!doctype", b"<html")):
        return "it is a web page, so its download failed"
    return f"it is cut short, or no checkpoint ({summarize(error, 120)})"


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return read_pickled_weights(path)
    except Exception as error:  # each format has errors of its own
        raise UsageError(f"cannot read the checkpoint {path}: {_why(path, error)}") from error


def _items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {}
    if all(isinstance(value.get(part), Mapping) for part in _MODULE_PARTS):
        return {key: each for part in _MODULE_PARTS for key, each in value[part].items()}
    return value


def _tensors(value: Any, outer: str, inner: str, seen: set[int]) -> Iterator[tuple[Place, Tensor]]:
    is_module = isinstance(value, Mapping) and "_modules" in value
    if id(value) in seen or (outer + inner).count(".") > _DEEPEST:
        return
    seen.add(id(value))
    for key, each in _items(value).items():
        if isinstance(each, Tensor):
            yield (outer, f"{inner}{key}"), each
        elif isinstance(each, Mapping | list | tuple):
            place = (outer, f"{inner}{key}.") if is_module else (f"{outer}{inner}{key}.", "")
            yield from _tensors(each, *place, seen)


def read_checkpoint(path: Path) -> dict[Place, Tensor]:
    """Memory-mapped, where the format allows."""
    contents = list(map(_read, checkpoint_files(path)))
    found = {place: t for each in contents for place, t in _tensors(each, "", "", set())}
    if not found:
        raise UsageError(f"the checkpoint {path} holds no tensors")
    return found
