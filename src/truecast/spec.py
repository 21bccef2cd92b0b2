"""Descriptions of a model's inputs and outputs, and of what was done to export it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from truecast.settings import Kind

type Array = NDArray[Any]
type Arrays = Sequence[Array]
type Sizes = Mapping[str, int]
"""A size for each free axis, by its name."""


class Record(BaseModel):
    """A plain, immutable value that can go into a manifest or to a worker."""

    model_config = ConfigDict(frozen=True, extra="ignore", ser_json_inf_nan="strings")


class Axis(Record):
    """A free axis. Without `high` it promises every size that the eager model accepts."""

    name: str
    low: int = 1
    high: int | None = None
    multiple: int = 1
    """Every size is a multiple of it, as are both ends."""

    def allows(self, size: int) -> bool:
        return size == self.at_most(size)

    def at_most(self, size: int) -> int:
        """The largest size up to this one, or the smallest that there is."""
        return max(min(size, self.high or size) // self.multiple * self.multiple, self.low)

    def at_least(self, size: int) -> int:
        return self.at_most(size + self.multiple - 1)

    def intersect(self, low: int, high: int | None) -> Axis:
        bounds = {"low": max(low, self.low), "high": self.at_most(high) if high else self.high}
        return self.model_copy(update=bounds)

    def __str__(self) -> str:
        rule = f" in multiples of {self.multiple}" if self.multiple > 1 else ""
        return f"{self.name}={self.low}..{self.high or ''}{rule}"


class InputSpec(Record):
    name: str
    dtype: str
    shape: tuple[int | Axis, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} [{', '.join(map(str, self.shape))}]"

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[dim.name] if isinstance(dim, Axis) else dim for dim in self.shape)

    def problem_with(self, shape: Sequence[int]) -> str | None:
        """Why an array of this shape does not fit, if it does not."""
        if len(shape) == len(self.shape) and all(
            dim.allows(size) if isinstance(dim, Axis) else dim == size
            for dim, size in zip(self.shape, shape, strict=True)
        ):
            return None
        wanted = ", ".join(map(str, self.shape))
        return f"input {self.name!r} must have shape [{wanted}], but has {list(shape)}"


class OutputSpec(Record):
    name: str
    dtype: str
    shape: tuple[int | None, ...]
    """None where the size changed between probes."""
    kind: Kind = "tensor"

    @property
    def has_classes(self) -> bool:
        """Whether a few samples of a rare class can hold most of its loss."""
        return self.kind not in ("embedding", "image")


class Preprocessing(Record):
    """How an image becomes the input: resize, centre crop, scale, normalise."""

    size: tuple[int, int] | None = None
    """Height and width after the crop. None keeps each image's own size."""
    channels: int = 3
    crop_fraction: float = 1.0
    crop_mode: Literal["center", "squash", "border"] = "center"
    interpolation: str = "bilinear"
    channels_last: bool = False
    bgr: bool = False
    scale: float = 1.0
    """The value of white."""
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


class Repair(Record):
    """One thing done to the capture or the graph, so that the file would be right."""

    kind: Literal["mode", "size", "branch", "assertion", "loop", "state", "container", "operator"]
    detail: str
    where: str | None = None
    """The user's source line, as `file.py:12`, without folders."""


def free_axes(inputs: Iterable[InputSpec]) -> dict[str, Axis]:
    return {dim.name: dim for spec in inputs for dim in spec.shape if isinstance(dim, Axis)}


def replace_axes(inputs: Iterable[InputSpec], axes: Mapping[str, Axis]) -> list[InputSpec]:
    shapes = (
        (spec, tuple(axes.get(d.name, d) if isinstance(d, Axis) else d for d in spec.shape))
        for spec in inputs
    )
    return [spec.model_copy(update={"shape": shape}) for spec, shape in shapes]


def batch_axis(inputs: Sequence[InputSpec]) -> Axis | None:
    """The free first axis that all inputs share, unless one has it twice."""
    first = {spec.shape[0] if spec.shape else None for spec in inputs}
    axis = first.pop()
    if first or not isinstance(axis, Axis) or any(axis in spec.shape[1:] for spec in inputs):
        return None
    return axis


def sizes_of(inputs: Iterable[InputSpec], shapes: Iterable[Sequence[Any]]) -> dict[str, Any]:
    return {
        dim.name: size
        for spec, shape in zip(inputs, shapes, strict=True)
        for dim, size in zip(spec.shape, shape, strict=True)
        if isinstance(dim, Axis)
    }


def find_shape_mismatch(inputs: Sequence[InputSpec], shapes: Sequence[Sequence[int]]) -> str | None:
    """Return why arrays of `shapes` do not fit `inputs`, or None if they do."""
    sizes: dict[str, int] = {}
    for spec, shape in zip(inputs, shapes, strict=True):
        if problem := spec.problem_with(shape):
            return problem
        for dim, size in zip(spec.shape, shape, strict=True):
            if isinstance(dim, Axis) and sizes.setdefault(dim.name, size) != size:
                return f"axis {dim.name!r} is both {sizes[dim.name]} and {size}"
    return None


def accepts_sizes(inputs: Iterable[InputSpec], sizes: Sizes) -> bool:
    axes = free_axes(inputs)
    return all(axes[name].allows(size) for name, size in sizes.items())


def clamp_sizes(inputs: Iterable[InputSpec], sizes: Sizes) -> dict[str, int]:
    axes = free_axes(inputs)
    return {name: axes[name].at_most(size) for name, size in sizes.items()}


def element_count(inputs: Iterable[InputSpec], sizes: Sizes) -> int:
    return sum(math.prod(spec.shape_at(sizes)) for spec in inputs)


def describe_ranges(inputs: Iterable[InputSpec]) -> str:
    return ", ".join(map(str, free_axes(inputs).values()))


def describe_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
