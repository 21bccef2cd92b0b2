"""The guard of a `.tensorrt.onnx` file is ONNX's; its optimization profile must agree with it."""

import shlex
from collections.abc import Sequence

from truecast.spec import Axis, InputSpec
from truecast.targets.onnx.range_guard import add_range_guard

__all__ = ["add_range_guard", "clamp_profile"]

_SHAPE_FLAGS = ("--minShapes", "--optShapes", "--maxShapes")


def clamp_profile(command: str, inputs: Sequence[InputSpec]) -> str:
    """Return the trtexec `command` with each shape of its profile clamped to `inputs`."""
    dims_by_name = {spec.name: spec.shape for spec in inputs}

    def clamp_shape(text: str) -> str:
        name, _, shape = text.rpartition(":")
        sizes = zip(dims_by_name[name], map(int, shape.split("x")), strict=True)
        clamped = (dim.at_most(size) if isinstance(dim, Axis) else dim for dim, size in sizes)
        return f"{name}:{'x'.join(map(str, clamped))}"

    arguments = shlex.split(command)
    for index, argument in enumerate(arguments):
        flag, _, shapes = argument.partition("=")
        if flag in _SHAPE_FLAGS:
            arguments[index] = f"{flag}={','.join(map(clamp_shape, shapes.split(',')))}"
    return shlex.join(arguments)
