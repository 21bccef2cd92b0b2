"""ONNX for TensorRT 11, whose networks take their precision from the graph alone."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from truecast.errors import ExportError
from truecast.spec import free_axes
from truecast.targets import Details, Recipe
from truecast.targets.hardware import CPU
from truecast.targets.onnx.editing import Replacement
from truecast.targets.onnx.files import save
from truecast.targets.onnx.fill import Filler
from truecast.targets.onnx.halves import in_fp16
from truecast.targets.tensorrt.rules import violations

Profile = dict[str, list[tuple[int, ...]]]
"""For each input with a free axis, its least, usual and greatest shape."""


class _SymmetricFiller(Filler):
    attention = Filler.spelt_out_attention

    def in_int8(self, new: Replacement, x: Any, weights: Any, window: Any) -> Any:
        return self.in_pairs(new, x, weights, window, np.int8(int(weights.zero_point) - 128))


def _profile(recipe: Recipe) -> Profile:
    axes = free_axes(recipe.inputs)
    least, most = ({name: getattr(a, end) for name, a in axes.items()} for end in ("low", "high"))
    return {
        spec.name: [spec.shape_at(sizes) for sizes in (least, recipe.usual_sizes, most)]
        for spec in recipe.inputs
        if free_axes([spec])
    }


def _command(file: Path, profile: Profile, recipe: Recipe) -> str:
    words = ["trtexec", f"--onnx={file.name}", f"--saveEngine={_engine_of(file).name}", "--noTF32"]
    for k, end in enumerate(("min", "opt", "max") if profile else ()):
        shapes = (f"{name}:{'x'.join(map(str, each[k]))}" for name, each in profile.items())
        words.append(f"--{end}Shapes={','.join(shapes)}")
    return shlex.join(
        words + [f"--staticPlugins=./{each.name}" for each in recipe.plugin_libraries]
    )


def _engine_of(file: Path) -> Path:
    return file.with_suffix("").with_suffix(".engine")


def build(source: Path, destination: Path, recipe: Recipe) -> Details:
    file = destination if recipe.device == CPU else destination.with_suffix(".tensorrt.onnx")
    if recipe.plan:
        model = _SymmetricFiller(source, recipe.plan).filled()
    else:
        model = (
            in_fp16(source, recipe.calibration) if recipe.precision == "fp16" else ir.load(source)
        )
    if found := list(dict.fromkeys(violations(model, bool(recipe.plugin_libraries)))):
        raise ExportError(f"TensorRT does not take {'; '.join(found)}")
    save(model, file)
    details = {"trtexec": _command(file, profile := _profile(recipe), recipe)}
    if recipe.device == CPU:
        return details
    from truecast.targets.tensorrt.runner import build_engine  # it imports torch

    return details | {"tied_to": build_engine(file, destination, profile, recipe)}
