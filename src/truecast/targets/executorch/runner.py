"""A `.pte` in the stock ExecuTorch runtime."""

import warnings

import numpy as np

from truecast.spec import Array, Arrays
from truecast.targets.hardware import CPU
from truecast.targets.runnable import Runnable
from truecast.targets.snippets import SnippetScope

with warnings.catch_warnings(action="ignore"):  # it calls itself experimental
    import torch
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime


def require_device(device: str) -> None:
    if device != CPU:
        from truecast.targets.openvino import runner

        runner.require_device(device)


class Runner:
    def __init__(self, file: Runnable) -> None:
        require_device(file.device)
        if file.threads:
            portable_lib._unsafe_reset_threadpool(file.threads)
        self._program = Runtime.get().load_program(file.path)
        self.method = self._program.load_method("forward")

    def __call__(self, inputs: Arrays) -> list[Array]:
        # A fresh view, since it reads the order of the axes off the strides, even of an axis of 1.
        tensors = [torch.from_numpy(np.ravel(each)).view(each.shape) for each in inputs]
        return list(map(np.asarray, self.method.execute(tensors)))


def snippet(file: Runnable, inputs: list[str]) -> str:
    scope = SnippetScope(inputs)
    (runtime, imported), method = (
        scope.allocate_import("Runtime"),
        scope.allocate_variable("method"),
    )
    return (
        f"from executorch.runtime import {imported}\n"
        f"{method} = {runtime}.get().load_program({str(file.path)!r}).load_method('forward')\n"
        f"outputs = {method}.execute([{scope.format_arguments()}])"
    )
