"""The weights that turn a draft into a file: for each layer, floats or integers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file, save_file

from truecast.spec import Array

DRAFT_DOMAIN = "truecast.draft"
"""Of the nodes in a draft that each runtime writes in its own way."""


@dataclass(frozen=True)
class Weights:
    """In int8 the input is rounded to `origin + step * (q - zero_point)`, for `q` from 0 to 255,
    and the result is `scale * weight(q - zero_point) + bias`."""

    weight: Array
    bias: Array
    scale: Array | None = None
    step: Array | None = None
    origin: Array | None = None
    zero_point: Array | None = None
    is_shared: Array | None = None
    """The step is one for all channels, and whatever else reads the input gets it rounded too."""
    output_limit: Array | None = None
    """The result is rounded to 8 bits between this and its negative."""


def save_plan(plan: Mapping[str, Weights], path: Path) -> Path:
    arrays = {
        f"{key}.{name}": array
        for key, weights in plan.items()
        for name, array in vars(weights).items()
        if array is not None
    }
    save_file({name: a if a.flags.c_contiguous else a.copy() for name, a in arrays.items()}, path)
    return path


def load_plan(path: Path) -> dict[str, Weights]:
    found: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, array in load_file(path).items():
        key, field = name.split(".")
        found[key][field] = array
    return {key: Weights(**fields) for key, fields in found.items()}
