"""The reference that `--against` names, called in the way that a finished file is."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from truecast.capture.signature import unique_names
from truecast.errors import UsageError
from truecast.parameters import signature_of
from truecast.search.subject import Given, Subject
from truecast.settings import ComparingSettings, FileSettings
from truecast.spec import InputSpec, free_axes
from truecast.targets.runnable import FORMATS, Adapter, Runnable
from truecast.tools.deployed import Deployed, open_files


class FileModel(nn.Module):
    """A finished file in the place of a model."""

    def __init__(self, file: Deployed) -> None:
        super().__init__()
        self.file = file
        self._runner = file.file.opened()
        self._names = unique_names([spec.name for spec in file.inputs])
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.forward = partial(self._run)
        vars(self.forward)["__signature__"] = inspect.Signature(
            [
                inspect.Parameter(name if name.isidentifier() else f"_{name}", kind)
                for name in self._names
            ]
        )
        self.eval()

    def _run(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> dict[str, torch.Tensor]:
        tensors = signature_of(self.forward).bind(*args, **kwargs).args
        arrays = [
            t.numpy(force=True).astype(s.dtype)
            for t, s in zip(tensors, self.file.inputs, strict=True)
        ]
        for spec, array in zip(self.file.inputs, arrays, strict=True):
            if problem := spec.problem_with(array.shape):
                raise ValueError(problem)
        outputs = map(torch.tensor, self._runner(arrays))
        widened = (each.float() if each.dtype == torch.float16 else each for each in outputs)
        return dict(zip((spec.name for spec in self.file.outputs), widened, strict=True))


def _model(against: Any, settings: ComparingSettings) -> Any:
    if not isinstance(against, str | os.PathLike):
        return against
    path = Path(against).expanduser()
    if not (path.is_dir() or (path.suffix.lower() in FORMATS and path.suffix.lower() != ".pt2")):
        return against
    files = open_files(path, FileSettings.checked(threads=settings.threads))
    return FileModel(next((each for each in files if not each.is_lossy), files[0]))


def _as_the_model_takes(spec: InputSpec, is_embedded: bool, channels_last: bool) -> InputSpec:
    if is_embedded and spec.dtype == "uint8" and len(spec.shape) == 4:
        order = (0, 1, 2, 3) if channels_last else (0, 3, 1, 2)
        return InputSpec(name=spec.name, dtype="float32", shape=tuple(spec.shape[k] for k in order))
    return spec.model_copy(update={"dtype": "float32"}) if spec.dtype == "float16" else spec


@contextmanager
def reference_for(
    file: Deployed,
    against: Any,
    live: Mapping[str, Any],
    settings: ComparingSettings,
    progress: Callable[[str], None],
) -> Iterator[Subject]:
    model = _model(against, settings)
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise UsageError(
            f"against must be a model, a source or a file, not a {type(model).__name__}"
        )
    embedded = file.manifest.embedded if file.manifest else None
    embeds = bool(embedded or settings.embed_preprocessing) and not isinstance(model, FileModel)
    specs = [
        _as_the_model_takes(s, embeds, bool(embedded and embedded.channels_last))
        for s in file.inputs
    ]
    rules = {name: axis.multiple for name, axis in free_axes(specs).items() if axis.multiple > 1}
    changes = {
        "embed_preprocessing": embeds,
        "inputs": (),
        "multiple_of": rules | settings.multiple_of,
    }
    reader = replace(file.reader, preprocessing=embedded) if embeds else file.reader
    states_sizes = bool(file.manifest or settings.inputs)
    given = Given(
        model if isinstance(model, nn.Module) else os.fspath(model),
        live.get("example"),
        data=live.get("data"),
        shapes=specs,
        sizes=file.sizes if states_sizes or isinstance(model, FileModel) else {},
        reader=reader,
    )
    with Subject.opened(given, settings.model_copy(update=changes), progress) as subject:
        subject.check_preprocessing()
        own, names = subject.eager.output_names, [spec.name for spec in file.outputs]
        if len(names) < len(own) and set(names) <= set(own) and not settings.keep_outputs:
            subject.keep_outputs(names)
        yield subject


def _order(wanted: Sequence[str], present: Sequence[str], what: str, name: str) -> list[int]:
    """For each one wanted, its place among those present: by name if that can be, or in order."""
    if set(wanted) <= set(present):
        return list(map(present.index, wanted))
    if len(wanted) != len(present):
        advice = "; choose with --keep-outputs" if what == "outputs" else ""
        raise UsageError(
            f"the {what} of {name} and of the reference differ: {wanted} and {present}{advice}"
        )
    return list(range(len(wanted)))


def adapted(file: Deployed, subject: Subject) -> Runnable:
    """It takes the reference's inputs, and gives outputs in the reference's order and types."""
    eager = subject.eager
    inputs, outputs = ([spec.name for spec in each] for each in (file.inputs, file.outputs))
    order = _order(inputs, [spec.name for spec in eager.inputs], "inputs", file.name)
    for spec, place in zip(file.inputs, order, strict=True):
        if problem := spec.problem_with(eager.example[place].shape):
            raise UsageError(f"the example does not fit {file.name}: {problem}")
    adapter = Adapter(
        inputs=tuple(zip(order, (spec.dtype for spec in file.inputs), strict=True)),
        outputs=tuple(
            zip(
                _order(eager.output_names, outputs, "outputs", file.name),
                (str(each.dtype) for each in eager.example_outputs),
                strict=True,
            )
        ),
    )
    return file.file.model_copy(update={"adapter": adapter})
