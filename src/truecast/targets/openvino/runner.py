"""An OpenVINO file in the stock runtime."""

from typing import Any

import openvino

from truecast.errors import UsageError
from truecast.spec import Array, Arrays
from truecast.targets.hardware import CPU
from truecast.targets.runnable import Runnable
from truecast.targets.snippets import SnippetScope


def require_device(device: str) -> None:
    present = (
        [CPU] if device == CPU else [name.lower() for name in openvino.Core().available_devices]
    )
    if device not in (*present, *(name.partition(".")[0] for name in present)):
        raise UsageError(
            f"OpenVINO finds no {device.upper()} here, only {', '.join(present).upper()}"
        )


def compiled(file: Runnable, **more: str) -> Any:
    require_device(file.device)
    threads = {"INFERENCE_NUM_THREADS": file.threads} if file.threads and file.device == CPU else {}
    return openvino.Core().compile_model(
        file.path, file.device.upper(), dict(file.options) | threads | more
    )


class Runner:
    def __init__(self, file: Runnable) -> None:
        model = compiled(file)
        self._request = model.create_infer_request()
        # On one thread `infer` discards an operation's error and keeps the previous outputs.
        self._is_async = file.device == CPU and model.get_property("INFERENCE_NUM_THREADS") == 1

    def __call__(self, inputs: Arrays) -> list[Array]:
        if self._is_async:
            self._request.start_async(list(inputs), share_inputs=True)
            self._request.wait()
        else:
            self._request.infer(list(inputs), share_inputs=True, share_outputs=True)
        # By position: its result dict merges outputs that are one tensor.
        return [tensor.data.copy() for tensor in self._request.output_tensors]


def snippet(file: Runnable, inputs: list[str]) -> str:
    scope = SnippetScope(inputs)
    (module, imported), model = scope.allocate_import("openvino"), scope.allocate_variable("model")
    arguments = str(file.path), file.device.upper(), dict(file.options)
    return (
        f"import {imported}\n{model} = {module}.Core().compile_model{arguments!r}\n"
        f"outputs = {model}([{scope.format_arguments()}]).to_tuple()"
    )
