"""The targets. Each is a package with the module `build`; a kind of file also has `runner`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from truecast.errors import UsageError
from truecast.extras import require
from truecast.spec import InputSpec, Record
from truecast.targets.hardware import CPU, device_kind
from truecast.targets.ranges import GuardMethod

CALIBRATED = ("int8", "fp16")

Details = dict[str, Any]
"""What a build has to say of its file, for the manifest."""


class Recipe(Record):
    """How to make a candidate from the exact ONNX file, a draft or a program."""

    precision: str
    calibration: tuple[Path, ...] = ()
    """Files of inputs, which are read one at a time."""
    weight_bits: int = 7
    plan: Path | None = None
    """The weights, if the source is a draft."""
    keeps_opset: bool = True
    device: str = CPU
    inputs: tuple[InputSpec, ...] = ()
    usual_sizes: dict[str, int] = {}
    plugin_libraries: tuple[Path, ...] = ()
    range_guard: GuardMethod | None = None
    """If set, the source is a finished file, which only gets a guard for `inputs`."""


@dataclass(frozen=True)
class Target:
    name: str
    runtime: str
    suffix: str
    precisions: tuple[str, ...]
    builder: str
    """The module with its `build`."""
    libraries: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """What must be installed, each with the precisions that need it, or none for all."""
    devices: tuple[str, ...] = (CPU,)
    options: Mapping[str, str] = field(default_factory=dict)
    precision_options: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    reads_programs: bool = False
    """It is made from a `torch.export` program, not from ONNX."""
    needs_bounds: bool = False
    fuses_scaling: bool = False
    """Scaling each channel before it is rounded to int8 takes no time."""
    has_int8_convolutions: bool = False
    """That take floats in and give floats out, at full speed."""
    is_symmetric: bool = False
    """Its int8 has zero points of 0, which only truecast's own quantizer gives."""
    cache_workarounds: tuple[Mapping[str, str], ...] = ()
    """Options to try in turn, for a runtime whose kernel cache a first tiny input can spoil."""
    guard_methods: tuple[GuardMethod, ...] = ("checks",)
    """For a finished file, in order of preference; empty if `build` compiles the guard in."""

    @property
    def label(self) -> str:
        return self.name if self.name.startswith(self.runtime) else self.runtime

    @property
    def module(self) -> str:
        return f"{__name__}.{self.builder}"

    def needs(self, precision: str) -> list[str]:
        return [name for name, of in self.libraries.items() if precision in of or not of]

    def options_for(self, precision: str) -> dict[str, str]:
        return {**self.options, **self.precision_options.get(precision, {})}

    def is_engine_on(self, device: str) -> bool:
        return self.name == "tensorrt" and device != CPU

    def suffix_on(self, device: str) -> str:
        return ".engine" if self.is_engine_on(device) else self.suffix

    def can_narrow_in_place(self, device: str) -> bool:
        """Whether a finished file can take narrower ranges; any other must be built again."""
        return not (self.reads_programs or self.is_engine_on(device))

    def checks_only_bounds_on(self, device: str) -> bool:
        """Whether a file's guard cannot express multiples or equal sizes there."""
        return device != CPU and self.name in ("tensorrt", "openvino")

    def narrow_details(self, details: Details, inputs: Sequence[InputSpec]) -> Details:
        """Return the `details` of a finished file for the ranges of `inputs`."""
        if "trtexec" not in details:
            return details
        command = self._import_module("range_guard").clamp_profile(details["trtexec"], inputs)
        return details | {"trtexec": command}

    def _import_module(self, name: str) -> ModuleType:
        return import_module(f"{__name__}.{self.builder.split('.')[0]}.{name}")

    def build(self, source: Path, destination: Path, recipe: Recipe) -> Details:
        if recipe.range_guard:
            self._import_module("range_guard").add_range_guard(source, destination, recipe)
            return {}
        return import_module(self.module).build(source, destination, recipe) or {}

    def require_device(self, device: str) -> None:
        if device_kind(device) not in self.devices:
            raise UsageError(
                f"--device for {self.name} is {' or '.join(self.devices)}, not {device}"
            )
        if device != CPU:
            self._import_module("runner").require_device(device)


_CUDA, _INTEL = (CPU, "cuda"), (CPU, "gpu", "npu")
TARGETS = {
    target.name: target
    for target in (
        Target(
            "onnx",
            "onnxruntime",
            ".onnx",
            ("fp32", "fp16", "int8", "int8-dynamic", "w8", "w4"),
            "onnx.build",
            devices=_CUDA,
        ),
        Target(
            "openvino",
            "openvino",
            ".xml",
            ("fp32", "bf16", "fp16", "int8", "w8", "w4"),
            "openvino.build",
            {"openvino": (), "nncf": ("int8", "w8", "w4")},
            _INTEL,
            # Left alone, OpenVINO computes in 16 bits on the CPUs that can.
            {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"},
            {"bf16": {"INFERENCE_PRECISION_HINT": "bf16"}},
            fuses_scaling=True,
            has_int8_convolutions=True,
            cache_workarounds=({"SNIPPETS_MODE": "DISABLE"}, {"CPU_RUNTIME_CACHE_CAPACITY": "0"}),
            guard_methods=("bounds", "checks"),
        ),
        Target(
            "executorch-xnnpack",
            "executorch",
            ".xnnpack.pte",
            ("fp32", "int8", "int8-dynamic"),
            "executorch.for_xnnpack",
            {"executorch": ()},
            reads_programs=True,
            needs_bounds=True,
        ),
        Target(
            "executorch-openvino",
            "executorch",
            ".openvino.pte",
            ("fp32", "fp16", "int8"),
            "executorch.for_openvino",
            {"executorch": (), "openvino": (), "nncf": ("int8",)},
            _INTEL,
            reads_programs=True,
            needs_bounds=True,
        ),
        Target(
            "tensorrt",
            "tensorrt",
            ".tensorrt.onnx",
            ("fp32", "fp16", "int8"),
            "tensorrt.build",
            devices=_CUDA,
            needs_bounds=True,
            is_symmetric=True,
        ),
        Target(
            "aoti",
            "aoti",
            ".pt2",
            ("fp32", "bf16", "fp16"),
            "aoti.build",
            {},
            _CUDA,
            reads_programs=True,
            guard_methods=(),
        ),
    )
}
SEARCHED = ("onnx", "openvino")


def needs_bounds(names: Sequence[str]) -> bool:
    return any(TARGETS[name].needs_bounds for name in names if name in TARGETS)


def check_targets(names: Sequence[str], precisions: Sequence[str]) -> None:
    for name in names:
        if name not in TARGETS:
            raise UsageError(f"the target {name!r} is not one of {', '.join(TARGETS)}")
        for library in TARGETS[name].needs(""):
            require(library, f"the target {name}")
    known = dict.fromkeys(each for name in names or SEARCHED for each in TARGETS[name].precisions)
    for name in precisions:
        if name not in known:
            raise UsageError(f"the precision {name!r} is not one of {', '.join(known)}")
