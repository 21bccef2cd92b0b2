"""Running a bundle's artifact, without torch and without the model's code."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from truecast.bundle.manifest import Manifest
from truecast.bundle.summary import loading_code
from truecast.bundle.writing import sha256
from truecast.errors import CheckError, UsageError, blamed_on_input
from truecast.settings import EXACT
from truecast.spec import Array, InputSpec, find_shape_mismatch
from truecast.targets.runnable import Runner

type Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Bundle(os.PathLike[str]):
    """A folder of verified files. It can stand wherever a path can."""

    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r}, best={self.manifest.best!r})"

    @property
    def best_path(self) -> Path:
        return self.path / self.manifest.artifact().path

    @property
    def loading_code(self) -> str:
        """The lines that run the best file in its stock runtime."""
        return loading_code(self.manifest, self.path)


def require_unchanged(folder: Path, digests: Mapping[str, str]) -> None:
    for file, digest in digests.items():
        if not (folder / file).is_file():
            raise UsageError(f"{folder / file} is missing from its bundle")
        if sha256(folder / file) != digest:
            raise CheckError(f"{folder / file} has changed since it was verified")


def _as_array(value: Any, spec: InputSpec) -> Array:
    array = np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)
    if array.dtype != spec.dtype:
        if not np.can_cast(array.dtype, spec.dtype, "same_kind") or array.dtype == np.uint8:
            raise UsageError(f"input {spec.name!r} must be {spec.dtype}, but is {array.dtype}")
        array = array.astype(spec.dtype)
    return array if array.flags.c_contiguous else array.copy()


class LoadedModel:
    """Takes the model's tensor arguments. Gives its one output, or a tuple of several.

    NumPy arrays in give arrays out, and tensors give tensors on the same device.
    """

    def __init__(
        self, folder: Path, name: str | None, threads: int | None, plugins: tuple[Path, ...]
    ) -> None:
        self.manifest = Manifest.read(folder)
        self.artifact = self.manifest.artifact(name)

        @cache
        def open_artifact(artifact_id: str) -> Runner:
            artifact = self.manifest.artifact(artifact_id)
            require_unchanged(folder, artifact.files)
            return artifact.runnable(folder, threads, plugins).opened()

        self._open_artifact = open_artifact
        self._may_fall_back = name is None
        self._names = [spec.name for spec in self.manifest.inputs]
        self._last_call: tuple[Shapes, Runner] = [], open_artifact(self.artifact.id)

    def _select_runner(self, shapes: Shapes) -> Runner:
        """Return the artifact's runner, or an exact file's for shapes outside its range."""
        if problem := find_shape_mismatch(self.manifest.inputs, shapes):
            raise UsageError(problem)
        if not (
            self.artifact.inputs and (problem := find_shape_mismatch(self.artifact.inputs, shapes))
        ):
            return self._open_artifact(self.artifact.id)
        exact = [
            artifact
            for artifact in self.manifest.artifacts
            if artifact.precision == EXACT and artifact.runtime == self.artifact.runtime
        ]
        if not (exact and self._may_fall_back):
            raise UsageError(
                f"{self.artifact.id} is verified for fewer shapes than the model takes: {problem}"
            )
        return self._open_artifact(exact[0].id)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(self._names) or kwargs.keys() != set(self._names[len(args) :]):
            raise UsageError(f"the model takes exactly the inputs {self._names}")
        values = [*args, *(kwargs[name] for name in self._names[len(args) :])]
        inputs = list(map(_as_array, values, self.manifest.inputs, strict=True))
        last_shapes, runner = self._last_call
        if (shapes := [each.shape for each in inputs]) != last_shapes:
            self._last_call = shapes, (runner := self._select_runner(shapes))
        with blamed_on_input("the file does not take these inputs"):
            outputs: list[Any] = runner(inputs)
        if hasattr(values[0], "detach"):
            outputs = [
                sys.modules["torch"].from_numpy(each).to(values[0].device) for each in outputs
            ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def load(
    bundle: str | os.PathLike[str],
    artifact: str | None = None,
    *,
    threads: int | None = None,
    plugin_libraries: Iterable[str | os.PathLike[str]] = (),
) -> LoadedModel:
    """The bundle's best artifact, or the one with this id, ready to call.

    `plugin_libraries` are the TensorRT plugins that an engine needs.
    """
    return LoadedModel(Path(bundle), artifact, threads, tuple(map(Path, plugin_libraries)))
