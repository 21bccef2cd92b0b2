"""`--input x:1x3x224x224` and `--input x:batch=1..16,3,height=64..2048,width=64..2048`."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from truecast.errors import UsageError
from truecast.spec import Axis, InputSpec, Sizes

_FREE = re.compile(r"([^\W\d]\w*)(?:=([0-9]{1,12})(?:\.\.([0-9]{1,12}))??(\.\.[0-9]{0,12})?)?")
_DTYPES = ("float32", "float64", "float16", "int64", "int32", "uint8", "bool")
USUAL_SIZE = 64
"""Of a free axis, where nothing says more: large enough to survive a network's strides."""


class Named(NamedTuple):
    name: str
    low: int = 1
    high: int | None = None
    usual: int | None = None
    """The example's size."""


@dataclass(frozen=True)
class InputShape:
    name: str
    dims: tuple[int | Named, ...]
    dtype: str | None = None

    @classmethod
    def parse(cls, text: str) -> InputShape:
        name, shape, *dtype = (*re.sub(r"\s", "", text).split(":"), "")[
            : max(text.count(":") + 1, 2)
        ]
        dtype = [each.lower() for each in dtype]
        if (
            not re.fullmatch(r"\w+", name)
            or not shape
            or dtype[1:]
            or not set(dtype) <= set(_DTYPES)
        ):
            raise UsageError(
                f"--input takes NAME:SHAPE or NAME:SHAPE:DTYPE, as in x:1x3x224x224, with a DTYPE "
                f"among {', '.join(_DTYPES)}; got {text!r}"
            )
        shape = shape.strip("[]()")
        is_plain = re.fullmatch(r"[0-9]+([xX×][0-9]+)+", shape)
        parts = re.split("[xX×]" if is_plain else ",", shape)
        return cls(name, tuple(_dimension(part, text) for part in parts), *dtype)

    @classmethod
    def of(cls, name: str, spec: InputSpec, usual: Sizes) -> InputShape:
        dims = (
            Named(d.name, d.low, d.high, usual.get(d.name)) if isinstance(d, Axis) else d
            for d in spec.shape
        )
        return cls(name, tuple(dims), spec.dtype)

    def as_spec(self, like: InputSpec) -> InputSpec:
        def dimension(dim: int | Named) -> int | Axis:
            if isinstance(dim, int):
                return dim
            return (
                dim.low if dim.low == dim.high else Axis(name=dim.name, low=dim.low, high=dim.high)
            )

        return like.model_copy(update={"shape": tuple(map(dimension, self.dims))})

    def __str__(self) -> str:
        def text(dim: int | Named) -> str:
            if isinstance(dim, int):
                return str(dim)
            return f"{dim.name}={dim.low}..{f'{dim.usual}..' if dim.usual else ''}{dim.high or ''}"

        return ":".join(filter(None, (self.name, ",".join(map(text, self.dims)), self.dtype)))

    @property
    def named(self) -> dict[int, Named]:
        return {k: dim for k, dim in enumerate(self.dims) if isinstance(dim, Named)}


def _dimension(part: str, text: str) -> int | Named:
    if re.fullmatch("[0-9]{1,12}", part) and int(part):
        return int(part)
    match = _FREE.fullmatch(part)
    if match and not re.search("x[0-9]+x", match[1]):
        name, low, usual, top = match.groups()
        high = top.lstrip(".") if top else low
        ends = [int(each) for each in (low or 1, usual, high) if each]
        if ends[0] >= 1 and ends == sorted(ends):
            return Named(name, ends[0], int(high) if high else None, int(usual) if usual else None)
    raise UsageError(
        f"in --input {text!r}, {part!r} is not a size, a name, name=size, name=low..high or "
        "name=low..usual..high with 1 <= low <= high; put commas between the axes if any has a name"
    )
