"""Conversion of a table row's cells to a model's inputs."""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from truecast.data import images
from truecast.data.columns import Columns
from truecast.data.reader import Reader
from truecast.errors import UsageError, blamed_on_input
from truecast.spec import Array, InputSpec


class _EmbeddedFile(io.BytesIO):
    """The content of a file in a cell, which error messages name by its row."""

    def __init__(self, content: bytes, location: str) -> None:
        super().__init__(content)
        self._location = location

    def __str__(self) -> str:
        return self._location


def _resolve_media(cell: Any, table_path: Path, location: str) -> Any:
    """Return a cell's embedded file, or the path that it names, relative to the table."""
    content = cell.get("bytes") or cell.get("path") if isinstance(cell, Mapping) else cell
    if isinstance(content, bytes):
        return _EmbeddedFile(content, location)
    if isinstance(content, str):
        return table_path.parent / content
    raise UsageError(f"{location} holds neither the bytes nor the path of a file")


def _convert_numbers(cell: Any, spec: InputSpec, location: str) -> Array:
    with blamed_on_input(f"{location}: the values for {spec.name!r} are not a rectangular array"):
        array = np.asarray(cell)
    if array.dtype.kind not in "fiub":
        raise UsageError(f"{location}: the values for {spec.name!r} are missing or not numbers")
    # JSON writers print 1.0 as 1. Integer pixels stay an error, because their range is unknown.
    if spec.dtype.startswith("float") and not (images.Frame.of(spec) and array.max(initial=0) > 1):
        array = array.astype(np.float64)
    sizes = [size for size in spec.shape[1:] if isinstance(size, int)]
    if array.ndim <= 1 and len(sizes) == len(spec.shape) - 1 and array.size == math.prod(sizes):
        return array.reshape(1, *sizes)
    return array[None] if array.ndim == len(spec.shape) - 1 else array


class RowDecoder:
    def __init__(
        self,
        columns: Columns,
        specs: Sequence[InputSpec],
        reader: Reader,
        longest_side: float | None,
    ) -> None:
        self._columns, self._specs, self._reader = columns, specs, reader
        self._longest_side = longest_side
        text_specs = [spec for spec in specs if spec.name not in dict(columns.inputs)]
        self.encoder = reader.encoder(text_specs) if columns.texts else None

    def decode_row(self, values: Iterable[Any], table_path: Path, line: int) -> list[Array]:
        cells, location = list(values), f"{table_path}:{line}"
        if self._columns.audio:
            return self._decode_audio(cells[0], table_path, location)
        text_count = len(self._columns.texts)
        arrays: dict[str, Array] = {}
        if self.encoder:
            if any(isinstance(cell, list | dict | bytes) for cell in cells[:text_count]):
                raise UsageError(f"{location}: the text is not a string")
            texts = ["" if cell is None else str(cell).strip() for cell in cells[:text_count]]
            names = [spec.name for spec in self.encoder.specs]
            arrays.update(zip(names, self.encoder(texts), strict=True))
        specs = {spec.name: spec for spec in self._specs}
        for (name, _), cell in zip(self._columns.inputs, cells[text_count:], strict=True):
            if name in self._columns.image_inputs:
                image = images.open_image(_resolve_media(cell, table_path, location))
                arrays[name] = self._reader.image(image, specs[name], self._longest_side)
            else:
                arrays[name] = _convert_numbers(cell, specs[name], location)
        return [arrays[name] for name in specs]

    def _decode_audio(self, cell: Any, table_path: Path, location: str) -> list[Array]:
        assert self._reader.sound
        if isinstance(cell, Mapping) and cell.get("array") is not None:  # a decoded waveform
            file = _EmbeddedFile(b"", location)
            with blamed_on_input(f"cannot read the waveform {location}"):
                waveform = np.asarray(cell["array"], np.float32).T
                write = import_module("soundfile").write
                write(file, waveform, cell["sampling_rate"], "FLOAT", format="WAV")
            cell = file.getvalue()
        names = [spec.name for spec in self._specs]
        return self._reader.sound.sound(_resolve_media(cell, table_path, location), names)
