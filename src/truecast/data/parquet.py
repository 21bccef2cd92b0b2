"""Rows of Parquet files. Only the selected columns of the requested row groups are decoded."""

import json
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from truecast.data.batch_cache import BatchCache
from truecast.data.columns import (
    PREVIEW_ROW_COUNT,
    Columns,
    ColumnSelector,
    find_indices,
    format_label,
)
from truecast.data.rows import MAX_LABEL_COUNT, Row, Table
from truecast.errors import blamed_on_input
from truecast.spec import Array

SUFFIXES = frozenset((".parquet", ".parq", ".pq"))
_BUFFER_BYTES = 1 << 20
_MAX_BATCH_ROW_COUNT = 4096


@contextmanager
def _open_parquet(path: Path, metadata: Any = None) -> Iterator[Any]:
    # Python opens the file, because Arrow accepts only UTF-8 paths.
    with blamed_on_input(f"cannot read the Parquet file {path}"), path.open("rb") as file:
        yield import_module("pyarrow.parquet").ParquetFile(
            file, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False
        )


class ParquetFile:
    """A Parquet file whose columns are selected, of which only the first rows have been read."""

    def __init__(self, path: Path, selector: ColumnSelector) -> None:
        self.path = path
        with _open_parquet(path) as file:
            self.metadata, self._schema = file.metadata, file.schema_arrow
            preview = next(file.iter_batches(PREVIEW_ROW_COUNT, use_threads=False), None)
            records = preview.to_pylist() if preview else []
        header = self._schema.names
        self.row_count: int = self.metadata.num_rows
        self.columns = selector.select_columns(records, path) if records else Columns()
        indices, label_index = find_indices(header, self.columns, selector.flags, path)
        self.value_names: list[str] = [header[index] for index in indices]
        is_scalar = label_index is not None and not self._schema.types[label_index].num_fields
        self.label_name: str | None = header[label_index] if is_scalar else None

    def get_class_names(self) -> list[str]:
        """Return the names of a Hugging Face `ClassLabel` column."""
        with suppress(KeyError, TypeError, ValueError):
            features = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"]
            return list(map(str, features[self.label_name]["names"]))
        return []

    def count_bytes(self, group_index: int, names: Sequence[str]) -> int:
        """Return the uncompressed size of the columns `names` in a row group."""
        group = self.metadata.row_group(group_index)
        return sum(
            chunk.total_uncompressed_size
            for chunk in map(group.column, range(group.num_columns))
            if chunk.path_in_schema.startswith(tuple(names))
        )

    def iterate_batches(self, group_index: int, names: Sequence[str]) -> Iterator[Any]:
        group_row_count = self.metadata.row_group(group_index).num_rows
        size_bytes = self.count_bytes(group_index, names)
        row_count = min(_BUFFER_BYTES * group_row_count // (size_bytes + 1), _MAX_BATCH_ROW_COUNT)
        with _open_parquet(self.path, self.metadata) as file:
            yield from file.iter_batches(row_count + 1, [group_index], names, use_threads=False)

    def create_table(self, cache: BatchCache) -> Table:
        return _ParquetTable(self, cache)


@dataclass(frozen=True)
class _DeferredValues:
    """A row's values, which are decoded only if its sample is read."""

    load: Callable[[], tuple[Any, ...]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.load())


class _ParquetTable:
    def __init__(self, file: ParquetFile, cache: BatchCache) -> None:
        self._file, self._cache = file, cache
        self.columns = file.columns
        self.class_names: Sequence[str] = file.get_class_names()
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        self._group_starts = [0, *accumulate(group.num_rows for group in groups)]
        self._label_list, self._label_codes = self._encode_labels()
        self.labels: Collection[str] = self._label_list

    def _encode_labels(self) -> tuple[list[str], Array | None]:
        """Return the distinct labels, and each row's index among them."""
        if not (name := self._file.label_name):
            return [""], None
        codes: dict[str, int] = {}
        row_codes, start = np.empty(len(self), np.uint16), 0
        for group_index in range(len(self._group_starts) - 1):
            for batch in self._file.iterate_batches(group_index, [name]):
                column = batch[name]
                if hasattr(column, "dictionary_decode"):
                    column = column.dictionary_decode()
                encoded = column.dictionary_encode(null_encoding="encode")
                labels = map(format_label, encoded.dictionary.to_pylist())
                batch_codes = np.array([codes.setdefault(label, len(codes)) for label in labels])
                if len(codes) > MAX_LABEL_COUNT:
                    return list(codes), None
                row_codes[start : start + len(batch)] = batch_codes[encoded.indices.to_pylist()]
                start += len(batch)
        return list(codes), row_codes

    def _get_label(self, index: int) -> str:
        return "" if self._label_codes is None else self._label_list[self._label_codes[index]]

    def _convert_batch(self, batch: Any) -> Iterator[tuple[Any, ...]]:
        return zip(*(batch[name].to_pylist() for name in self._file.value_names), strict=True)

    def __len__(self) -> int:
        return self._file.row_count

    def __iter__(self) -> Iterator[Row]:
        for group_index, index in enumerate(self._group_starts[:-1]):
            for batch in self._file.iterate_batches(group_index, self._file.value_names):
                for values in self._convert_batch(batch):
                    yield Row(index + 1, values, self._get_label(index))
                    index += 1

    def get_row(self, index: int) -> Row:
        values = _DeferredValues(partial(self._load_values, index))
        return Row(index + 1, values, self._get_label(index))

    def _load_values(self, index: int) -> tuple[Any, ...]:
        group_index, names = bisect_right(self._group_starts, index) - 1, self._file.value_names
        batch = self._cache.get_row(
            (self._file.path, group_index),
            index - self._group_starts[group_index],
            self._file.count_bytes(group_index, names),
            partial(self._file.iterate_batches, group_index, names),
        )
        return next(self._convert_batch(batch))
