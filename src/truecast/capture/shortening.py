"""Short forms for the sizes that padding and resizing make.

"Same" padding nests a `max` and a `ceil` into the size at every layer, and PyTorch's reasoning
about it takes exponential time. Such a size is a plain staircase, and is rewritten as one.
Any other long expression, such as that of a resize which keeps the aspect, gets its own symbol.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import Tensor

from truecast.capture import markers
from truecast.capture.conditions import SizeExpression

if TYPE_CHECKING:
    from truecast.capture.trace import Trace

_PLAIN = {"Add", "Mul", "FloorDiv", "Symbol"}
_MOST_TERMS = 20
_DENSE = range(1, 1100)
_SPARSE = [int(1.3**power) + offset for power in range(26, 70) for offset in range(8)]


@cache
def _staircase(size: SizeExpression) -> tuple[int, int, int, int] | None:
    """The numbers for which it is `rise * ((n + shift) // run) + base`, if there are any."""
    (axis,) = size.axes
    values = {n: size.at({axis: n}) for n in (*_DENSE, *_SPARSE)}
    steps = [n for n in _DENSE[1:] if values[n] != values[n - 1]]
    if len(steps) < 2 or None in values.values():
        return None
    rise, run = values[steps[-1]] - values[steps[-2]], steps[-1] - steps[-2]
    shift = -steps[-1] % run
    base = values[steps[-1]] - rise * ((steps[-1] + shift) // run)
    fits = all(value == rise * ((n + shift) // run) + base for n, value in values.items())
    return (rise, shift, run, base) if fits else None


def _short(trace: Trace, size: Any) -> Any:
    known = trace.in_axes(size.node.expr) if isinstance(size, torch.SymInt) else None
    if known is None or len(known.axes) != 1 or known.operations <= _PLAIN:
        return size
    if (staircase := _staircase(known)) is None:
        return size
    rise, shift, run, base = staircase
    return rise * ((trace.sizes[known.axes[0]] + shift) // run) + base


def _is_tangled(size: Any) -> bool:
    if not isinstance(size, torch.SymInt) or size.node.hint is None:
        return False
    return sum(1 for _ in sympy.preorder_traversal(size.node.expr)) > _MOST_TERMS


def with_short_sizes(trace: Trace, tensor: Tensor) -> Tensor:
    sizes = list(tensor.shape)
    short = [_short(trace, size) for size in sizes]
    if any(a is not b for a, b in zip(sizes, short, strict=True)):
        tensor = markers.same_values(tensor, short, [])
    tangled = [axis for axis, size in enumerate(short) if _is_tangled(size)]
    if tangled:
        tensor = markers.same_values(tensor, short, tangled)
    for axis in tangled:
        old, new = short[axis], tensor.shape[axis]
        if definition := trace.in_axes(old.node.expr):
            symbol = new.node.expr  # type: ignore[attr-defined]
            trace.symbols[symbol], trace.hints[symbol] = definition.expression, int(old.node.hint)
        torch._check(new >= 1)
    return tensor
