"""Running the reference on a GPU, while capture stays on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from truecast.errors import UsageError


def require_device(device: str) -> None:
    if device == "cpu":
        return
    kind, _, number = device.partition(":")
    if kind != "cuda" or int(number or 0) >= (count := torch.cuda.device_count()):
        found = f"PyTorch finds {count} CUDA devices" if kind == "cuda" else "it is cpu or cuda"
        raise UsageError(f"--device {device} is not to be had: {found}")


def other_tensors(model: nn.Module) -> list[Tensor]:
    """Those that are not parameters. A model may have a list of its own named `modules`."""
    loose = (each for module in nn.Module.modules(model) for each in vars(module).values())
    return [*nn.Module.buffers(model), *filter(torch.is_tensor, loose)]


class Placement:
    """Copies of a model's tensors on a device, which can take the originals' places for a while."""

    def __init__(self, model: nn.Module, device: str) -> None:
        held = (*nn.Module.parameters(model), *other_tensors(model))
        elsewhere = (each for each in held if each.device.type != torch.device(device).type)
        self._copies = {each: each.data.to(device) for each in elsewhere}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        originals = {tensor: tensor.data for tensor in self._copies}
        try:
            for tensor, copy in self._copies.items():
                tensor.data = copy
            yield
        finally:
            for tensor, original in originals.items():
                tensor.data = original
