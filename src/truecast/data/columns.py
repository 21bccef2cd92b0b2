"""Selection of the table columns that hold a model's inputs and labels."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from truecast.data import images
from truecast.data.reader import Reader
from truecast.errors import UsageError
from truecast.settings import Sampling
from truecast.spec import InputSpec

AUDIO_SUFFIXES = frozenset((".wav", ".flac", ".ogg", ".mp3"))
PREVIEW_ROW_COUNT = 32

_TEXT_NAMES = (
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "context"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    *((name,) for name in ("text", "sentence", "review", "content", "comment", "query")),
)
_LABEL_NAMES = ("label", "labels", "class", "target", "sentiment", "category")
_IMAGE_NAMES = ("image", "img", "images")
_AUDIO_NAMES = ("audio", "speech")


@dataclass(frozen=True)
class Columns:
    """Normalized column names, by their use."""

    texts: tuple[str, ...] = ()
    """A text or a pair, for the inputs that `inputs` omits."""
    inputs: tuple[tuple[str, str], ...] = ()
    """Pairs of an input's name and the column with its numbers or images."""
    image_inputs: tuple[str, ...] = ()
    """The names of the inputs whose column holds image files."""
    audio: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.texts, *(name for _, name in self.inputs), *filter(None, [self.audio]))


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def find_text_columns(header: Iterable[str], flags: Sampling) -> tuple[str, ...]:
    names = set(map(normalize_name, header))
    choices = [tuple(map(normalize_name, flags.text_column))] if flags.text_column else _TEXT_NAMES
    return next((choice for choice in choices if names.issuperset(choice)), ())


def find_label_column(
    header: Iterable[str], flags: Sampling, input_names: Collection[str] = ()
) -> str | None:
    """Return the normalized name of the label column, which by default is no input column."""
    names = set(map(normalize_name, header))
    if flags.label_column:
        return name if (name := normalize_name(flags.label_column)) in names else None
    choices = _LABEL_NAMES if find_text_columns(names, flags) else (*_LABEL_NAMES, "y")
    return next((name for name in choices if name in names and name not in input_names), None)


def find_indices(
    header: Sequence[str], columns: Columns, flags: Sampling, location: Path | str
) -> tuple[list[int], int | None]:
    """Return the indices in `header` of `columns.names`, and that of the label column."""
    names = list(map(normalize_name, header))
    label = find_label_column(header, flags, columns.names)
    for name in (*columns.names, *filter(None, [label or flags.label_column])):
        if name not in names:
            raise UsageError(f"{location} has no column {name!r}, only {list(header)}")
        if names.count(name) > 1:
            raise UsageError(f"{location} has two columns named {name!r}")
    return list(map(names.index, columns.names)), names.index(label) if label else None


def format_label(value: Any) -> str:
    """Return a typed cell as a label. Null, NaN, a list or a mask gives the empty label."""
    if isinstance(value, float) and math.isnan(value):
        return ""
    return str(value).strip() if isinstance(value, str | int | float) else ""


def create_missing_text_error(location: Path | str, start: object, flags: Sampling) -> UsageError:
    return UsageError(
        f"{location} has no column named {' and '.join(flags.text_column) or 'text or sentence'}; "
        f"it starts with {str(start)[:200]!r}. Pass --text-column NAME, or its number if there is "
        "no header"
    )


def _is_media(value: Any, suffixes: Collection[str]) -> bool:
    """Whether a cell is an encoded file, a path, or a Hugging Face `Image` or `Audio` struct."""
    if isinstance(value, Mapping):
        return not value.keys().isdisjoint(("bytes", "path", "array"))
    return isinstance(value, bytes) or (
        isinstance(value, str) and value.lower().endswith(tuple(suffixes))
    )


def _is_numeric(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float)


def _find_media_column(
    cells: Mapping[str, Any], suffixes: Collection[str], default_names: Sequence[str]
) -> str | None:
    names = [name for name, value in cells.items() if _is_media(value, suffixes)]
    names = [name for name in names if not isinstance(cells[name], str)] or names
    return names[0] if len(names) == 1 else next((n for n in default_names if n in names), None)


@dataclass(frozen=True)
class ColumnSelector:
    """Selects columns in the formats whose cells have types: JSON and Parquet."""

    flags: Sampling
    specs: Sequence[InputSpec] = ()
    reader: Reader | None = None
    """None selects text."""

    def select_columns(self, records: Sequence[Mapping[str, Any]], path: Path) -> Columns:
        """Return the columns that give every input, judging by the table's first `records`."""
        cells: dict[str, Any] = {}
        for record in records:
            for key, value in record.items():
                if cells.get(name := normalize_name(key)) is None:
                    cells[name] = value
        header = list(dict.fromkeys(key for record in records for key in record))
        takes_text = not self.reader or self.reader.tokenizer or self.flags.text_column
        texts = find_text_columns(cells, self.flags) if takes_text else ()
        if self.flags.text_column and not texts:
            raise create_missing_text_error(path, header, self.flags)
        inputs = self._find_input_columns(cells, has_text=bool(texts))
        image_inputs = tuple(name for name, column in inputs if not _is_numeric(cells[column]))
        if self.specs and len(inputs) == len(self.specs):
            return Columns((), inputs, image_inputs)
        if texts:
            return Columns(texts, inputs, image_inputs)
        has_audio_input = self.reader and self.reader.sound
        if has_audio_input and (audio := _find_media_column(cells, AUDIO_SUFFIXES, _AUDIO_NAMES)):
            return Columns(audio=audio)
        if takes_text:
            raise create_missing_text_error(path, header, self.flags)
        hint = "; text needs --tokenizer" if find_text_columns(cells, self.flags) else ""
        raise UsageError(
            f"{path} has the columns {header[:20]}, but the inputs are "
            f"{[spec.name for spec in self.specs]}: name a column after each input{hint}"
        )

    def _find_input_columns(
        self, cells: Mapping[str, Any], has_text: bool
    ) -> tuple[tuple[str, str], ...]:
        image_specs = list(filter(images.Frame.of, self.specs))
        columns = {}
        for spec in self.specs:
            is_image, name = spec in image_specs, normalize_name(spec.name)
            if has_text and len(spec.shape) == 2:  # stored ids may be another tokenizer's
                continue
            cell = cells.get(name)
            if _is_numeric(cell) or (is_image and _is_media(cell, images.SUFFIXES)):
                columns[spec.name] = name
            elif image_specs == [spec] and (
                image_column := _find_media_column(cells, images.SUFFIXES, _IMAGE_NAMES)
            ):
                columns[spec.name] = image_column
        reads_raw_data = self.reader and (self.reader.tokenizer or self.reader.sound)
        if len(self.specs) == 1 and not columns and not reads_raw_data:
            label = find_label_column(cells, self.flags)
            names = [
                name
                for name, cell in cells.items()
                if name != label and isinstance(cell, list) and _is_numeric(cell)
            ]
            if len(names) == 1:
                columns[self.specs[0].name] = names[0]
        return tuple(columns.items())
