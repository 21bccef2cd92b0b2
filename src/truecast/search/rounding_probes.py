"""Probes at sizes for which float32 rounds a size expression differently from float64.

OpenVINO and other exporters' files compute `int(height * (800 / width))` in float32.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.utils._sympy.functions import CeilToInt, FloorToInt, RoundToInt, TruncToInt

from truecast.capture.conditions import SizeExpression
from truecast.capture.probing import Prober
from truecast.capture.program import Path
from truecast.checks.sizes import DENSE, LARGEST, SizeSpace
from truecast.errors import ExportError
from truecast.spec import Array, Axis, Sizes
from truecast.targets.onnx.conditions import lower_condition
from truecast.targets.onnx.scalar_evaluation import SCALAR_FUNCTIONS

_ROUNDINGS = (CeilToInt, FloorToInt, RoundToInt, TruncToInt, sympy.Rel)
_MAX_GROWTH = 4
_MAX_GRID_SIZE = (DENSE[-1] + 1) ** 2
_MAX_CANDIDATE_COUNT = 2000
_PROBES_PER_EXPRESSION = 2  # a runtime that fuses operations may round one of them correctly


class _Evaluator:
    """Stands in for the `Pool` of `lower_condition`, and computes in `dtype`."""

    def __init__(self, dtype: type) -> None:
        self._dtype = dtype

    def constant(self, value: Any, _: Any = None) -> Any:
        return np.asarray(value, self._dtype)

    def apply(self, op_type: str, *inputs: Any, **_: Any) -> Any:
        return self.constant(*inputs) if op_type == "Cast" else SCALAR_FUNCTIONS[op_type](*inputs)


def _find_roundings(path: Path) -> list[SizeExpression]:
    values = (node.meta.get("val") for node in path.program.graph.nodes)
    symbols = (value for value in values if isinstance(value, torch.SymInt | torch.SymBool))
    expressions = {
        *path.tensor_sizes,
        *(decision.condition for decision in path.decisions),
        *(path.in_axes(symbol.node.expr) for symbol in symbols),
    }
    parts = {part for size in expressions if size for part in size.expression.atoms(*_ROUNDINGS)}
    roundings = (SizeExpression(part) for part in parts)
    return sorted(
        (rounding for rounding in roundings if {"ToFloat", "IntTrueDiv"} & rounding.operations),
        key=str,
    )


def _list_nearby_sizes(axis: Axis, example_size: int, max_count: int) -> Array:
    top = min(axis.high or LARGEST, max(DENSE[-1], _MAX_GROWTH * example_size))
    sizes = np.arange(axis.low + -axis.low % axis.multiple, top + 1, axis.multiple)
    return sizes[np.argsort(abs(sizes - example_size), kind="stable")[:max_count]]


def _find_sensitive_sizes(
    rounding: SizeExpression, space: SizeSpace, start: Sizes
) -> Iterator[Sizes]:
    """Yield variants of `start` at which float32 and float64 disagree, the nearest first."""
    max_count = int(_MAX_GRID_SIZE ** (1 / len(rounding.axes)))
    ranges = [
        _list_nearby_sizes(space.axes[name], start[name], max_count) for name in rounding.axes
    ]
    grid: dict[str, Any] = dict(zip(rounding.axes, np.ix_(*ranges), strict=True))
    evaluators: list[Any] = [_Evaluator(np.float32), _Evaluator(np.float64)]
    try:
        with np.errstate(all="ignore"):
            single, double = (
                np.asarray(lower_condition(rounding.expression, evaluator, grid.__getitem__))
                for evaluator in evaluators
            )
    except ExportError, KeyError:  # an operator that conditions or the evaluator do not support
        return
    indices = np.argwhere(np.not_equal(single, double) & np.isfinite(double))
    for index in indices[np.argsort(indices.sum(1), kind="stable")[:_MAX_CANDIDATE_COUNT]]:
        sizes = (int(values[position]) for values, position in zip(ranges, index, strict=True))
        yield {**start, **dict(zip(rounding.axes, sizes, strict=True))}


def probe_size_roundings(prober: Prober, paths: Sequence[Path]) -> None:
    for path in paths:
        for rounding in _find_roundings(path):
            candidates = filter(
                path.takes, _find_sensitive_sizes(rounding, prober.space, path.sizes)
            )
            for _ in range(_PROBES_PER_EXPRESSION):
                if prober.has_time():
                    prober.first(candidates, paths)
