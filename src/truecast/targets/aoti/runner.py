"""An AOTInductor package in stock PyTorch."""

import torch
import torch._inductor
from torch.utils._pytree import tree_leaves

from truecast.capture.devices import require_device
from truecast.spec import Array, Arrays
from truecast.targets.runnable import Runnable
from truecast.targets.snippets import SnippetScope

__all__ = ["Runner", "require_device", "snippet"]


class Runner:
    def __init__(self, file: Runnable) -> None:
        require_device(file.device)
        if file.threads:
            torch.set_num_threads(file.threads)
        self._device = torch.device(file.device)
        index = -1 if self._device.index is None else self._device.index
        self._model = torch._inductor.aoti_load_package(str(file.path), device_index=index)

    def __call__(self, inputs: Arrays) -> list[Array]:
        tensors = [torch.from_numpy(each).to(self._device) for each in inputs]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return [each.numpy(force=True) for each in tree_leaves(self._model(*tensors))]


def snippet(file: Runnable, inputs: list[str]) -> str:
    scope = SnippetScope(inputs)
    (module, imported), model = scope.allocate_import("torch"), scope.allocate_variable("model")
    return (
        f"import {imported}\n{model} = {module}._inductor.aoti_load_package({str(file.path)!r})\n"
        f"outputs = {model}({scope.format_arguments()})"
    )
