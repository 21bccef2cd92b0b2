"""Random access to the batches of Parquet row groups, which can only be decoded in order."""

import pickle
import tempfile
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from threading import Lock
from typing import IO, Any

from truecast.errors import blamed_on_input

_MAX_SCAN_COUNT = 2
_MAX_SPILL_BYTES = 1 << 31


class BatchCache:
    """Keeps the last batch in memory, and spills a group that is scanned repeatedly to disk."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._scan_counts = Counter[Hashable]()
        self._spilled: dict[Hashable, list[tuple[int, int]]] = {}
        """By group, each batch's first row and file offset."""
        self._spilled_bytes = 0
        self._last: tuple[Hashable, int, Any] = (None, 0, ())

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def get_row(
        self, group: Hashable, index: int, size_bytes: int, decode: Callable[[], Iterator[Any]]
    ) -> Any:
        """Return row `index` of `group` as a batch of one. `decode` yields the group's batches."""
        with self._lock:
            last_group, start, batch = self._last
            if last_group != group or not start <= index < start + len(batch):
                start, batch = self._load_batch(group, index, size_bytes, decode)
                self._last = group, start, batch
        return batch.slice(index - start, 1)

    def _load_batch(
        self, group: Hashable, index: int, size_bytes: int, decode: Callable[[], Iterator[Any]]
    ) -> tuple[int, Any]:
        is_repeated = self._scan_counts[group] >= _MAX_SCAN_COUNT
        has_space = self._spilled_bytes + size_bytes <= _MAX_SPILL_BYTES
        if group not in self._spilled and is_repeated and has_space:
            with blamed_on_input(f"cannot cache rows in {tempfile.gettempdir()}"):
                self._spill(group, decode())
        if batches := self._spilled.get(group):
            start, offset = batches[bisect_right(batches, index, key=lambda pair: pair[0]) - 1]
            self._file.seek(offset)
            return start, pickle.load(self._file)
        start, decoded = 0, decode()
        while start + len(batch := next(decoded)) <= index:
            start += len(batch)
        self._scan_counts[group] += start > 0  # the first batch needs no scan
        return start, batch

    def _spill(self, group: Hashable, batches: Iterator[Any]) -> None:
        self._file.seek(self._spilled_bytes)
        start, offsets = 0, []
        for batch in batches:
            offsets.append((start, self._file.tell()))
            pickle.dump(batch, self._file)
            start += len(batch)
        self._spilled[group], self._spilled_bytes = offsets, self._file.tell()
