"""A program compiled by AOTInductor."""

from pathlib import Path
from zipfile import ZipFile

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass
from torch.fx.experimental import _config as shape_config

from truecast.targets import Details, Recipe
from truecast.targets.aoti.range_guard import emit_range_guard
from truecast.targets.hardware import device_kind
from truecast.targets.programs import exported

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_SETTINGS = {"freezing": True}  # so that weights are packed and cast once
_SOURCES = (".cpp", ".py")


class _InHalves(nn.Module):
    """Products in 16 bits; norms and sums, and the interface, stay in fp32."""

    def __init__(self, module: nn.Module, device: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.module = module
        self._device, self._dtype = device, dtype

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        with torch.autocast(self._device, self._dtype):
            outputs = self.module(*inputs)
        return [each.float() if each.dtype == self._dtype else each for each in outputs]


def _without_sources(package: Path, destination: Path) -> None:
    """The generated code names local paths, and is not needed to run the package."""
    with ZipFile(package) as whole, ZipFile(destination, "w") as kept:
        for entry in whole.infolist():
            if not entry.filename.endswith(_SOURCES):
                kept.writestr(entry, whole.read(entry))
    package.unlink()


def build(source: Path, destination: Path, recipe: Recipe) -> Details:
    torch.backends.cudnn.allow_tf32 = False
    module: nn.Module = move_to_device_pass(torch.export.load(source), recipe.device).module(
        check_guards=False
    )
    if half := _HALVES.get(recipe.precision):
        module = _InHalves(module, device_kind(recipe.device), half)
    program = exported(module, recipe.inputs, recipe.usual_sizes, recipe.device)
    package = destination.with_name("package.pt2")
    with (
        torch.no_grad(),
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        emit_range_guard(recipe.inputs),
    ):
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(package), inductor_configs=dict(_SETTINGS)
        )
    _without_sources(package, destination)
    on_cpu = device_kind(recipe.device) == "cpu"
    hardware = (
        torch.cpu.get_capabilities()["cpu_name"]
        if on_cpu
        else torch.cuda.get_device_name(recipe.device)
    )
    return {
        "tied_to": {
            "device": recipe.device.upper(),
            "hardware": hardware,
            "torch": torch.__version__,
        }
    }
