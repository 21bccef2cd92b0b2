"""What a file holds, in the same terms for every runtime."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from truecast.spec import Axis, InputSpec, OutputSpec, Record

_NARROW = re.compile("u?int[1-8]|float[4-8]e.*|nf4")
_SMALLEST_WEIGHT = 16  # below this it is a shape, an index or a scale


class Description(Record):
    """None is what the format does not show."""

    runtime: str
    inputs: list[InputSpec]
    outputs: list[OutputSpec]
    size_bytes: int
    """With the files beside it that it needs."""
    opset: int | None = None
    operators: dict[str, int] = {}
    custom_nodes: dict[str, int] = {}
    weight_types: dict[str, int] = {}
    """How many values it stores in each."""
    parameters: int | None = None
    quantized_share: float | None = None
    """Of those, in 8 bits or fewer."""
    multiply_adds: int | None = None
    """In convolutions, matrix products and attention, at `counted_at`."""
    counted_at: dict[str, int] = {}

    @property
    def is_lossy(self) -> bool:
        narrow = any("16" in name or _NARROW.fullmatch(name) for name in self.weight_types)
        return narrow or any("Quant" in name for name in self.operators)


def weight_figures(weights: Iterable[tuple[str, Sequence[int]]]) -> dict[str, Any]:
    counts: dict[str, int] = {}
    for dtype, shape in weights:
        is_index = dtype in ("int32", "int64", "bool") or (dtype != "float32" and not shape)
        if (size := math.prod(shape)) >= (_SMALLEST_WEIGHT if is_index else 2):
            counts[dtype] = counts.get(dtype, 0) + size
    total = sum(counts.values())
    narrow = sum(count for name, count in counts.items() if _NARROW.fullmatch(name))
    return {"weight_types": counts, "parameters": total, "quantized_share": narrow / (total or 1)}


def input_spec(name: str, dtype: str, dims: Sequence[int | str | None]) -> InputSpec:
    """Free axes without a name are taken to be equal across inputs, place by place."""

    def axis(place: int, label: str | None) -> Axis:
        label = re.sub(r"\W+", "_", label or "").strip("_")
        return Axis(name=label if label.isidentifier() else f"axis{place}" if place else "batch")

    shape = (
        dim if isinstance(dim, int) and dim >= 0 else axis(k, dim if isinstance(dim, str) else None)
        for k, dim in enumerate(dims)
    )
    return InputSpec(name=name, dtype=dtype, shape=tuple(shape))
