"""Extremes and sorts of values that may be NaN, whose order ONNX leaves to the runtime."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from truecast.targets.onnx.operators.table import aten, lowers

_NAN_OPERATORS = re.compile(r"aten\.(isnan|isfinite|nan)")
_LAYER_OPERATORS = re.compile(r"truecast|conv|mm\.|linear\.|matmul|einsum|attention")
_ORDER_OPERATORS = re.compile(r"aten\.((arg|a)?(max|min|sort)|aminmax|msort|topk)\.")


def may_order_nan(program: torch.export.ExportedProgram) -> bool:
    """Return whether `program` tests for NaN, or orders input values that no layer has mixed."""
    input_names = set(program.graph_signature.user_inputs)
    unmixed = set()
    for node in program.graph.nodes:
        target, value = str(node.target), node.meta.get("val")
        if node.name in input_names:
            if isinstance(value, Tensor) and value.is_floating_point():
                unmixed.add(node)
        elif _NAN_OPERATORS.match(target):
            return True
        elif unmixed.intersection(node.all_input_nodes) and not _LAYER_OPERATORS.search(target):
            if _ORDER_OPERATORS.match(target):
                return True
            unmixed.add(node)
    return False


def compute_sort_keys(x: Tensor) -> Tensor:
    """TopK leaves the position of NaN open, and PyTorch sorts it last."""
    if not x.is_floating_point():
        return x
    return torch.where(x.isnan(), math.inf, x.clamp(max=torch.finfo(x.dtype).max))


def _can_hold_nan(x: Tensor) -> bool:
    return x.is_floating_point() and x.ndim > 0


def _lower_extreme(x: Tensor, *args: Any, operator: Any, flag_operator: Any, **kwargs: Any) -> Any:
    """The extreme of values that include NaN is the first NaN."""
    if not _can_hold_nan(x):
        return NotImplemented
    result, flags = operator(x, *args, **kwargs), flag_operator(x.isnan().float(), *args, **kwargs)
    if isinstance(result, Tensor):
        return torch.where(flags > 0, math.nan, result)
    has_nan = flags[0] > 0
    return torch.where(has_nan, math.nan, result[0]), torch.where(has_nan, flags[1], result[1])


def _lower_extreme_index(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, operator: Any
) -> Any:
    """The extreme of values that include NaN is the first NaN."""
    if not _can_hold_nan(x):
        return NotImplemented
    flags = x.isnan().float()
    has_nan = flags.amax(list(range(x.ndim)) if dim is None else [dim], keepdim) > 0
    return torch.where(has_nan, flags.argmax(dim, keepdim), operator(x, dim, keepdim))


def _lower_sort(x: Tensor, *args: Any, operator: Any, dim_index: int, **kwargs: Any) -> Any:
    """NaN is sorted as the largest value."""
    if not _can_hold_nan(x):
        return NotImplemented
    indices = operator(compute_sort_keys(x), *args, **kwargs)[1]
    dim = args[dim_index] if dim_index < len(args) else kwargs.get("dim", -1)
    return x.gather(dim, indices), indices


for _maximum, _minimum in (
    (aten.amax.default, aten.amin.default),
    (aten.max.default, aten.min.default),
    (aten.max.dim, aten.min.dim),
):
    for _operator in (_maximum, _minimum):
        lowers(_operator, for_nan=True, operator=_operator, flag_operator=_maximum)(_lower_extreme)
for _operator in (aten.argmax.default, aten.argmin.default):
    lowers(_operator, for_nan=True, operator=_operator)(_lower_extreme_index)
for _operator, _index in ((aten.sort.default, 0), (aten.sort.stable, 0), (aten.topk.default, 1)):
    lowers(_operator, for_nan=True, operator=_operator, dim_index=_index)(_lower_sort)
