"""Operators that mark loops and choices in a straight-line program.

The program holds one iteration. Its body is all that depends on `loop_index`, and values leave it
only through `loop_final`, `loop_last`, `loop_stack` and `loop_concat`. A target turns the markers
into a real loop. Unlike `torch.while_loop`, they put no rules on closures, aliases or strides.

`choice` holds the results of both sides of a condition, and `chosen` takes one out. What only one
side needs must be computed only on that side.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

SIDE = "__truecast_side__"
"""The variable that a recompiled `if` adds to the user's function."""


def _marker(name: str, schema: str, fake: Callable[..., Tensor]) -> Any:
    torch.library.define(f"truecast::{name}", f"({schema}) -> Tensor")
    torch.library.register_fake(f"truecast::{name}", fake)
    return getattr(torch.ops.truecast, name).default


def _scalar(*_: Any) -> Tensor:
    return torch.empty((), dtype=torch.int64)


def _like(value: Tensor, unknown_axes: Sequence[int] = ()) -> Tensor:
    new_size = torch.library.get_ctx().new_dynamic_size
    return value.new_empty(
        [new_size() if k in unknown_axes else n for k, n in enumerate(value.shape)]
    )


def _stacked(end: Tensor, piece: Tensor, count: int | None, key: str) -> Tensor:
    rows = torch.library.get_ctx().new_dynamic_size() if count is None else count
    return piece.new_empty([rows, *piece.shape])


loop_index = _marker("loop_index", "Tensor trips, str loop", _scalar)
loop_carry = _marker(
    "loop_carry",
    "Tensor index, Tensor initial, int[] varying, str key",
    lambda index, initial, varying, key: _like(initial, varying),
)
loop_end = _marker(
    "loop_end", "Tensor index, Tensor go_on, Tensor[] carried, Tensor[] next", _scalar
)
loop_final = _marker(
    "loop_final",
    "Tensor end, Tensor carried, int[] varying",
    lambda end, carried, varying: _like(carried, varying),
)
loop_last = _marker(
    "loop_last",
    "Tensor end, Tensor value, int[] varying, str key",
    lambda end, value, varying, key: _like(value, varying),
)
loop_stack = _marker("loop_stack", "Tensor end, Tensor piece, SymInt? count, str key", _stacked)
loop_concat = _marker(
    "loop_concat",
    "Tensor end, Tensor piece, Tensor empty, str key",
    lambda end, piece, empty, key: _like(piece, [0]),
)
choice = _marker(
    "choice", "Tensor predicate, Tensor[] if_true, Tensor[] if_false, str fork", _scalar
)
chosen = _marker(
    "chosen",
    "Tensor choice, Tensor like, int[] varying, str position",
    lambda choice, like, varying, position: _like(like, varying),
)
same_values = _marker(
    "same_values",
    "Tensor tensor, SymInt[] sizes, int[] renamed",
    lambda tensor, sizes, renamed: _like(tensor.new_empty(sizes), renamed),
)
"""The tensor itself, with its sizes written another way."""
