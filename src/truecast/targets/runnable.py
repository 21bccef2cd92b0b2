"""The kinds of finished files, and opening one in its runtime."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Protocol

from truecast.errors import UsageError, blamed_on_input
from truecast.extras import require
from truecast.filenames import link_as_utf8
from truecast.spec import Array, Arrays, Record
from truecast.targets.hardware import CPU

Kernels = list[tuple[str, float]]
"""For each of a runtime's kernels, the names of the nodes in it, and its seconds."""


class Runner(Protocol):
    def __call__(self, inputs: Arrays) -> list[Array]: ...


class Profiler(Protocol):
    def run(self, inputs: Arrays, calls: int) -> None: ...
    def kernels(self, by_operator: bool) -> Kernels: ...


@dataclass(frozen=True)
class Format:
    package: str
    runtime: str
    library: str
    """The module that must be installed to run it."""
    can_profile: bool = False

    def module(self, name: str = "runner") -> ModuleType:
        require(self.library, f"a file for {self.runtime}")
        return import_module(f"{__package__}.{self.package}.{name}")


FORMATS = {
    ".onnx": Format("onnx", "onnxruntime", "onnxruntime", can_profile=True),
    ".xml": Format("openvino", "openvino", "openvino", can_profile=True),
    ".pte": Format("executorch", "executorch", "executorch"),
    ".pt2": Format("aoti", "aoti", "torch"),
    ".engine": Format("tensorrt", "tensorrt", "polygraphy"),
}


class Adapter(Record):
    """For a file whose interface is another's but for the order and the widths of its types."""

    inputs: tuple[tuple[int, str], ...]
    """For each of the file's, which of the caller's it is, and the file's type."""
    outputs: tuple[tuple[int, str], ...]
    """For each of the caller's, which of the file's it is, and the caller's type."""

    def fed(self, inputs: Arrays) -> list[Array]:
        return [inputs[place].astype(dtype, copy=False) for place, dtype in self.inputs]

    def around(self, runner: Runner) -> Runner:
        def run(inputs: Arrays) -> list[Array]:
            made = runner(self.fed(inputs))
            pairs = ((made[place], dtype) for place, dtype in self.outputs)
            return [a.astype(t, copy=False) if a.dtype.kind == t[0] else a for a, t in pairs]

        return run


class Runnable(Record):
    """A file, and all that is needed to open it."""

    path: Path
    options: tuple[tuple[str, str], ...] = ()
    threads: int | None = None
    device: str = CPU
    plugin_libraries: tuple[Path, ...] = ()
    adapter: Adapter | None = None

    @property
    def format(self) -> Format:
        if (found := FORMATS.get(self.path.suffix.lower())) is None:
            raise UsageError(f"{self.path} is not a bundle, nor one of {', '.join(FORMATS)}")
        return found

    def open(self) -> Runner:
        with link_as_utf8(self.path) as path:
            runner: Runner = self.format.module().Runner(self.model_copy(update={"path": path}))
        return self.adapter.around(runner) if self.adapter else runner

    def opened(self) -> Runner:
        """In the user's own process, where a failure is bad input."""
        with blamed_on_input(f"{self.path} cannot be loaded by {self.format.runtime}"):
            return self.open()

    def require_device(self) -> None:
        if self.device != CPU:
            self.format.module().require_device(self.device)

    def profiler(self) -> Profiler:
        return self.format.module("profile").Profiler(self)  # type: ignore[no-any-return]

    def snippet(self, inputs: list[str]) -> str:
        """Code that runs the file in the stock runtime."""
        return str(self.format.module().snippet(self, inputs))


def with_companions(file: Path) -> list[Path]:
    """Return `file`, and those of the external data files it refers to that exist."""
    data_files = []
    if file.suffix.lower() == ".xml":
        data_files = [file.with_suffix(".bin")]
    elif file.suffix.lower() == ".onnx" and file.is_file():
        from truecast.targets.onnx.external_data import list_external_files  # it imports onnx

        data_files = list_external_files(file)
    return [file, *filter(Path.is_file, data_files)]
