"""A finished file, with what its bundle or the file itself says of it."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from truecast import memory
from truecast.bundle.loading import require_unchanged
from truecast.bundle.manifest import PROCESSOR, TOKENIZER, Artifact, Manifest
from truecast.data.processors import Processor
from truecast.data.reader import Reader
from truecast.data.tokens import Tokenizer
from truecast.errors import TruecastError, UsageError, blamed_on_input
from truecast.filenames import escape_surrogates, link_as_utf8
from truecast.settings import EXACT, FileSettings
from truecast.shapes import USUAL_SIZE, InputShape
from truecast.spec import (
    Array,
    Arrays,
    InputSpec,
    OutputSpec,
    batch_axis,
    element_count,
    find_shape_mismatch,
    free_axes,
)
from truecast.targets import TARGETS
from truecast.targets.description import Description
from truecast.targets.runnable import Runnable

Places = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def description_of(file: Runnable) -> Description:
    if file.path.suffix.lower() in (".pt2", ".engine"):
        raise UsageError(f"{file.path} does not describe itself, so pass its bundle")
    module = file.format.module("describe")
    message = f"{file.path} is cut short, or is no file for {file.format.runtime}"
    with blamed_on_input(message), link_as_utf8(file.path) as path:
        return module.describe(path)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Deployed:
    name: str
    file: Runnable
    inputs: Sequence[InputSpec]
    outputs: Sequence[OutputSpec]
    size_bytes: int
    is_lossy: bool
    sizes: dict[str, int]
    """The usual size of each free axis."""
    manifest: Manifest | None = None
    artifact: Artifact | None = None

    @cached_property
    def reader(self) -> Reader:
        if not (manifest := self.manifest):
            return Reader()
        words, processing = (
            (self.file.path.parent / name).read_text("utf-8") if name in manifest.side_files else ""
            for name in (TOKENIZER, PROCESSOR)
        )
        processor = Processor(processing)
        return Reader(
            manifest.preprocessing,
            processor if manifest.needs_processor else None,
            Tokenizer(words) if words else None,
            processor if processing and not manifest.needs_processor else None,
            manifest.classes,
            manifest.is_pixel_range_assumed,
            {
                name: f"the example of {name!r} was outside the range in which images would be "
                "read; pass the model's --scale, --mean and --std"
                for name in manifest.inputs_outside_pixel_range
            },
        )

    @property
    def accepted_inputs(self) -> Sequence[InputSpec]:
        """`inputs`, or the narrower ranges of its artifact."""
        return (self.artifact and self.artifact.inputs) or self.inputs

    def accepts(self, inputs: Arrays) -> bool:
        """Return False for `inputs` outside the ranges to which its artifact was narrowed."""
        shapes = [array.shape for array in inputs]
        return self.accepted_inputs is self.inputs or not find_shape_mismatch(
            self.accepted_inputs, shapes
        )

    def sizes_at(self, batch_size: int | None) -> dict[str, int]:
        axis, sizes = batch_axis(self.accepted_inputs), self.sizes
        if batch_size and axis and axis.allows(batch_size):
            sizes = sizes | {axis.name: batch_size}
        elif batch_size and self.inputs[0].shape[:1] != (batch_size,):
            raise UsageError(
                f"{self.name} cannot take a batch of {batch_size}, only {self.accepted_inputs[0]}"
            )
        memory.require_room_for(element_count(self.inputs, sizes), f"running {self.name}")
        return sizes

    def made_up_inputs(self, batch_size: int | None = None) -> list[Array]:
        rng, sizes = np.random.default_rng(0), self.sizes_at(batch_size)
        pairs = ((spec.shape_at(sizes), spec.dtype) for spec in self.inputs)
        return [
            np.asarray(rng.random(shape) if "float" in dtype else np.ones(shape), dtype)
            for shape, dtype in pairs
        ]


def _with_shapes(file: Deployed, texts: Sequence[str]) -> Deployed:
    """`--input` gives sizes and ranges that the file does not state."""
    shapes = list(map(InputShape.parse, texts))
    by_name: dict[str, Any] = {shape.name: shape for shape in shapes}
    if not by_name.keys() <= {spec.name for spec in file.inputs}:
        if len(shapes) != len(file.inputs):
            raise UsageError(
                f"--input names {list(by_name)}, but {file.name} takes "
                + ", ".join(map(str, file.inputs))
            )
        by_name = {spec.name: shape for spec, shape in zip(file.inputs, shapes, strict=True)}
    inputs = [by_name[s.name].as_spec(s) if s.name in by_name else s for s in file.inputs]
    usual = {dim.name: dim.usual for each in shapes for dim in each.named.values() if dim.usual}
    sizes = _usual_sizes(inputs, file.sizes | usual)
    is_bounded = file.file.path.suffix == ".pte" and not file.manifest
    for own, spec in zip(file.inputs, inputs, strict=True):
        if not is_bounded and (problem := own.problem_with(spec.shape_at(sizes))):
            raise UsageError(f"--input does not fit {file.name}: {problem}")
    return replace(file, inputs=inputs, sizes=sizes)


def _usual_sizes(inputs: Sequence[InputSpec], known: dict[str, int]) -> dict[str, int]:
    firsts = {spec.shape[0] for spec in inputs if len(spec.shape) > 1}
    return {
        name: axis.at_least(known.get(name, 1 if axis in firsts else USUAL_SIZE))
        for name, axis in free_axes(inputs).items()
    }


def _of_bundle(folder: Path, manifest: Manifest, artifact: Artifact, name: str) -> Deployed:
    require_unchanged(folder, artifact.files | manifest.side_files)
    return Deployed(
        name,
        artifact.runnable(folder),
        manifest.inputs,
        manifest.outputs,
        artifact.size_bytes or 0,
        artifact.precision != EXACT,
        _usual_sizes(
            artifact.inputs or manifest.inputs, manifest.timed_at or manifest.example_sizes
        ),
        manifest,
        artifact,
    )


def _bare(path: Path) -> Deployed:
    with suppress(TruecastError):  # a file that is still as its bundle describes it
        manifest = Manifest.read(path.parent)
        for artifact in (each for each in manifest.artifacts if each.path == path.name):
            return _of_bundle(path.parent, manifest, artifact, str(path))
    options = TARGETS["openvino"].options if path.suffix.lower() == ".xml" else {}
    found = description_of(file := Runnable(path=path, options=tuple(options.items())))
    sizes = _usual_sizes(found.inputs, {})
    return Deployed(
        str(path), file, found.inputs, found.outputs, found.size_bytes, found.is_lossy, sizes
    )


def _files_at(path: Path, settings: FileSettings, only_best: bool) -> list[Deployed]:
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if not path.is_dir():
        return [_bare(path)]
    manifest = Manifest.read(path)
    ids = settings.artifact or (
        [manifest.best] if only_best else [e.id for e in manifest.artifacts]
    )
    return [_of_bundle(path, manifest, a, str(path / a.path)) for a in map(manifest.artifact, ids)]


def open_files(places: Places, settings: FileSettings, only_best: bool = False) -> list[Deployed]:
    places = [places] if isinstance(places, str | os.PathLike) else list(places)
    if not places:
        raise UsageError("name a bundle or a file")
    found = (each for p in places for each in _files_at(Path(p).expanduser(), settings, only_best))
    changes: dict[str, Any] = {
        "threads": settings.threads,
        "plugin_libraries": settings.plugin_library,
    }
    changes |= {"device": settings.device} if "device" in settings.model_fields_set else {}
    files = {}
    for each in found:
        file = each.file.model_copy(update=changes)
        each = replace(each, name=escape_surrogates(each.name), file=file)
        each.file.require_device()
        files[each.name] = _with_shapes(each, settings.inputs) if settings.inputs else each
    return list(files.values())


def groups_of(files: Iterable[Deployed]) -> list[list[Deployed]]:
    """Of files that are fed alike and answer alike."""
    groups: list[list[Deployed]] = []
    for file in files:
        key = file.inputs, file.outputs, file.manifest
        found = next((g for g in groups if (g[0].inputs, g[0].outputs, g[0].manifest) == key), None)
        if found is None:
            groups.append(found := [])
        found.append(file)
    return groups
