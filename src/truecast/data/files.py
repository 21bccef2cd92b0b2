"""What `--data` names, as samples for one model."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath

from truecast.data import directories, images, tables, tensors
from truecast.data.classes import class_numbers
from truecast.data.columns import AUDIO_SUFFIXES, ColumnSelector
from truecast.data.photos import sample_photos
from truecast.data.reader import Reader
from truecast.data.samples import Data, Sample, as_rows
from truecast.data.table_data import TableFile, read_tables
from truecast.errors import UsageError
from truecast.filenames import escape_surrogates, link_as_utf8
from truecast.settings import SAMPLE_PHOTOS, Sampling
from truecast.spec import Array, InputSpec


def require_present(flags: Sampling) -> None:
    given = flags.data
    for path in given.values() if isinstance(given, dict) else [given]:
        if path and path != Path(SAMPLE_PHOTOS) and not path.exists():
            raise UsageError(f"the data {path} does not exist")


def files_in(folder: Path) -> list[Path]:
    """At any depth and through links, without hidden ones."""
    found, visited = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(root, name) for name in names if not name.startswith(".")]
    return sorted(found)


@dataclass(frozen=True)
class DataFiles:
    specs: Sequence[InputSpec]
    reader: Reader
    flags: Sampling
    longest_side: float | None = math.inf
    """Of an image, where the model takes any size. With None no image is made to fit."""

    def open(self, path: Path | None = None) -> Data:
        given = path or self.flags.data
        assert given is not None
        if isinstance(given, dict):
            return self._paired(given)
        if given == Path(SAMPLE_PHOTOS):
            photos = sample_photos(
                lambda image: [self.reader.image(image, s, self.longest_side) for s in self.specs]
            )
            return replace(photos, guesses_pixels=self.reader.guesses_pixels)
        if not given.is_dir():
            return self._of_files(given.parent, [given])
        folders = {each.name.casefold(): each for each in given.iterdir() if each.is_dir()}
        names = [spec.name for spec in self.specs]
        if len(names) > 1 and all(name.casefold() in folders for name in names):
            return self._paired({name: folders[name.casefold()] for name in names})
        return self._of_files(given, self._usable(given))

    @property
    def _selector(self) -> ColumnSelector:
        return ColumnSelector(self.flags, self.specs, self.reader)

    def _usable(self, folder: Path) -> list[Path]:
        return directories.select_data_files(folder, files_in(folder), self._selector)

    def _of_files(self, root: Path, paths: Sequence[Path]) -> Data:
        suffix = paths[0].suffix.lower()
        if suffix not in directories.SUFFIXES:
            raise UsageError(
                f"{paths[0]} is not a kind of data that truecast reads. "
                f"The accepted formats are {' '.join(sorted(directories.SUFFIXES))}"
            )
        if suffix in images.SUFFIXES and len(self.specs) > 1:
            listing = ", ".join(f"{spec.name}/" for spec in self.specs)
            raise UsageError(f"the model has several inputs, so {root} needs the folders {listing}")
        names = {path: path.relative_to(root) for path in paths}
        splits = {path: directories.find_split(name) for path, name in names.items()}
        is_table = suffix in tables.SUFFIXES
        read_files = self._read_tables if is_table else self._by_file
        unused = [str(names[path]) for path in paths if not splits[path]]
        # Beside train and test tables, a few others are splits such as "unsupervised".
        is_split = {"train", "val"} <= set(splits.values())
        is_split &= len(unused) <= (len(paths) // 2 if is_table else 0)
        folders = {
            path: directories.find_class_directory(name, has_splits=is_split or not unused)
            for path, name in names.items()
        }
        if not is_split:
            return read_files(names, folders)
        # The labels of a test split are often withheld, so the validation split comes first.
        ordered = sorted(paths, key=lambda path: "test" in str(names[path]).casefold())
        train = read_files({p: names[p] for p in paths if splits[p] == "train"}, folders)
        val = read_files({p: names[p] for p in ordered if splits[p] == "val"}, folders)
        notes = [val.note] if val.note else []
        if unused:
            listing = escape_surrogates(", ".join(unused[:3])) + ", ..." * (len(unused) > 3)
            notes.append(f"Files in neither the train nor the test split are not used: {listing}.")
        held_out = val.samples if isinstance(val.samples, Sequence) else list(val.samples)
        return replace(train, held_out=held_out, note=" ".join(notes) or None)

    def _read_tables(self, names: Mapping[Path, PurePath], folders: Mapping[Path, str]) -> Data:
        class_names = {folders[path] for path in names}
        has_classes = len(class_names) > 1 and "" not in class_names
        files = [TableFile(p, str(n), folders[p] if has_classes else "") for p, n in names.items()]
        return read_tables(files, self._selector, self.longest_side)

    def _by_file(self, names: Mapping[Path, PurePath], folders: Mapping[Path, str]) -> Data:
        folders = {path: folders[path] for path in names}
        present = set(folders.values())
        # Folders 0 to 11 may have been numbered by value, or in the order 0, 1, 10, 11, 2.
        are_numbers = bool(self.reader.classes) or len(set(map(len, present))) == 1
        numbers, note = class_numbers(present - {""}, self.reader.classes, are_numbers)
        labels = {path: numbers.get(folder) for path, folder in folders.items()}
        if next(iter(names)).suffix.lower() not in tensors.SUFFIXES:
            samples = [
                Sample(str(n), partial(self.read, p), labels[p], file=p) for p, n in names.items()
            ]
            return Data(samples, note=note, guesses_pixels=self._guesses(names))

        def of_tensors() -> Iterator[Sample]:
            for path, name in names.items():
                for each in tensors.tensor_samples(path, str(name), self.specs):
                    yield each if labels[path] is None else replace(each, label=labels[path])

        if len(names) == 1:
            ((path, name),) = names.items()
            return Data(tensors.tensor_samples(path, str(name), self.specs))
        return Data(of_tensors(), note=note)

    def read(self, path: Path) -> list[Array]:
        if path.suffix.lower() not in AUDIO_SUFFIXES:
            return [self.one_input(path, self.specs[0])]
        if not self.reader.sound:
            raise UsageError(f"{path} is sound, and the model brings no way to read that")
        with link_as_utf8(path) as link:
            return self.reader.sound.sound(link, [spec.name for spec in self.specs])

    def one_input(self, path: Path, spec: InputSpec) -> Array:
        if path.suffix.lower() in images.SUFFIXES:
            return self.reader.image(images.open_image(path), spec, self.longest_side)
        (array,), _ = tensors.inputs_in(tensors.read_tensors(path), [spec], path)
        return array[None] if array.ndim == len(spec.shape) - 1 else array

    def _paired(self, places: Mapping[str, Path]) -> Data:
        """A folder or a file for each input. Files with one name make a sample."""
        if places.keys() != {spec.name for spec in self.specs}:
            names = [spec.name for spec in self.specs]
            raise UsageError(f"--data is given for {list(places)}, but the inputs are {names}")
        ordered = [places[spec.name] for spec in self.specs]

        def reading(paths: Sequence[Path]) -> Callable[[], list[Array]]:
            return lambda: list(map(self.one_input, paths, self.specs, strict=True))

        if not any(map(Path.is_dir, ordered)):
            return Data(as_rows(ordered[0].name, reading(ordered)(), None, self.specs))
        by_name = list(map(self._by_stem, ordered))
        for name in sorted(set().union(*by_name)):
            for folder, found in zip(ordered, by_name, strict=True):
                if name not in found:
                    raise UsageError(f"{folder} has no file named {name}, as another input has")
        samples = [Sample(name, reading([each[name] for each in by_name])) for name in by_name[0]]
        return Data(samples, guesses_pixels=any(self._guesses(e.values()) for e in by_name))

    def _guesses(self, paths: Iterable[Path]) -> bool:
        return self.reader.guesses_pixels and next(iter(paths)).suffix.lower() in images.SUFFIXES

    def _by_stem(self, folder: Path) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in self._usable(folder):
            stem = str(path.relative_to(folder).with_suffix(""))
            if found.setdefault(stem, path) != path:
                raise UsageError(
                    f"{path} and {found[stem].name} have one name, so cannot be paired"
                )
        return found
