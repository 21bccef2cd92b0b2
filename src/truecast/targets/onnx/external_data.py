"""The files in which an ONNX model keeps its tensors."""

import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]


def _iterate_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Visit every message: tensors are also in attributes, subgraphs, functions and sparse ones."""
    worklist: list[Any] = [model]
    while worklist:
        if isinstance(message := worklist.pop(), onnx.TensorProto):
            yield message
            continue
        for field, value in message.ListFields():
            if field.message_type:
                worklist.extend(value if field.is_repeated else [value])


def find_external_data(model: onnx.ModelProto) -> dict[Path, int]:
    """Return each referenced path, relative to the model's directory, and its minimum size."""
    minimum_sizes: dict[Path, int] = {}
    for tensor in _iterate_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            location = Path(os.path.normpath(entries.get("location", "")))
            end = int(entries.get("offset", 0)) + int(entries.get("length", 0))
            minimum_sizes[location] = max(end, minimum_sizes.get(location, 0))
    return minimum_sizes


@lru_cache
def _read_locations(path: Path, version: tuple[int, ...]) -> list[Path]:
    """Cached by `version`, since every task for a cluster asks, and a model can be 2 GB."""
    try:
        return sorted(find_external_data(onnx.load(path, load_external_data=False)))
    except DecodeError, ValueError:  # whatever loads the model reports this
        return []


def list_external_files(path: Path) -> list[Path]:
    """Omit locations outside the model's directory, which runtimes refuse to read."""
    status = path.stat()
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return [
        path.parent / location
        for location in _read_locations(path, version)
        if not location.anchor and ".." not in location.parts
    ]
