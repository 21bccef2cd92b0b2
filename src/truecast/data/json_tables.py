"""Rows of JSON Lines files and JSON arrays, decoded one at a time."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from truecast.data.columns import (
    PREVIEW_ROW_COUNT,
    Columns,
    ColumnSelector,
    find_indices,
    format_label,
)
from truecast.data.rows import IndexedTable, Row, Table
from truecast.data.text import open_text
from truecast.errors import UsageError

SUFFIXES = frozenset((".json", ".jsonl", ".ndjson"))
_CHUNK_LENGTH = 1 << 14
_MAX_VALUE_LENGTH = 1 << 26
_MAX_CACHED_KEY_SETS = 256
_WHITESPACE = re.compile(r"\s*")
_VALUE_END = re.compile(r"\s*([,\]])")
_WRAPPED_ARRAY = re.compile(r'"(?:data|rows|records|examples|items|samples)"\s*:\s*\[(?=\s*[{"])')

type _Values = Iterator[tuple[int, Any]]


class _ArrayStream:
    """The elements of a JSON array. A position is a chunk's file position and an offset in it."""

    def __init__(self, path: Path, file: TextIO, start_offset: int, is_wrapped: bool) -> None:
        self._path, self._file, self._is_wrapped = path, file, is_wrapped
        self._decoder = json.JSONDecoder()
        self.seek((0, start_offset))

    def tell(self) -> tuple[int, int]:
        return self._chunk_position, self._offset

    def seek(self, position: tuple[int, int], chunk_length: int = _CHUNK_LENGTH) -> None:
        self._chunk_position, self._offset = position
        self._file.seek(self._chunk_position)
        self._chunk = self._file.read(self._offset + chunk_length)

    def _extend_chunk(self) -> bool:
        """Start a longer chunk at the current offset. Return False if none can be read."""
        unread_length = len(self._chunk) - self._offset
        if unread_length > _MAX_VALUE_LENGTH:
            return False
        self._file.seek(self._chunk_position)
        self._file.read(self._offset)
        self.seek((self._file.tell(), 0), max(2 * unread_length, _CHUNK_LENGTH))
        return len(self._chunk) > unread_length

    def iterate_values(self, last_number: int) -> _Values:
        number = last_number + 1
        while True:
            whitespace = _WHITESPACE.match(self._chunk, self._offset)
            start = whitespace.end() if whitespace else self._offset
            if self._chunk.startswith("]", start):
                remainder = self._chunk[start + 1 :] + self._file.read(_CHUNK_LENGTH)
                if remainder.strip() and not self._is_wrapped:
                    raise UsageError(f"{self._path} is not JSON: text follows the end of the array")
                return
            try:
                value, end = self._decoder.raw_decode(self._chunk, start)
                if not (separator := _VALUE_END.match(self._chunk, end)):
                    raise ValueError("Expecting ',' or ']'")
            except (ValueError, RecursionError) as error:
                if self._extend_chunk():
                    continue
                reason = getattr(error, "msg", error)
                raise UsageError(f"{self._path}, element {number}, is not JSON: {reason}") from None
            self._offset = separator.end() if separator[1] == "," else separator.start(1)
            yield number, value
            number += 1


@contextmanager
def _open_array(path: Path, start_offset: int, is_wrapped: bool) -> Iterator[_ArrayStream]:
    with open_text(path) as file:
        yield _ArrayStream(path, file, start_offset, is_wrapped)


def _iterate_lines(path: Path, file: TextIO, last_line: int) -> _Values:
    for line, text in enumerate(iter(file.readline, ""), last_line + 1):
        if text := text.strip().lstrip("\ufeff"):
            try:
                yield line, json.loads(text)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{path}, line {line}, is not JSON: {error}") from None


def _is_json_lines(path: Path) -> bool:
    """Hugging Face's `to_json` writes JSON Lines to `.json`; some `.jsonl` files are arrays."""
    with open_text(path) as file:
        head = file.read(_CHUNK_LENGTH).lstrip()
        if path.suffix.lower() != ".json":
            return not re.match(r"\[\s*\{", head)
    first_line, _, remainder = head.partition("\n")
    if not remainder and not re.match(r"\[\s*[\[{\"]", head) and not _WRAPPED_ARRAY.search(head):
        with open_text(path) as file:
            first_line = file.readline(_MAX_VALUE_LENGTH)
            remainder = file.read(_CHUNK_LENGTH)
    with suppress(ValueError, RecursionError):
        json.loads(first_line)
        return bool(remainder.strip())
    return False


def _convert_object_to_lines(path: Path) -> str:
    """Return a file of one object as JSON Lines: it is a single record, or a table by column."""
    with open_text(path) as file:
        if len(text := file.read(_MAX_VALUE_LENGTH + 1)) > _MAX_VALUE_LENGTH:
            raise UsageError(
                f"{path} is one JSON object of over {_MAX_VALUE_LENGTH} characters; "
                "save it as an array of rows, JSON Lines or Parquet"
            )
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    columns = list(content.values()) if isinstance(content, dict) else []
    if columns and all(isinstance(column, dict) for column in columns):  # pandas' default
        indices = dict.fromkeys(index for column in columns for index in column)
        columns = [list(map(column.get, indices)) for column in columns]
    is_table = (
        all(isinstance(column, list) for column in columns)
        and len(set(map(len, columns))) == 1
        and any(isinstance(cell, str | list) for column in columns for cell in column)
    )
    if not is_table:
        return json.dumps(content)
    rows = zip(*columns, strict=True)
    return "\n".join(json.dumps(dict(zip(content, row, strict=True))) for row in rows)


def _select_stream(
    path: Path,
) -> tuple[Callable[[], AbstractContextManager[Any]], Callable[[Any, int], _Values]]:
    """Return a function that opens the file, and one that iterates over its numbered values."""
    if _is_json_lines(path):
        return partial(open_text, path), partial(_iterate_lines, path)
    with open_text(path) as file:
        head = file.read(_CHUNK_LENGTH)
    array_start = re.match(r"\s*\[", head)
    if start := array_start or _WRAPPED_ARRAY.search(head):
        return partial(_open_array, path, start.end(), not array_start), _ArrayStream.iterate_values
    return partial(io.StringIO, _convert_object_to_lines(path)), partial(_iterate_lines, path)


class JsonFile:
    """A JSON file whose columns are selected, of which only the first rows have been read."""

    def __init__(self, path: Path, selector: ColumnSelector) -> None:
        self._path, self._flags = path, selector.flags
        self._open_stream, self._iterate_values = _select_stream(path)
        self._indices_by_keys: dict[tuple[str, ...], tuple[list[int], int | None]] = {}
        with self._open_stream() as stream:
            values = islice(self._iterate_values(stream, 0), PREVIEW_ROW_COUNT)
            records = [self._convert_to_record(value) for _, value in values]
        self._columns = selector.select_columns(records, path) if records else Columns()

    def create_table(self) -> Table:
        return IndexedTable(self._columns, self._open_stream, self._parse_rows)

    def _convert_to_record(self, value: Any) -> dict[str, Any]:
        if isinstance(value, dict):
            return value
        if isinstance(value, str):
            return {next(iter(self._flags.text_column), "text"): value}
        if isinstance(value, list) and any(isinstance(cell, str) for cell in value):
            return {str(number): cell for number, cell in enumerate(value, 1)}
        return {"values": value}

    def _parse_rows(self, stream: Any, last_line: int) -> Iterator[Row]:
        text_count = len(self._columns.texts)
        for line, value in self._iterate_values(stream, last_line):
            record = self._convert_to_record(value)
            if not (indices := self._indices_by_keys.get(keys := tuple(record))):
                indices = find_indices(keys, self._columns, self._flags, f"{self._path}:{line}")
                if len(self._indices_by_keys) < _MAX_CACHED_KEY_SETS:
                    self._indices_by_keys[keys] = indices
            cells, (value_indices, label_index) = list(record.values()), indices
            values = tuple(map(cells.__getitem__, value_indices))
            if any(isinstance(cell, list | dict) for cell in values[:text_count]):
                raise UsageError(f"{self._path}, line {line}: the text is not a string")
            yield Row(line, values, "" if label_index is None else format_label(cells[label_index]))
