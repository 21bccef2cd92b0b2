"""Sorting, order statistics and searching."""

import math
from typing import Any

import torch
from torch import Tensor

from truecast.capture.rewrites.factories import ramp
from truecast.capture.rewrites.sizes import Size, always_equal, is_free
from truecast.targets.onnx.editing import STABLE_SORT_NAME
from truecast.targets.onnx.operators.nan_order import compute_sort_keys
from truecast.targets.onnx.operators.repetition import State, doublings, repeat
from truecast.targets.onnx.operators.scans import places_along, running_maximum
from truecast.targets.onnx.operators.table import aten, lowers, op, translates


def _ascending(x: Tensor, dim: int) -> Tensor:
    return torch.sort(compute_sort_keys(x), dim)[1]


def _pick(x: Tensor, indices: Tensor, dim: int, keepdim: bool) -> State:
    values = x.gather(dim, indices)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _itself(x: Tensor) -> State:
    return x.clone(), places_along(x, 0)


@torch.library.custom_op(f"truecast::{STABLE_SORT_NAME}", mutates_args=())
def _sort_stably(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """An operator of its own, since the exporter names each node after its operator."""
    values, indices = torch.sort(x, stable=True, dim=dim, descending=descending)
    return values.contiguous(), indices.contiguous()


_sort_stably.register_fake(
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64))
)


@translates(getattr(torch.ops.truecast, STABLE_SORT_NAME).default)
def _translate_stable_sort(x: Any, dim: int, descending: bool) -> Any:
    length = op.Gather(op.Shape(x), [dim], axis=0)
    return op.TopK(x, length, axis=dim, largest=descending, sorted=True)


@lowers(aten.sort.stable)
def _stable_sort(x: Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> Any:
    """TopK, which keeps equal values in order."""
    if stable and x.ndim:
        return _sort_stably(x, dim % x.ndim, descending)
    return tuple(torch.sort(x, dim, descending))


@lowers(aten.topk.default)
def _top_of_scalar(x: Tensor, *options: Any) -> Any:
    """A scalar is its own largest value."""
    return _itself(x) if x.ndim == 0 else NotImplemented


@lowers(aten.kthvalue.default)
def _kth_value(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> State:
    """The last of the k smallest."""
    if x.ndim == 0:
        return _itself(x)
    smallest = torch.topk(compute_sort_keys(x), k, dim, largest=False)[1]
    return _pick(x, smallest.index_select(dim, torch.full((1,), k - 1)), dim, keepdim)


@lowers(aten.median.dim, skips_nan=False)
@lowers(aten.nanmedian.dim, skips_nan=True)
def _median(x: Tensor, dim: int, keepdim: bool = False, *, skips_nan: bool) -> State:
    """The middle of the sorted values."""
    if x.ndim == 0:
        return _itself(x)
    numbers = (x == x).sum(dim, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    if not skips_nan:
        middle = torch.where(numbers < x.shape[dim], numbers, middle)
    return _pick(x, _ascending(x, dim).gather(dim, middle), dim, keepdim)


@lowers(aten.median.default, skips_nan=False)
@lowers(aten.nanmedian.default, skips_nan=True)
def _median_of_all(x: Tensor, *, skips_nan: bool) -> Tensor:
    """The middle of the sorted values."""
    flat = x.flatten()
    if not x.is_floating_point():
        return _median(flat, 0, skips_nan=skips_nan)[0]
    # The median of nothing is NaN, and the extra one keeps the gather in range.
    middle = _median(torch.cat([flat, flat.new_full((1,), math.nan)]), 0, skips_nan=True)[0]
    return middle if skips_nan else torch.where(flat.isnan().sum() > 0, math.nan, middle)


@lowers(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> State:
    """The end of the longest run of the sorted values."""
    if x.ndim == 0:
        return _itself(x)
    order, places = _ascending(x, dim), places_along(x, dim)
    ordered = x.gather(dim, order)
    previous = ordered.gather(dim, (places - 1).clamp(min=0))
    run_starts = running_maximum(torch.where(ordered == previous, 0, places), dim)
    longest = (places - run_starts).argmax(dim, keepdim=True)
    return _pick(x, order.gather(dim, longest), dim, keepdim)


@lowers(aten.quantile.default, aten.quantile.scalar, skips_nan=False)
@lowers(aten.nanquantile.default, aten.nanquantile.scalar, skips_nan=True)
def _quantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    skips_nan: bool,
) -> Tensor:
    """An interpolation between two of the sorted values."""
    q = q if isinstance(q, Tensor) else torch.scalar_tensor(q, dtype=x.dtype)
    rows = x.flatten() if dim is None or x.ndim == 0 else x.movedim(dim, -1)
    ordered = rows.gather(-1, _ascending(rows, -1))
    numbers = (rows == rows).sum(-1, keepdim=True)
    ranks = q.flatten().double() * (numbers - 1).clamp(min=0)
    if not skips_nan:
        ranks = torch.where(numbers < rows.shape[-1], numbers, ranks)
    rounding = {"higher": torch.ceil, "nearest": torch.round}.get(interpolation, torch.floor)
    result = ordered.gather(-1, rounding(ranks).long())
    if interpolation in ("linear", "midpoint"):
        weight = (ranks - ranks.floor()).to(x.dtype) if interpolation == "linear" else 0.5
        result = result + weight * (ordered.gather(-1, ranks.ceil().long()) - result)
    reduced = range(x.ndim) if dim is None or x.ndim == 0 else [dim % x.ndim]
    shape = [1 if i in reduced else n for i, n in enumerate(x.shape) if keepdim or i not in reduced]
    return result.movedim(-1, 0).reshape((*q.shape, *shape))


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def search_sorted(
    edges: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search for all values at once."""
    if not isinstance(values, Tensor):
        values = torch.scalar_tensor(values, dtype=torch.result_type(edges, values))
    edges = edges if sorter is None else edges.gather(-1, sorter)
    count, right = edges.shape[-1], right or side == "right"
    queries = values.flatten() if edges.ndim == 1 else values
    # One more edge at the end, so that a finished search still has one to gather.
    padded = torch.cat([edges, edges.new_zeros(*edges.shape[:-1], 1)], -1)

    # It halves as PyTorch does, so the two agree even on edges that are not sorted.
    def halve(_: Tensor, low: Tensor, high: Tensor) -> State:
        middle = (low + high) // 2
        edge = padded.gather(-1, middle)
        is_below = (edge > queries if right else edge >= queries) | (low == high)
        return torch.where(is_below, low, middle + 1), torch.where(is_below, middle, high)

    start = torch.zeros_like(queries, dtype=torch.int64)
    passed, _ = repeat(doublings(count + 1), halve, start, start + count)
    return passed.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@lowers(aten.bucketize.Tensor)
def _bucketize(values: Tensor, edges: Tensor, **options: Any) -> Any:
    """A binary search for all values at once."""
    return search_sorted(edges, values, **options) if is_free(edges.shape) else NotImplemented


@lowers(aten.isin.Tensor_Tensor)
def _is_in(
    values: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Any:
    """A binary search among the sorted members."""
    if not is_free(members.shape) and members.numel() < 10:
        return NotImplemented
    members = members.flatten()
    spurious: Tensor | int = 0
    if members.is_floating_point():  # NaN has no place in the order, so it is sorted as infinity.
        spurious = members.isnan().sum() * (values == math.inf)
        members = torch.where(members.isnan(), math.inf, members)
    ordered = torch.sort(members)[0]
    found = search_sorted(ordered, values, right=True) - search_sorted(ordered, values) > spurious
    return ~found if invert else found


@lowers(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    """Indexing by the mask."""
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, mask.flatten().nonzero()[:, 0])


@lowers(aten.unique_consecutive.default)
def _runs(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """A run starts wherever a value differs from the one before."""
    if x.dtype in (torch.int32, torch.int64) and dim is None:
        return NotImplemented
    items = x.flatten() if dim is None else x.movedim(dim, 0)
    places = torch.arange(items.shape[0])
    differs = items != items.index_select(0, (places - 1).clamp(min=0))
    is_first = (differs[..., None].flatten(1).sum(1) > 0) | (places == 0)
    starts, inverse = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    counts = torch.zeros_like(starts).scatter_add(0, inverse, torch.ones_like(inverse))
    values = items.index_select(0, starts)
    if dim is None:
        return values, inverse.view(x.shape), counts
    return values.movedim(0, dim), inverse, counts


@lowers(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: Size, fill_value: int = -1) -> Tensor:
    """The k-th index is where the running count of non-zeros reaches k."""
    if x.ndim == 0 or always_equal(x.numel(), 0):
        return torch.full((size, x.ndim), fill_value)
    flat = search_sorted((x != 0).flatten().cumsum(0), torch.arange(size) + 1)
    columns = [flat // math.prod(x.shape[i + 1 :]) % x.shape[i] for i in range(x.ndim)]
    return torch.where(flat[:, None] < x.numel(), torch.stack(columns, 1), fill_value)


def _count_in_bins(x: Tensor, bins: Tensor, inside: Tensor, count: Size, weights: Any) -> Tensor:
    amounts = torch.where(inside, 1 if weights is None else weights.flatten(), 0).to(x.dtype)
    return x.new_zeros(count).scatter_add(0, torch.where(inside, bins, 0), amounts)


@lowers(aten.bincount.default)
def _weighted_counts(x: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Any:
    """Each weight is added to its bin."""
    if weights is None:
        return NotImplemented
    weights = weights if weights.dtype == torch.float32 else weights.double()
    bins = torch.zeros_like(torch.bincount(x, minlength=minlength), dtype=weights.dtype)
    return bins.scatter_add(0, x.long(), weights)


@lowers(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Each value is added to its bin, in memory that does not grow with the bins."""
    flat = x.flatten()
    low, high = (torch.scalar_tensor(bound, dtype=x.dtype) for bound in (min, max))
    if min == max and not always_equal(flat.numel(), 0):
        low, high = flat.amin(), flat.amax()
    margin = (low == high).to(x.dtype)
    low, high = low - margin, high + margin
    places = ((flat - low) * bins / (high - low)).long().clamp(max=bins - 1)
    return _count_in_bins(x, places, (flat >= low) & (flat <= high), bins, None)


@lowers(aten.histogram.bins_tensor)
def _histogram(
    x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> State:
    """Each value is added to the bin that a binary search finds."""
    flat, count = x.flatten(), edges.shape[0] - 1
    places = (search_sorted(edges, flat, right=True) - 1).clamp(max=count - 1)
    counts = _count_in_bins(x, places, (flat >= edges[0]) & (flat <= edges[-1]), count, weight)
    return counts / counts.sum() / (edges[1:] - edges[:-1]) if density else counts, edges.clone()


@lowers(aten.histogram.bin_ct)
def _even_histogram(x: Tensor, bins: int = 100, *, range: Any = None, **options: Any) -> State:
    """Each value is added to the bin that a binary search finds."""
    if range is None and not always_equal(x.numel(), 0):
        low, high = x.amin(), x.amax()
    else:
        low, high = (torch.scalar_tensor(bound, dtype=x.dtype) for bound in range or (0, 1))
    margin = (low == high) * 0.5
    edges = ramp(low - margin, high + margin, bins + 1, x.dtype)
    return _histogram(x, edges, **options)
