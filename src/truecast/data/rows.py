"""The interface of a table, and random access to the rows of a sequential file."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple, Protocol

from truecast.data.columns import Columns

MAX_LABEL_COUNT = 1 << 15
"""A label column with more distinct values than this does not hold classes."""
_MAX_CHECKPOINT_COUNT = 1 << 13


class Row(NamedTuple):
    line: int
    """From 1. In a JSON array or a Parquet file it is the number of the row."""
    values: Iterable[Any]
    """One for each of `Columns.names`."""
    label: str = ""


class Table(Protocol):
    columns: Columns
    labels: Collection[str]
    """The distinct labels. Collection stops above `MAX_LABEL_COUNT`."""
    class_names: Sequence[str]
    """The names of integer labels, if the file states them."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Row]: ...

    def get_row(self, index: int) -> Row: ...


class Seekable(Protocol):
    def tell(self) -> Any: ...

    def seek(self, position: Any, /) -> object: ...


class IndexedTable[Stream: Seekable]:
    """A table that one pass validates and counts, keeping a bounded number of seek positions.

    `parse_rows` takes the stream and the number of the last line that was consumed. It must not
    read beyond the row that it yields.
    """

    def __init__(
        self,
        columns: Columns,
        open_stream: Callable[[], AbstractContextManager[Stream]],
        parse_rows: Callable[[Stream, int], Iterator[Row]],
    ) -> None:
        self.columns = columns
        self.class_names: Sequence[str] = ()
        self._open_stream, self._parse_rows = open_stream, parse_rows
        labels, row_count, stride = set[str](), 0, 1
        with open_stream() as stream:
            checkpoints = [(stream.tell(), 0)]
            for row_count, row in enumerate(parse_rows(stream, 0), 1):
                if row.label not in labels and len(labels) <= MAX_LABEL_COUNT:
                    labels.add(row.label)
                if row_count % stride == 0:
                    checkpoints.append((stream.tell(), row.line))
                    if len(checkpoints) > _MAX_CHECKPOINT_COUNT:
                        checkpoints, stride = checkpoints[::2], 2 * stride
        self.labels: Collection[str] = labels
        self._row_count, self._stride, self._checkpoints = row_count, stride, checkpoints
        self._cursor = 0, checkpoints[0]
        """The index and the position of the row after the last one that `get_row` returned."""

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[Row]:
        with self._open_stream() as stream:
            yield from self._parse_rows(stream, 0)

    def get_row(self, index: int) -> Row:
        checkpoint_index, skip_count = divmod(index, self._stride)
        position, line = self._checkpoints[checkpoint_index]
        cursor_index, cursor_position = self._cursor
        if cursor_index == index:
            (position, line), skip_count = cursor_position, 0
        with self._open_stream() as stream:
            stream.seek(position)
            row = next(islice(self._parse_rows(stream, line), skip_count, None))
            self._cursor = index + 1, (stream.tell(), row.line)
        return row
