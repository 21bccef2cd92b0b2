"""Rows of plain text, CSV and TSV files."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from truecast.data.columns import (
    Columns,
    create_missing_text_error,
    find_indices,
    find_label_column,
    find_text_columns,
)
from truecast.data.rows import IndexedTable, Row, Table
from truecast.data.text import open_text, read_lines
from truecast.errors import UsageError
from truecast.settings import Sampling

SUFFIXES = frozenset((".txt", ".csv", ".tsv", ".tab"))
_SEPARATORS = "\t,;|"
_MAX_TITLE_LINE_COUNT = 50
_MIN_SENTENCE_WORD_COUNT = 3

csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


@dataclass(frozen=True)
class _Layout:
    header_line: int
    """From 1, or 0 without a header."""
    header: list[str]
    separator: str
    column_count: int
    text_indices: list[int]
    label_index: int | None


def _split_lines(lines: Sequence[str], separator: str) -> list[list[str]]:
    rows = (csv.reader([line], delimiter=separator, skipinitialspace=True) for line in lines)
    return [[cell.strip() for cell in next(row, [])] for row in rows]


def _count_values(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _is_header(rows: Sequence[list[str]], index: int, flags: Sampling, path: Path) -> bool:
    """Whether `rows[index]` is a header, and not a title or a row with a value such as "query"."""
    cells = rows[index]
    if not (texts := find_text_columns(cells, flags)):
        return False
    if len(texts) > 1 or find_label_column(cells, flags, texts):
        return True
    following_rows = [row for row in rows[index + 1 :] if any(row)]
    if len(cells) > 1 and 2 * sum(len(row) > 1 for row in following_rows) < len(following_rows):
        return False
    if not flags.text_column and any(len(c.split()) >= _MIN_SENTENCE_WORD_COUNT for c in cells):
        (text_index,), _ = find_indices(cells, Columns(texts), flags, path)
        values = (cell for row in following_rows for cell in row[text_index : text_index + 1])
        if all(len(value.split()) < _MIN_SENTENCE_WORD_COUNT for value in values):
            return False
    if index > 0 and not any(rows[index - 1]) and any(map(any, rows[index + 1 : index + 2])):
        return True  # a blank line separates it from the title
    preceding_rows = [row for row in rows[:index] if any(row)]
    if len(cells) == 1 and not flags.text_column:  # any row could be the word "text"
        return len(preceding_rows) <= 1
    return all(_count_values(row) < max(_count_values(cells), 2) for row in preceding_rows)


def _find_layout(path: Path, flags: Sampling, is_optional: bool) -> _Layout | None:
    """Return the table's layout. With `is_optional`, only tab-separated columns make a table."""
    lines = list(islice(read_lines(path), _MAX_TITLE_LINE_COUNT))
    default_separator = "," if path.suffix.lower() == ".csv" else "\t"
    separators = dict.fromkeys(default_separator + ("" if is_optional else _SEPARATORS))
    numbers = [*flags.text_column, *filter(None, [flags.label_column])]
    if flags.text_column and all(re.fullmatch("[1-9][0-9]*", number) for number in numbers):
        separator = max(separators, key=lambda s: sum(s in line for line in lines))
        indices = [int(number) - 1 for number in numbers]
        column_count = next(filter(None, map(len, _split_lines(lines, separator))), 0)
        if max(indices) >= column_count > 0:
            raise UsageError(f"{path} has {column_count} columns, so no column {max(indices) + 1}")
        label_index = indices.pop() if flags.label_column else None
        return _Layout(0, [], separator, column_count, indices, label_index)
    candidates = []
    for separator in separators:
        rows = _split_lines(lines, separator)
        candidates += [
            (index, separator, cells)
            for index, cells in enumerate(rows)
            if (len(cells) > 1 or not is_optional) and _is_header(rows, index, flags, path)
        ]
    if candidates:
        # A title may be the single word "Text", so a header of several columns has priority.
        index, separator, cells = min(candidates, key=lambda c: (len(c[2]) == 1, c[0]))
        column_indices = find_indices(cells, Columns(find_text_columns(cells, flags)), flags, path)
        return _Layout(index + 1, cells, separator, len(cells), *column_indices)
    if is_optional:
        return None
    raise create_missing_text_error(path, next(filter(None, map(str.strip, lines)), ""), flags)


def _parse_lines(file: TextIO, last_line: int) -> Iterator[Row]:
    for line, text in enumerate(iter(file.readline, ""), last_line + 1):
        if text := text.strip():
            yield Row(line, (text,))


def _parse_cells(
    path: Path, layout: _Layout, has_quotes: bool, file: TextIO, last_line: int
) -> Iterator[Row]:
    for _ in range(last_line, layout.header_line):
        file.readline()
    last_line = max(last_line, layout.header_line)
    reader = csv.reader(
        iter(file.readline, ""),  # iterating over the file would disable `tell`
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    column_count, label_index = layout.column_count, layout.label_index
    may_have_stray_quotes = has_quotes and layout.separator == "\t"
    # Concatenated files repeat the header. In a single column a repeat could be a sample.
    header_end = layout.header[1:] or None
    try:
        for raw_cells in reader:
            cells = list(map(str.strip, raw_cells))
            if len(cells) != column_count:
                if any(cells[column_count:]):
                    raise csv.Error(f"{len(cells)} cells for {column_count} columns")
                cells = (cells + [""] * column_count)[:column_count]
            if may_have_stray_quotes and any("\t" in cell and "\n" in cell for cell in raw_cells):
                raise csv.Error("a quoted cell spans several rows")
            if cells[1:] == header_end and cells[0].lstrip("\ufeff") == layout.header[0]:
                continue
            if any(cells):
                texts = tuple(map(cells.__getitem__, layout.text_indices))
                label = "" if label_index is None else cells[label_index]
                yield Row(last_line + reader.line_num, texts, label)
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {last_line + reader.line_num}: {error}; put double quotes around a "
            f"cell that holds {layout.separator!r}, and double those inside it"
        ) from None


def open_delimited(path: Path, flags: Sampling) -> Table:
    open_stream = partial(open_text, path)
    # Spreadsheets save tab-separated tables as .txt.
    is_optional = path.suffix.lower() == ".txt" and not flags.text_column
    if not (layout := _find_layout(path, flags, is_optional)):
        return IndexedTable(Columns(("text",)), open_stream, _parse_lines)
    columns = Columns(tuple(str(index + 1) for index in layout.text_indices))
    parse_cells = partial(_parse_cells, path, layout)
    if layout.separator == "\t":  # data sets leave quotes as they are, and spreadsheets escape them
        with suppress(UsageError):
            return IndexedTable(columns, open_stream, partial(parse_cells, True))
    return IndexedTable(columns, open_stream, partial(parse_cells, layout.separator != "\t"))
