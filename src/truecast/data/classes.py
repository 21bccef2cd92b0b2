"""The names in the data, as the model's class numbers."""

import csv
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from truecast.data.samples import Sample
from truecast.data.text import read_lines
from truecast.errors import UsageError, blamed_on_input
from truecast.spec import Array, OutputSpec

_SYNSET = re.compile(r"(n[0-9]{8})[\s,]*(.*)")
_COLUMN_NAME = re.compile(
    r"(?:[\W_]*+(?:class(?:es)?|labels?|names?|categor(?:y|ies)|index|idx|ids?|number|synset|wnid"
    r"|mid|display|description|title))+[\W_]*",
    re.IGNORECASE,
)
# Column names that a class can have too. Only the number of logits tells which is meant.
_AMBIGUOUS_COLUMN_NAMES = frozenset(
    ("class", "label", "name", "category", "index", "id", "number", "display", "title", "mid",
     "description", "0")
)  # fmt: skip
_EMPTY_ROW = re.compile(r"\s*([,;]{2,}\s*)?")
_INTEGER = re.compile(r"[0-9]+(\.0+)?")
_DELIMITERS = "\t,;|: "
_BOX_COORDINATE_COUNT = 4
_DETECTION_ROW_SIZES = (6, 7)
"""After NMS a row holds a box, a score, a class index and perhaps an image index."""
_MAX_ANCHOR_COUNT = 9


def _is_header(line: str) -> bool:
    """pandas names an unnamed column 0."""
    return bool(_COLUMN_NAME.fullmatch(line)) or line == "0"


def _split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split(maxsplit=1)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells if cell.strip()]


def _join_name_cells(row: Sequence[str], header: Sequence[str], index_column: int) -> str:
    """Return the names of one class, such as its synset and its label, separated by commas."""
    columns = [column for column in range(len(row)) if column != index_column % len(row)]
    if len(header) == len(row):
        columns = [column for column in columns if _is_header(header[column])] or columns
    cells = [row[column] for column in columns]
    return ", ".join([cell for cell in cells if not _INTEGER.fullmatch(cell)] or cells)


def _read_indexed_names(lines: Sequence[str], delimiter: str, path: Path) -> list[str] | None:
    """Return the names in the order of their index column, or None if there is no such column."""
    rows = [cells for line in lines if (cells := _split_cells(line, delimiter))]
    for column in (0,) if delimiter == " " else (0, -1):
        is_indexed = [len(row) > 1 and bool(_INTEGER.fullmatch(row[column])) for row in rows]
        header_count = is_indexed.index(True) if any(is_indexed) else len(rows)
        if header_count > len(rows) - 2 or not all(is_indexed[header_count:]):
            continue
        header = rows[header_count - 1] if header_count else []
        indices = [int(float(row[column])) for row in rows[header_count:]]
        names = [_join_name_cells(row, header, column) for row in rows[header_count:]]
        is_consecutive = sorted(indices) in ([*range(len(names))], [*range(1, len(names) + 1)])
        if delimiter == " ":
            # A number may be part of the name, as in "1 star", "2 stars", "3 stars".
            has_header = not header_count or _is_header(lines[header_count - 1])
            is_ordered = 0 in indices or indices == sorted(indices)
            if not (is_consecutive and has_header and is_ordered):
                return None
            if 0 not in indices and len(set(names)) < 0.9 * len(names):
                return None
        elif not is_consecutive:
            if column or delimiter == ":":  # a count beside each name, or a name such as "16:9"
                continue
            raise UsageError(
                f"{path}: the {len(indices)} class indices from {min(indices)} to {max(indices)} "
                "have gaps or repeats; list one class for each logit, in order"
            )
        return [name for _, name in sorted(zip(indices, names, strict=True))]
    return None


def read_classes(path: Path) -> list[str]:
    """Return the class names of a list or a table, without its header and its index column."""
    # Spreadsheets save an empty row as its separators. A single one may be a punctuation class.
    lines = [line.strip() for line in read_lines(path) if not _EMPTY_ROW.fullmatch(line)]
    with blamed_on_input(f"cannot read the classes in {path}"):
        for delimiter in _DELIMITERS:
            if names := _read_indexed_names(lines, delimiter, path):
                return names
        names = [
            (", ".join(_split_cells(line, ",")) if line[0] == '"' else line.rstrip(",;")) or line
            for line in lines
        ]
    if names and _is_header(names[0]) and names[0].casefold() not in _AMBIGUOUS_COLUMN_NAMES:
        del names[0]
    if not names:
        raise UsageError(f"{path} names no classes")
    return names


def matches_logit_count(class_count: int, logit_count: int | None) -> bool:
    """A single logit separates two classes."""
    return logit_count == class_count or (logit_count, class_count) == (1, 2)


def _can_be_detector_output(shape: Sequence[object], class_count: int, output_count: int) -> bool:
    """Return whether `shape`, of rank 3 or more, can hold detections of `class_count` classes."""
    if output_count > 1 and shape[-1] in (_BOX_COORDINATE_COUNT, _BOX_COORDINATE_COUNT + 1):
        return True  # boxes, beside integer labels or scores of any layout
    if len(shape) == 3 and shape[-1] in _DETECTION_ROW_SIZES:
        return True
    if len(shape) == 3:  # a box, then perhaps objectness or an angle, and 32 mask coefficients
        return any(class_count + count in shape[1:] for count in (4, 5, 36, 37))
    # A grid has the box values, objectness and scores of each anchor in its channels.
    channel_count = shape[-1] if len(shape) > 4 or shape[1] == shape[2] else shape[1]
    anchor_sizes = [count * (class_count + 5) for count in range(1, _MAX_ANCHOR_COUNT + 1)]
    return channel_count in (class_count + _BOX_COORDINATE_COUNT, *anchor_sizes)


def _find_dense_logit_counts(
    shapes: Sequence[Sequence[object]], class_count: int, output_count: int
) -> list[int | None]:
    """Return the axis sizes that contradict `class_count` in per-pixel or per-token outputs."""
    dense_shapes = [shape for shape in shapes if len(shape) > 2]
    sizes = [size for shape in dense_shapes for size in shape[1:] if isinstance(size, int)]
    if any(size in (class_count, class_count + 1) for size in sizes):  # + 1 for the background
        return []
    if any(_can_be_detector_output(shape, class_count, output_count) for shape in dense_shapes):
        return []
    axes = (size for shape in dense_shapes for size in (shape[1], shape[-1]))
    return list(dict.fromkeys(size for size in axes if isinstance(size, int)))


def fit_classes(
    classes: Sequence[str],
    outputs: Sequence[Array | OutputSpec],
    path: Path | None,
    are_logits: bool = False,
) -> Sequence[str]:
    """Return `classes`, without a header line, if they match the logits among `outputs`.

    Otherwise raise `UsageError` if they come from the file `path`, and return no classes if they
    come from the source, whose head may have been replaced. Without `are_logits`, outputs of a
    higher rank than 2 may also have a background class, or be those of a detector.
    """
    if not classes:
        return classes
    shapes = [tuple(output.shape) for output in outputs if "float" in str(output.dtype)]
    integer_shapes = [tuple(output.shape) for output in outputs if "int" in str(output.dtype)]
    sizes = {size for shape in shapes for size in (*shape[1:2], *shape[2:][-1:])}
    if len(classes) in sizes:
        return classes
    has_header = _is_header(classes[0]) and list(classes[:2]) != ["0", "1"]
    if len(classes) - 1 in sizes - {1} and has_header:
        return classes[1:]
    logit_counts = [
        shape[1]
        for shape in shapes
        if len(shape) == 2
        and shape not in integer_shapes  # a detector's scores, beside its labels
        and not (shape[1] == _BOX_COORDINATE_COUNT and shape[:1] in integer_shapes and shapes[1:])
    ]
    if are_logits and not logit_counts:
        logit_counts = list(sizes)
    if path and not logit_counts:
        logit_counts = _find_dense_logit_counts(shapes, len(classes), len(outputs))
    if 1 in logit_counts and len(classes) == 3 and has_header:
        return classes[1:]
    if not logit_counts or None in logit_counts:
        return classes
    if any(matches_logit_count(len(classes), count) for count in logit_counts):
        return classes
    if not path:
        return ()
    raise UsageError(
        f"--classes {path} lists {len(classes)} classes, from {classes[0][:60]!r} to "
        f"{classes[-1][:60]!r}, but the model has {' or '.join(map(str, logit_counts))} logits; "
        "list one class for each logit, one per line, without a title"
    )


def require_label_in_range(sample: Sample, class_count: int) -> None:
    """Raise `UsageError` if the label of `sample` is not the index of a class."""
    if sample.label is not None and sample.label >= class_count:
        raise UsageError(
            f"{sample.name} has label {sample.label}, but there are {class_count} classes, "
            "numbered from 0"
        )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _spellings(name: str) -> set[str]:
    """Of "n01440764 tench, Tinca tinca": the whole, the synset, the words, and each name."""
    parts = found.groups() if (found := _SYNSET.fullmatch(name)) else (name,)
    return {_plain(each) for each in (name, *parts, *parts[-1].split(",")) if each}


def class_numbers(
    names: Collection[str], classes: Sequence[str], are_numbers: bool
) -> tuple[dict[str, int], str | None]:
    """A number for every name or for none, and then why. `are_numbers` trusts digits to count."""
    owners: dict[str, set[int]] = defaultdict(set)
    for number, name in enumerate(classes):
        # `read_classes` removes an index that the data's labels may still have.
        indexed_names = {_plain(f"{index} {name}") for index in (number, number + 1)}
        for spelling in _spellings(name) | indexed_names:
            owners[spelling].add(number)
    found = {name: min(owners[_plain(name)]) for name in names if len(owners[_plain(name)]) == 1}
    if len(found) == len(names):
        return found, None
    if are_numbers and all(map(_INTEGER.fullmatch, names)):
        numbers = {name: int(float(name)) for name in names}
        if not classes or max(numbers.values()) < len(classes):
            return numbers, None
        return {}, (
            f"The label {max(numbers.values())} is out of range for {len(classes)} classes, which "
            "are numbered from 0, so no accuracy is reported."
        )
    stranger = min(name for name in names if name not in found)
    return {}, (
        f"It is not known which of the model's classes {stranger!r} is, so no accuracy is "
        "reported. To give their order, pass --classes FILE."
    )
