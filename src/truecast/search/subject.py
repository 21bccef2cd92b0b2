"""The model and the data of one run, in whatever form they were given."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from truecast.capture.eager import Eager
from truecast.capture.embedding import Embedding
from truecast.capture.plugins import use_plugin_implementations
from truecast.capture.signature import Dynamic, Signature, to_array
from truecast.capture.state import preserved
from truecast.data.classes import require_label_in_range
from truecast.data.files import DataFiles
from truecast.data.images import Frame, preprocessing_for
from truecast.data.live import sorted_out
from truecast.data.pixel_range import find_range_conflict
from truecast.data.reader import Reader
from truecast.data.samples import Data, Numbered, Sample, as_rows
from truecast.data.tensors import as_array
from truecast.errors import UsageError
from truecast.settings import Kind, ModelSettings, Pixels
from truecast.sources import load_source, with_example
from truecast.sources.module_cache import restore_caller_modules
from truecast.sources.source import Source
from truecast.sources.without_cuda import without_cuda
from truecast.spec import Arrays, InputSpec, OutputSpec, Preprocessing, Repair, Sizes

_LARGEST_BATCH = 16
_LONGEST_SIDE = 512  # or the example's; larger images would only make the search slow


@dataclass(frozen=True)
class Given:
    """What Python can pass and a flag cannot."""

    model: nn.Module | str
    example: Any = None
    dynamic: Dynamic | None = None
    data: Iterable[Any] | None = None
    shapes: Sequence[InputSpec] = ()
    """Those of a file that the model is to be called like; then its usual sizes, and its reader."""
    sizes: Sizes = field(default_factory=dict)
    reader: Reader = field(default_factory=Reader)

    @classmethod
    def sorted[Checked: ModelSettings](
        cls, group: type[Checked], model: Any, dynamic: Dynamic | None, given: Mapping[str, Any]
    ) -> tuple[Given, Checked]:
        """Paths go with the settings."""
        if not isinstance(model, str | os.PathLike | nn.Module):
            raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        settings, live = sorted_out(group, given)
        model = model if isinstance(model, nn.Module) else os.fspath(model)
        return cls(model, live.get("example"), dynamic, live.get("data")), settings


def _source(given: Given, settings: ModelSettings, bounds_batch: bool) -> Source:
    on_gpu = settings.device.startswith("cuda")
    with torch.random.fork_rng(devices=[]), nullcontext() if on_gpu else without_cuda():
        torch.default_generator.manual_seed(settings.seed)
        source = load_source(given.model, settings)
    if given.example is not None:
        source = replace(source, example=given.example)
    source = with_example(source, settings, given.example is not None, given.shapes, given.sizes)
    if source.reader == Reader():
        source = replace(source, reader=given.reader)
    if source.example is None:
        raise UsageError("an example input is needed: pass `example`, --input or --example")
    weights = (*nn.Module.parameters(source.model), *nn.Module.buffers(source.model))
    if any(each.is_meta for each in weights):
        raise UsageError("the model is on the meta device, so it has no weights")
    if bounds_batch and not settings.inputs:  # the source's own free batch, not the user's
        bounded = {0: ("batch", 1, _LARGEST_BATCH)}
        dynamic = {k: v | bounded if v.get(0) == "batch" else v for k, v in source.dynamic.items()}
        source = replace(source, dynamic=dynamic)
    return source if given.dynamic is None else replace(source, dynamic=given.dynamic)


class Subject:
    def __init__(self, source: Source, given: Given, settings: ModelSettings) -> None:
        self.source = source
        self.threads = settings.threads or torch.get_num_threads()
        self.given = given
        self._settings = settings
        self._was_training = any(module.training for module in nn.Module.modules(source.model))

    @classmethod
    @contextmanager
    def opened(
        cls,
        given: Given,
        settings: ModelSettings,
        progress: Callable[[str], None],
        bounds_batch: bool = False,
    ) -> Iterator[Subject]:
        with restore_caller_modules():
            source = _source(given, settings, bounds_batch)
            for note in source.notes:
                progress(note)
            subject = cls(source, given, settings)
            with (
                preserved(source.model, subject.threads, settings.seed),
                use_plugin_implementations(source.model, settings),
            ):
                yield subject

    @property
    def default_folder(self) -> Path:
        return Path(re.sub(r"[^\w.-]", "_", self.source.name) + ".truecast")

    @cached_property
    def weight_bytes(self) -> int:
        model = self.source.model
        tensors = (
            each
            for each in (*nn.Module.parameters(model), *nn.Module.buffers(model))
            if each.layout == torch.strided
        )
        return sum(each.nbytes for each in tensors if not nn.parameter.is_lazy(each))

    @cached_property
    def eager(self) -> Eager:
        """Running the model once, it is the first slow step."""
        source, device = self.source, self._settings.device
        device = device if device.startswith("cuda") else "cpu"
        return Eager(
            source.model, source.example, source.dynamic, self._settings, device, self.embedding
        )

    def check_preprocessing(self) -> None:
        """Raise `UsageError` if the image flags contradict the example."""
        _ = self._model_reader

    def keep_outputs(self, names: Sequence[str]) -> None:
        self._settings = self._settings.model_copy(update={"keep_outputs": tuple(names)})
        del self.eager

    @cached_property
    def _signature(self) -> Signature:
        """The model's own signature, without embedded preprocessing."""
        return Signature(self.source.model.forward, self.source.example, self._settings)

    @cached_property
    def _specs(self) -> list[InputSpec]:
        return self._signature.specs(self.source.dynamic)

    @cached_property
    def _model_reader(self) -> Reader:
        """The reader for the model's own inputs.

        Preprocessing that contradicts the example is refused at once if a flag asks for it, and
        otherwise when an image is read, since a run on tensors does not use it.
        """
        source, settings = self.source, self._settings
        reader = source.reader.fitted(self._specs, settings)
        has_user_example = self.given.example is not None or settings.example
        is_hub_reader = source.reader is not self.given.reader and not source.reader.guesses_pixels
        # Image flags replace a processor, so without --std its normalisation would be lost.
        loses_processor = source.reader.processor and not (reader.processor or settings.std)
        if is_hub_reader and not (has_user_example or loses_processor):
            return reader  # the source generated the example, and flags may override the source
        conflicts = self._find_range_conflicts(reader, list(map(to_array, self._signature.example)))
        image_names = [spec.name for spec in self._specs if Frame.of(spec)]
        requested_names = image_names[:1] if settings.given_of(Pixels) else []
        for name in image_names if settings.embed_preprocessing else requested_names:
            if name in conflicts:
                raise UsageError(conflicts[name])
        return replace(reader, range_conflicts=conflicts)

    def _find_range_conflicts(
        self, reader: Reader, arrays: Arrays, origin: str = "the example"
    ) -> dict[str, str]:
        """Return an error message for each image input whose array contradicts `reader`."""
        conflicts = {}
        is_generated = self._settings.inputs or self.given.shapes
        uniform_scale = (is_generated and self._settings.scale) or 1
        for spec, array in zip(self._specs, arrays, strict=True):
            if not (frame := Frame.of(spec)) or array.dtype.kind != "f":
                continue
            if reader.processor:
                preprocessing = reader.processor.estimate_normalization()
            else:
                preprocessing = reader.preprocessing or Preprocessing()
            if preprocessing and (
                conflict := find_range_conflict(
                    f"in {origin} {spec.name!r}",
                    array[None] if array.ndim == 3 else array,
                    preprocessing.model_copy(update={"channels_last": frame.channels_last}),
                    reader.guesses_pixels,
                    uniform_scale,
                )
            ):
                conflicts[spec.name] = conflict
        return conflicts

    @cached_property
    def embedding(self) -> Embedding | None:
        if not self._settings.embed_preprocessing:
            return None
        reader = self._model_reader
        frame = next(filter(None, map(Frame.of, self._specs)), None)
        if not frame or frame.in_bytes or reader.processor:
            raise UsageError(
                "--embed-preprocessing needs an image input of floats, whose preprocessing is a "
                "scale, a mean and a deviation"
            )
        return Embedding(reader.preprocessing or preprocessing_for(frame, None, self._settings))

    @cached_property
    def reader(self) -> Reader:
        reader = self._model_reader.fit_classes(self.eager.example_outputs, self._settings)
        if not self.embedding:
            return reader
        return replace(
            reader, preprocessing=self.embedding.remaining, is_range_assumed=reader.guesses_pixels
        )

    def data(self) -> Data | None:
        if self.given.data is not None:
            data = Data(self._live_samples(self.given.data))
        elif self._settings.data is None:
            return None
        else:
            pairs = zip(self.eager.inputs, self.eager.example, strict=True)
            sides = (max(array.shape[1:]) for spec, array in pairs if Frame.of(spec))
            longest = max([_LONGEST_SIDE, *sides])
            data = DataFiles(self.eager.inputs, self.reader, self._settings, longest).open()
        if not self._settings.classes:
            return data
        return replace(
            data,
            samples=self._check_labels(data.samples),
            held_out=cast(Sequence[Sample], self._check_labels(data.held_out)),
        )

    def _check_labels(self, samples: Iterable[Sample]) -> Iterable[Sample]:
        """Return `samples`, which raise `UsageError` on access if a label is not a class."""
        class_count = max(len(self.reader.classes), 2)

        def check_label(sample: Sample) -> Sample:
            require_label_in_range(sample, class_count)
            return sample

        if isinstance(samples, Sequence):
            return Numbered(len(samples), lambda index: check_label(samples[index]))
        return map(check_label, samples)

    def _live_samples(self, items: Iterable[Any]) -> Iterator[Sample]:
        signature = self.eager.signature
        constants = signature.constants()
        for number, item in enumerate(items):
            labels = None
            if isinstance(item, tuple | list) and len(item) == signature.argument_count + 1:
                *item, labels = item  # as a DataLoader gives it
            for key, value in signature.constants(item).items():
                if key in constants and not np.array_equal(constants[key], value):
                    raise UsageError(
                        f"sample {number} has other non-tensor arguments than the example"
                    )
            if self.embedding and not number:  # the conversion to bytes would clip the samples
                own_arrays = self._signature.arrays_of(item)
                conflicts = self._find_range_conflicts(self._model_reader, own_arrays, "sample 0")
                if conflicts:
                    raise UsageError(next(iter(conflicts.values())))
            arrays = signature.arrays_of(item)
            yield from as_rows(str(number), arrays, as_array(labels), self.eager.inputs)

    def with_kinds(
        self, outputs: Sequence[OutputSpec], given: Kind | Mapping[str, Kind] | None
    ) -> list[OutputSpec]:
        def judged(spec: OutputSpec, own_name: str) -> OutputSpec:
            known = self.source.kinds.get(own_name, self.source.kind)
            kind = given.get(spec.name) if isinstance(given, Mapping) else given
            is_float = spec.dtype.startswith("float")
            return spec.model_copy(update={"kind": kind or known}) if is_float else spec

        return list(map(judged, outputs, self.eager.result_names, strict=True))

    def adjustments(self) -> list[Repair]:
        repairs = []
        if self._was_training:
            detail = "The model was in train mode; it is exported, and checked, in eval mode"
            repairs.append(Repair(kind="mode", detail=detail))
        if self.eager.autocasts:
            detail = "Autocast blocks run in full precision, in the file and in the reference"
            repairs.append(Repair(kind="mode", detail=detail))
        if self.eager.names_cuda:
            detail = "Where the model asks for CUDA it gets the CPU, in the reference too"
            repairs.append(Repair(kind="mode", detail=detail))
        if constants := ", ".join(self.eager.signature.constants()):
            detail = f"Arguments that are not tensors keep the example's values: {constants}"
            repairs.append(Repair(kind="container", detail=detail))
        return repairs
