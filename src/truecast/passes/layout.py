"""Where a tensor's elements are after permutes, reshapes and slices, for every size at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from truecast.passes.network import arguments, aten, only_user, shape

RESHAPES = {
    aten.reshape.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
}
MOVES = {*RESHAPES, aten.permute.default}
PARTS = {aten.select.int, aten.narrow.default}


class Run(NamedTuple):
    """Evenly spaced elements of the source, were it contiguous."""

    size: Any
    stride: Any


def _sizes(node: Node) -> list[Any]:
    return [n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n) for n in shape(node)]


def _quotient(a: Any, b: Any) -> Any:
    """None unless `b` divides `a` at every size."""
    ratio = a / b
    if not (ratio.is_number or ratio.is_integer):
        ratio = sympy.cancel(ratio)
    return ratio if ratio.is_integer else None


def _joined(runs: list[Run]) -> list[Run]:
    result: list[Run] = []
    for run in (each for each in runs if each.size != 1):
        if result and _quotient(result[-1].stride, run.size * run.stride) == 1:
            run = Run(result.pop().size * run.size, run.stride)
        result.append(run)
    return result


@dataclass(frozen=True)
class Layout:
    """Each axis is a list of runs, outermost first. An axis of size 1 has none."""

    axes: list[list[Run]]
    offset: Any = 0

    @classmethod
    def of(cls, source: Node) -> Layout:
        sizes = _sizes(source)
        one = sympy.Integer(1)
        strides = [math.prod(sizes[k + 1 :], start=one) for k in range(len(sizes))]
        return cls([_joined([Run(*each)]) for each in zip(sizes, strides, strict=True)])

    def after(self, node: Node) -> Layout | None:
        """None if the node does something else, or mixes up the runs."""
        if node.target is aten.permute.default:
            return Layout([self.axes[k] for k in node.args[1]], self.offset)  # type: ignore[index, union-attr]
        if node.target in RESHAPES:
            return self._reshaped(_sizes(node))
        return self._part(arguments(node)) if node.target in PARTS else None

    def _reshaped(self, sizes: list[Any]) -> Layout | None:
        waiting = _joined([run for axis in self.axes for run in axis])
        axes: list[list[Run]] = [[] for _ in sizes]
        for axis, left in zip(axes, sizes, strict=True):
            while left != 1:
                if not waiting or left == 0:
                    return None
                run = waiting.pop(0)
                if (inner := _quotient(run.size, left)) is not None:
                    waiting[:0] = _joined([Run(inner, run.stride)])
                    run = Run(left, run.stride * inner)
                if (left := _quotient(left, run.size)) is None:
                    return None
                axis.append(run)
        return None if waiting else Layout(axes, self.offset)

    def _part(self, given: dict[str, Any]) -> Layout | None:
        axes, dim = list(self.axes), given["dim"] % len(self.axes)
        start, length = given.get("index", given.get("start")), given.get("length", 1)
        if len(axes[dim]) != 1 or not (type(start) is type(length) is int and start >= 0):
            return None
        stride = axes[dim][0].stride
        if "length" in given:
            axes[dim] = _joined([Run(sympy.Integer(length), stride)])
        else:
            del axes[dim]
        return Layout(axes, self.offset + start * stride)

    def find(self, axis: list[Run]) -> int | None:
        """Where an axis of the source is now, if it is whole and by itself."""
        for position, runs in enumerate(self.axes):
            if len(runs) == len(axis) == 1 and all(
                _quotient(a, b) == 1 for a, b in zip(runs[0], axis[0], strict=True)
            ):
                return position
        return None

    def is_in_order_of(self, other: Layout) -> bool:
        """Whether one is a reshape of the other."""
        mine, theirs = (_joined([r for axis in each.axes for r in axis]) for each in (self, other))
        pairs = (zip(a, b, strict=True) for a, b in zip(mine, theirs, strict=False))
        is_same = all(_quotient(a, b) == 1 for pair in pairs for a, b in pair)
        return is_same and len(mine) == len(theirs) and self.offset == other.offset


def downstream(node: Node, axis: int) -> Iterator[tuple[Node, int]]:
    """The node, and each move of it while it has one user, with the place of this axis there."""
    start = Layout.of(node)
    layout: Layout | None = start
    yield node, axis % len(start.axes)
    while layout and (user := only_user(node)) and user.target in MOVES:
        node, layout = user, layout.after(user)
        if layout and (position := layout.find(start.axes[axis])) is not None:
            yield node, position


def origins(node: Node, through: set[Any]) -> Iterator[tuple[Node, Layout, int]]:
    """Each tensor that this is a view of, the farthest first, its layout of it and the steps."""
    chain = [node]
    while chain[0].target in through:
        chain.insert(0, chain[0].args[0])  # type: ignore[arg-type]
    for position, source in enumerate(chain[:-1]):
        layout: Layout | None = Layout.of(source)
        for step in chain[position + 1 :]:
            layout = layout and layout.after(step)
        if layout:
            yield source, layout, len(chain) - position - 1
