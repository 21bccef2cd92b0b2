"""Selection of the files in a data directory, and of the split that each belongs to."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath

from truecast.data import delimited, images, json_tables, parquet, tables, tensors
from truecast.data.columns import AUDIO_SUFFIXES, ColumnSelector
from truecast.data.samples import Part
from truecast.errors import UsageError

SUFFIXES = tables.SUFFIXES | tensors.SUFFIXES | images.SUFFIXES | AUDIO_SUFFIXES

_SPLITS: dict[str, Part] = {
    **dict.fromkeys(("train", "training", "calib", "calibration"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "test"), "val"),
}
_DOCUMENT_WORD = (
    r"(read.?me(first)?|(un)?licen[sc]es?|copying|copyright|citation|changelog|contributing"
    r"|contributors|acknowledge?ments?|attributions?|datasheet|eula)"
)
_DOCUMENT_WORDS = re.compile(rf"(?<![a-z]){_DOCUMENT_WORD}(?![a-z])")
_README_OR_LICENSE = re.compile(r"readme|(?<![a-z])(read.me|(un)?licen[sc]es?)(?![a-z])")
_DOCUMENT_STEMS = re.compile(
    rf"((data|data.?set|code|third.party).)?{_DOCUMENT_WORD}"
    r"(.(notices?|info|statement|guide(lines)?|[a-z]{2}|[0-9.]+))?"
)
_SPDX_STEMS = re.compile(
    r"(mit|isc|0bsd|zlib|wtfpl|cc.?0|cc.?by(.?(nc|nd|sa))*|apache|[al]?gpl|gfdl|mpl|epl|eupl|ofl|bsl"
    r"|bsd|odbl|odc.by|pddl|cdla.(permissive|sharing)|[co].uda|artistic|(creativeml.)?openrail(.m)?)"
    r"([ ._-]?v?[0-9]([ ._-][0-9])?)?([ ._-](only|or.later|clause|universal|international))*"
)
_LICENSE_DIRECTORIES = ("licenses", "licences")
_METADATA_STEMS = re.compile(
    r"(third.?party.?)?notices?|authors|credits|about|notes?|info|todo|version|changes|terms.*"
    r"|disclaimer|description|manifest|requirements.*|robots|croissant|state|stat(istic)?s|meta"
    r"|data.?(set)?.?(card|dict|dictionary|infos?|description|metadata)|(.*[._-])?(config|schema)"
    r"|tokenizer|vocab(ulary)?|merges|(added|special).tokens.*|stop.?words|urls?(_.*)?"
    r"|(md5|sha[0-9]*|check).?sums?|(.*[._-])?(classes|synsets?|(class|label).?(names|map.*))"
    r"|categories|id2label|label2id|sample.?submission"
)
_METADATA_NAMES = ("labels.txt", "labels.json", "metadata.txt", "metadata.json")
_NON_DATA_SUFFIXES = (
    *(".md", ".rst", ".pdf", ".html", ".bib", ".cff", ".log", ".lock", ".yaml", ".yml", ".toml"),
    *(".ini", ".py", ".pyc", ".ipynb", ".sh", ".ckpt", ".onnx", ".pt2", ".pte", ".crc"),
)
_METADATA_DIRECTORIES = ("doc", "docs", "meta", "metadata", "tokenizer", "config", "configs")
_STRUCTURED_SUFFIXES = (tables.SUFFIXES - {".txt", ".json"}) | {
    *(".arrow", ".feather", ".orc", ".avro", ".tfrecord", ".h5", ".hdf5", ".xls", ".xlsx"),
    *(".sqlite", ".db", ".pkl", ".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".7z"),
}
_MIN_CONCLUSIVE_FILE_COUNT = 64
_MAX_DOCUMENT_BYTES = 100_000


def find_split(name: PurePath) -> Part | None:
    """Return the split that a directory names or, for a table or tensors, a word in the name."""
    words = [PurePath(part).stem for part in name.parts[:-1]]
    if name.suffix.lower() in tables.SUFFIXES | tensors.SUFFIXES:
        words += re.findall("[A-Za-z]+", name.stem)
    return next(filter(None, (_SPLITS.get(word.casefold()) for word in words)), None)


def find_class_directory(name: PurePath, has_splits: bool) -> str:
    """Return the innermost directory of `name`, other than the one that names its split."""
    directories = list(name.parts[:-1])
    split_names = [part for part in directories if find_split(PurePath(part, "_"))]
    if has_splits and split_names:
        directories.remove(split_names[0])
    return directories[-1] if directories else ""


def _normalize_stem(path: PurePath) -> str:
    """Return the stem in lower case, with camelCase words separated by underscores."""
    stem = path.stem if path.suffix[1:2].isalpha() else path.name  # as in `Apache-2.0`
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem).casefold()


def _is_license_or_readme(path: PurePath) -> bool:
    stem = _normalize_stem(path)
    return bool(_README_OR_LICENSE.search(stem) or _SPDX_STEMS.fullmatch(stem))


def _is_metadata(path: Path, is_in_class_directory: bool = False) -> bool:
    suffix, stem = path.suffix.lower(), _normalize_stem(path)
    if suffix in SUFFIXES - tables.SUFFIXES or suffix in parquet.SUFFIXES:
        return False
    if suffix in _NON_DATA_SUFFIXES:
        return True
    if is_in_class_directory:  # `license_17.txt` is a sample, but a plain README is none
        return bool(re.fullmatch("read.?me|licen[sc]e", stem))
    if find_split(PurePath(path.name)):  # unless it describes the split, as `README_train.txt` does
        return bool(re.search("read.?me|(config|schema|classes|label.?(names|map))$", stem))
    if stem + suffix in _METADATA_NAMES or re.fullmatch("sample.?submission|classes", stem):
        return True
    if _DOCUMENT_STEMS.fullmatch(stem):
        return True
    if suffix in SUFFIXES - {".txt", ".json"}:  # license_plates.csv and notes.csv are data
        return False
    return bool(
        _is_license_or_readme(path)
        or _DOCUMENT_WORDS.search(stem)
        or path.parent.name.casefold() in _LICENSE_DIRECTORIES
        or (suffix in (".txt", ".json", "") and _METADATA_STEMS.fullmatch(stem))
    )


def _find_class_directories(directory: Path, paths: Sequence[Path]) -> set[Path]:
    """Return the subdirectories that hold `.txt` or `.json` samples of one class each."""
    documents: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        name = path.relative_to(directory)
        if path.suffix.lower() in (".txt", ".json") and find_class_directory(name, has_splits=True):
            documents[path.parent].append(path)
    sample_directories = {
        parent for parent, files in documents.items() if not all(map(_is_metadata, files))
    }
    root_directories = {path.parent for path in sample_directories}
    class_directories = set()
    for parent, files in documents.items():
        if parent.name.casefold() in _LICENSE_DIRECTORIES:  # a class, or the REUSE directory
            is_class = not any(_SPDX_STEMS.fullmatch(_normalize_stem(path)) for path in files)
        else:
            is_class = parent.name.casefold() not in _METADATA_DIRECTORIES
        if is_class and parent.parent in root_directories:
            class_directories.add(parent)
    class_counts = Counter(path.parent for path in class_directories)
    return {path for path in class_directories if class_counts[path.parent] > 1}


def _exclude_loose_text(
    paths: Sequence[Path], class_directories: Collection[Path], json_paths: Collection[Path] = ()
) -> list[Path]:
    """Drop the `.txt` files that accompany tables, unreadable data files or class directories."""
    # `a.txt` was extracted from `a.zip` or `a.txt.gz`.
    archive_stems = {PurePath(p.stem).stem for p in paths if p.suffix.lower() not in SUFFIXES}
    loose_paths = {
        path
        for path in paths
        if path.suffix.lower() == ".txt"
        and path.parent not in class_directories
        and not find_split(PurePath(path.name))
        and path.stem not in archive_stems
    }
    data_paths = [
        path
        for path in paths
        if path.suffix.lower() in _STRUCTURED_SUFFIXES or path.parent in class_directories
    ] + list(json_paths)
    if not data_paths or len(loose_paths) >= _MIN_CONCLUSIVE_FILE_COUNT:
        return list(paths)
    data_directories = {parent for path in data_paths for parent in path.parents}
    # A table such as metadata.csv may instead accompany a larger corpus.
    if _count_bytes(loose_paths) > max(_MAX_DOCUMENT_BYTES, 2 * _count_bytes(data_paths)):
        return list(paths)
    return [p for p in paths if p not in loose_paths or p.parent not in data_directories]


def _count_bytes(paths: Collection[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _find_main_unreadable(data_paths: Sequence[Path], unreadable: Sequence[Path]) -> Path | None:
    """Return a file of the unreadable format that outweighs `data_paths`, if there is one."""
    stems = {path.stem for path in data_paths}  # annotations and archives of the same data
    by_suffix = defaultdict(list)
    for path in unreadable:
        if path.stem not in stems and PurePath(path.stem).stem not in stems:
            by_suffix[path.suffix.lower()].append(path)
    for paths in by_suffix.values():
        if len(data_paths) >= max(len(paths), _MIN_CONCLUSIVE_FILE_COUNT):
            continue
        has_file_per_sample = data_paths and data_paths[0].suffix.lower() not in tables.SUFFIXES
        if _count_bytes(paths) > 2 * _count_bytes(data_paths) or (
            has_file_per_sample and len(paths) > 10 * len(data_paths)
        ):
            return paths[0]
    return None


def select_data_files(
    directory: Path, paths: Sequence[Path], selector: ColumnSelector
) -> list[Path]:
    """Return those of `paths` that hold the samples: the commonest format that the model takes."""
    reader = selector.reader
    assert reader
    text_suffixes = delimited.SUFFIXES if reader.tokenizer else frozenset()
    formats = [  # the first wins a tie
        AUDIO_SUFFIXES if reader.sound else frozenset(),
        parquet.SUFFIXES,
        text_suffixes | json_tables.SUFFIXES,
        images.SUFFIXES if any(map(images.Frame.of, selector.specs)) else frozenset(),
        tensors.SUFFIXES,
    ]
    classes_file = getattr(selector.flags, "classes", None)
    class_directories = _find_class_directories(directory, paths) if reader.tokenizer else set()
    candidates = [
        path
        for path in paths
        if not _is_metadata(path, path.parent in class_directories)
        and not (classes_file and path.name == classes_file.name and path.samefile(classes_file))
    ]
    candidates = _exclude_loose_text(candidates, class_directories)
    groups = [[p for p in candidates if p.suffix.lower() in suffixes] for suffixes in formats]
    errors: dict[Path, UsageError] = {}
    has_other_samples = any(groups[index] for index in (0, 3, 4))

    def count_samples(path: Path) -> int:
        """Return a lower bound. JSON and Parquet files may hold annotations and not inputs."""
        try:
            if path.suffix.lower() in parquet.SUFFIXES:
                return parquet.ParquetFile(path, selector).row_count
            if path.suffix.lower() in json_tables.SUFFIXES:
                if has_other_samples and not reader.tokenizer:
                    return 0
                json_tables.JsonFile(path, selector)
        except UsageError as error:
            errors[path] = error
            return 0
        return 1

    sample_counts = [sum(map(count_samples, group)) for group in groups]
    if not has_other_samples:  # only now is it known which JSON files are tables
        json_paths = [p for p in groups[2] if p.suffix.lower() == ".json" and p not in errors]
        groups[2] = _exclude_loose_text(groups[2], class_directories, json_paths)
    # An unreadable shard is kept, so that it raises; a stray JSON document is not a shard.
    data_paths = [
        path
        for path in groups[sample_counts.index(max(sample_counts))]
        if max(sample_counts)
        and not (
            path in errors
            and path.suffix.lower() == ".json"
            and not find_split(PurePath(path.name))
        )
    ]
    unknown = [path for path in candidates if path.suffix.lower() not in SUFFIXES]
    accepted = f"The accepted formats are {' '.join(sorted(frozenset().union(*formats)))}"
    readable_paths = [path for path in data_paths if path not in errors]
    if path := _find_main_unreadable(readable_paths, [*errors, *unknown]):
        reason = errors.get(path) or f"the format of {path} is not supported"
        raise UsageError(f"cannot read the main content of {directory}: {reason}. {accepted}")
    if not data_paths:
        skipped = sorted({path.name for path in set(paths).difference(candidates)})[:5]
        metadata = f" ({', '.join(skipped)} is metadata)" if skipped else ""
        raise UsageError(f"{directory} holds no file for this model{metadata}. {accepted}")
    return data_paths
