"""Tables as a sequence of samples that holds no row in memory."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from truecast.data.batch_cache import BatchCache
from truecast.data.cells import RowDecoder
from truecast.data.classes import class_numbers
from truecast.data.columns import Columns, ColumnSelector
from truecast.data.rows import MAX_LABEL_COUNT, Row, Table
from truecast.data.samples import Data, Sample
from truecast.data.tables import create_empty_table_error, open_table

_MISSING_LABEL = re.compile(r"|-(1|100)(\.0+)?")


@dataclass(frozen=True)
class TableFile:
    path: Path
    name: str
    default_label: str
    """The label of rows that have none, from the file's directory."""


@dataclass(frozen=True)
class _Shard:
    file: TableFile
    table: Table
    decoder: RowDecoder
    class_indices: Mapping[str, int]

    def create_sample(self, row: Row) -> Sample:
        read = partial(self.decoder.decode_row, row.values, self.file.path, row.line)
        label = self.class_indices.get(row.label or self.file.default_label)
        return Sample(f"{self.file.name}:{row.line}", read, label)


class _TableSamples(Sequence[Sample]):
    def __init__(self, shards: Sequence[_Shard]) -> None:
        self._shards = shards
        self._starts = [0, *accumulate(len(shard.table) for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Sample]:
        for shard in self._shards:
            yield from map(shard.create_sample, shard.table)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(index := range(len(self))[key], range):
            return list(map(self.__getitem__, index))
        shard_index = bisect_right(self._starts, index) - 1
        shard = self._shards[shard_index]
        return shard.create_sample(shard.table.get_row(index - self._starts[shard_index]))


def _map_labels(
    labels: set[str], class_names: Sequence[str], classes: Sequence[str]
) -> tuple[Mapping[str, int], str | None]:
    """Return each label's index among the model's `classes`, or no indices and the reason."""
    if len(labels) > MAX_LABEL_COUNT:
        return {}, f"The labels have over {MAX_LABEL_COUNT} values, so no accuracy is reported."
    names = {str(index): name for index, name in enumerate(class_names) if str(index) in labels}
    if classes and names and len(names) == len(labels):
        # The data set and the model may order the same classes differently.
        indices, note = class_numbers(set(names.values()), classes, are_numbers=False)
        if not note:
            return {label: indices[name] for label, name in names.items()}, None
        counts = Counter(map(str.casefold, classes))
        model_indices = {n: i for i, n in enumerate(map(str.casefold, classes)) if counts[n] == 1}
        is_reordered = any(
            model_indices.get(name.casefold(), int(label)) != int(label)
            for label, name in names.items()
        )
        if is_reordered or len(class_names) != len(classes):
            return {}, note
    return class_numbers(labels, classes, are_numbers=True)


def read_tables(
    files: Sequence[TableFile], selector: ColumnSelector, longest_side: float | None
) -> Data:
    reader = selector.reader
    assert reader
    open_shard = partial(open_table, selector=selector, cache=BatchCache())
    tables = {file: table for file in files if len(table := open_shard(file.path))}
    if not tables:
        raise create_empty_table_error(files[0].path)
    labels_by_names: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for file, table in tables.items():
        labels = (label or file.default_label for label in table.labels)
        labels_by_names[tuple(table.class_names)].update(
            label for label in labels if not _MISSING_LABEL.fullmatch(label)
        )
    mappings = {
        names: _map_labels(labels, names, reader.classes)
        for names, labels in labels_by_names.items()
    }
    note = next((note for _, note in mappings.values() if note), None)
    create_decoder: Callable[[Columns], RowDecoder] = cache(
        partial(RowDecoder, specs=selector.specs, reader=reader, longest_side=longest_side)
    )
    shards = [
        _Shard(
            file,
            table,
            create_decoder(table.columns),
            {} if note else mappings[tuple(table.class_names)][0],
        )
        for file, table in tables.items()
    ]
    first = shards[0]
    is_only_text = all(not s.table.columns.inputs and s.table.columns.texts for s in shards)
    has_images = any(shard.table.columns.image_inputs for shard in shards)
    return Data(
        _TableSamples(shards),
        note=note,
        padding=first.decoder.encoder.padding if is_only_text and first.decoder.encoder else None,
        guesses_pixels=has_images and reader.guesses_pixels,
    )
