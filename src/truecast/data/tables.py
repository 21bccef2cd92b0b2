"""Tables in every accepted format: plain text, CSV, TSV, JSON, JSON Lines and Parquet."""

from pathlib import Path

from truecast.data import delimited, json_tables, parquet
from truecast.data.batch_cache import BatchCache
from truecast.data.columns import ColumnSelector
from truecast.data.rows import Row, Table
from truecast.errors import UsageError
from truecast.settings import Sampling

SUFFIXES = delimited.SUFFIXES | json_tables.SUFFIXES | parquet.SUFFIXES


def open_table(path: Path, selector: ColumnSelector, cache: BatchCache | None = None) -> Table:
    """Open a table. The shards of one data set share a `cache`, and so its limits."""
    suffix = path.suffix.lower()
    if suffix in parquet.SUFFIXES:
        return parquet.ParquetFile(path, selector).create_table(cache or BatchCache())
    if suffix in json_tables.SUFFIXES:
        return json_tables.JsonFile(path, selector).create_table()
    return delimited.open_delimited(path, selector.flags)


def create_empty_table_error(path: Path) -> UsageError:
    return UsageError(f"{path} holds no text or other samples")


def read_rows(path: Path, flags: Sampling) -> list[Row]:
    """Return all the rows of a table of text."""
    if not (rows := list(open_table(path, ColumnSelector(flags)))):
        raise create_empty_table_error(path)
    return rows
