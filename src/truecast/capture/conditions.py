"""Expressions over the sizes of the free axes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.printers import PythonPrinter

from truecast.checks.sizes import DENSE, LARGEST
from truecast.spec import Sizes

_PAST_A_LANDMARK = 64


def axis_symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


@dataclass(frozen=True)
class SizeExpression:
    """A number or a truth value. Its symbols are named after the axes."""

    expression: sympy.Basic

    @classmethod
    def axis_is(cls, name: str, size: int) -> SizeExpression:
        return cls(sympy.Eq(axis_symbol(name), size))

    @cached_property
    def axes(self) -> Sequence[str]:
        return sorted(symbol.name for symbol in self.expression.free_symbols)

    @cached_property
    def _function(self) -> Callable[..., Any]:
        # Compiled, because a search for one side of a condition asks thousands of times.
        renamed = {axis_symbol(name): axis_symbol(f"_{k}") for k, name in enumerate(self.axes)}
        body = PythonPrinter().doprint(self.expression.xreplace(renamed))
        source = f"lambda {', '.join(map(str, renamed.values()))}: {body}"
        return eval(source, {"math": math, "torch": torch})  # type: ignore[no-any-return]

    def at(self, sizes: Sizes) -> Any:
        """None where it is undefined, as after a division by zero."""
        try:
            return self._function(*[sizes[name] for name in self.axes])
        except ArithmeticError, ValueError:
            return None

    def holds(self, sizes: Sizes) -> bool:
        return bool(self.at(sizes))

    @property
    def says_one(self) -> bool:
        """That a size is 1, which for one that strides have shrunk reads `(n - 1) // 32 == 0`."""
        return isinstance(self.expression, sympy.Eq) and (
            1 in self.expression.args
            or (0 in self.expression.args and not self.operations & {"Mod", "PythonMod"})
        )

    @property
    def is_order(self) -> bool:
        return isinstance(self.expression, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt)

    def ties_axes_at(self, sizes: Sizes) -> bool:
        """Whether it is about an equation of several axes, which these sizes meet."""
        kind = sympy.Eq if self.holds(sizes) else sympy.Ne
        return len(self.axes) > 1 and isinstance(self.expression, kind)

    @property
    def operations(self) -> set[str]:
        parts = sympy.preorder_traversal(self.expression)
        return {type(part).__name__ for part in parts if not part.is_Number}

    def hinges(self, sizes: Sizes) -> set[SizeExpression]:
        """That each `min` and `max` in it goes the way that it does at these sizes."""
        pairs = (
            pair for each in self.expression.atoms(Min, Max) for pair in combinations(each.args, 2)
        )
        orders = (SizeExpression(a <= b) for pair in pairs for a, b in (pair, pair[::-1]))
        return {each for each in orders if each.holds(sizes)}

    def crossings(self, start: Sizes, landmarks: Iterable[int]) -> Iterator[Sizes]:
        """Sizes at which the two sides of a comparison in it meet, however large and rare."""
        tried = sorted({*DENSE, *(each + k for each in landmarks for k in range(_PAST_A_LANDMARK))})
        for comparison in self.expression.atoms(sympy.Rel):
            if not all(isinstance(each, sympy.Expr) for each in comparison.args):  # of two truths
                continue
            gap = SizeExpression(comparison.lhs - comparison.rhs)
            for name in gap.axes:
                others = ({**start, other: n} for other in gap.axes if other != name for n in tried)
                for sizes in (start, *others):
                    yield from gap._zeros_along(name, sizes)

    def _zeros_along(self, name: str, sizes: Sizes) -> list[Sizes]:
        def sign(size: int) -> int:
            value = self.at({**sizes, name: size}) or 0
            return int(value > 0) - int(value < 0)

        if (first := sign(1)) == sign(LARGEST):
            return []
        turn = bisect_left(range(LARGEST), True, 1, key=lambda size: sign(size) != first)
        return [{**sizes, name: size} for size in (turn - 1, turn, turn + 1)]

    @property
    def constants(self) -> set[int]:
        return {abs(int(number)) for number in self.expression.atoms(sympy.Integer)}

    def __str__(self) -> str:
        return str(PythonPrinter().doprint(self.expression))
