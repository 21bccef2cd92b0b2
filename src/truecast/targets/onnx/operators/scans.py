"""Running maxima, products and sums of exponentials, in log2(n) passes over the axis."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truecast.capture.rewrites.sizes import along
from truecast.targets.onnx.operators.repetition import State, doublings, power_of_two, repeat
from truecast.targets.onnx.operators.table import aten, lowers


def scan(combine: Callable[[State, State], State], dim: int, *state: Tensor) -> State:
    """The running result of an associative `combine(earlier, later)` along `dim`."""
    if state[0].ndim == 0:
        return tuple(tensor.clone() for tensor in state)
    if dim % state[0].ndim == state[0].ndim - 1 >= 2:  # Rows are gathered faster than values.
        return tuple(tensor.mT for tensor in scan(combine, -2, *(tensor.mT for tensor in state)))
    length, rank = state[0].shape[dim], state[0].ndim

    def step(index: Tensor, *later: Tensor) -> State:
        sources = torch.arange(length) - power_of_two(index)
        earlier = tuple(tensor.index_select(dim, sources.clamp(min=0)) for tensor in later)
        exists = along(sources >= 0, dim, rank)
        pairs = zip(combine(earlier, later), later, strict=True)
        return tuple(torch.where(exists, new, old) for new, old in pairs)

    return repeat(doublings(length), step, *state)


def places_along(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`."""
    if x.ndim == 0:
        return torch.zeros((), dtype=torch.int64)
    return along(torch.arange(x.shape[dim]), dim, x.ndim).expand(x.shape)


def running_maximum(x: Tensor, dim: int) -> Tensor:
    return scan(lambda earlier, later: (torch.maximum(earlier[0], later[0]),), dim, x)[0]


@lowers(aten.cummax.default, extreme=torch.maximum)
@lowers(aten.cummin.default, extreme=torch.minimum)
def _running_extreme(x: Tensor, dim: int, *, extreme: Callable[..., Tensor]) -> State:
    """A scan that doubles its reach with each pass."""
    (values,) = scan(lambda earlier, later: (extreme(earlier[0], later[0]),), dim, x)
    # A scan of its own, so that a model that reads only the values does not pay for it.
    records = torch.where((x == values) | (x != x), places_along(x, dim), 0)
    return values, running_maximum(records, dim)


@lowers(aten.cumprod.default)
def _running_product(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """A scan that doubles its reach with each pass."""
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    return scan(lambda earlier, later: (earlier[0] * later[0],), dim, x)[0]


@lowers(aten.logcumsumexp.default)
def _running_log_sum(x: Tensor, dim: int) -> Tensor:
    """A scan of pairwise log-sums, which cannot underflow."""
    return scan(lambda earlier, later: (log_add_exp(earlier[0], later[0]),), dim, x)[0]


@lowers(aten.logaddexp.default)
@lowers(aten.logaddexp2.default, base=2.0)
def log_add_exp(left: Tensor, right: Tensor, *, base: float = math.e) -> Any:
    """The larger term is taken out first, so that nothing overflows."""
    gap = torch.where(left == right, 0, (left - right).abs()) * math.log(base)
    return torch.maximum(left, right) + torch.log1p(torch.exp(-gap)) / math.log(base)
