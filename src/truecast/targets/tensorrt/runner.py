"""A TensorRT engine, built and run through Polygraphy."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truecast.capture import devices
from truecast.errors import UsageError
from truecast.extras import require
from truecast.spec import Array, Arrays
from truecast.targets import Recipe
from truecast.targets.runnable import Runnable
from truecast.targets.snippets import SnippetScope


def require_device(device: str) -> None:
    for library in ("tensorrt", "polygraphy"):
        require(library, "a TensorRT engine")
    if device not in ("cuda", "cuda:0"):
        raise UsageError(
            "an engine runs on --device cuda; choose the GPU with CUDA_VISIBLE_DEVICES"
        )
    devices.require_device(device)


def _backend(plugins: Sequence[Path]) -> Any:
    backend: Any = import_module("polygraphy.backend.trt")
    backend.load_plugins([str(each.absolute()) for each in plugins])
    return backend


def build_engine(
    onnx: Path, engine: Path, shapes: Mapping[str, Sequence[Any]], recipe: Recipe
) -> dict[str, str]:
    """Gives what it is tied to."""
    trt = _backend(recipe.plugin_libraries)
    profile = trt.Profile()
    for name, ends in shapes.items():
        profile.add(name, *ends)
    network = trt.NetworkFromOnnxPath(str(onnx), strongly_typed=True)
    config = trt.CreateConfig(tf32=False, profiles=[profile])
    trt.save_engine(trt.EngineFromNetwork(network, config), str(engine))
    hardware = torch.cuda.get_device_name()
    return {
        "device": "CUDA",
        "hardware": hardware,
        "tensorrt": import_module("tensorrt").__version__,
    }


class Runner:
    def __init__(self, file: Runnable) -> None:
        require_device(file.device)
        self._runner = _backend(file.plugin_libraries).TrtRunner(
            _backend(()).EngineFromBytes(file.path.read_bytes())
        )
        self._runner.activate()
        self.inputs = self._runner.get_input_metadata()

    def __call__(self, inputs: Arrays) -> list[Array]:
        outputs = self._runner.infer(
            dict(zip(self.inputs, inputs, strict=True)), check_inputs=False
        )
        return [np.array(each) for each in outputs.values()]  # its buffers are used again


def snippet(file: Runnable, inputs: list[str]) -> str:
    scope = SnippetScope(inputs)
    (module, imported), runner = scope.allocate_import("trt"), scope.allocate_variable("runner")
    path_type, imported_path_type = scope.allocate_import("Path")
    engine = f"{module}.EngineFromBytes({path_type}({str(file.path)!r}).read_bytes())"
    return (
        f"from pathlib import {imported_path_type}\nfrom polygraphy.backend import {imported}\n"
        f"with {module}.TrtRunner({engine}) as {runner}:\n"
        f"    outputs = {runner}.infer({scope.format_feed()})"
    )
