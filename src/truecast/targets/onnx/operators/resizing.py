"""The resizes that ONNX's Resize lacks, or rounds differently from PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truecast.capture.rewrites.resizing import resize, scaled_sizes
from truecast.capture.rewrites.sizes import Size, always_equal, is_free
from truecast.targets.onnx.operators.table import aten, lowers

_FILTERS = {
    aten.upsample_linear1d: ("linear", False),
    aten.upsample_bilinear2d: ("linear", False),
    aten.upsample_trilinear3d: ("linear", False),
    aten.upsample_bicubic2d: ("cubic", False),
    aten._upsample_bilinear2d_aa: ("linear", True),
    aten._upsample_bicubic2d_aa: ("cubic", True),
    aten._upsample_lanczos2d_aa: ("lanczos", True),
}
_NEAREST = {
    getattr(aten, f"{name}{rank}d"): mode
    for name, mode in (
        ("upsample_nearest", "nearest"),
        ("_upsample_nearest_exact", "nearest-exact"),
    )
    for rank in (1, 2, 3)
}


def _geometry(
    x: Tensor, sizes: Sequence[Size] | None, factors: Sequence[Any]
) -> tuple[Sequence[Size], Sequence[Any]]:
    """The `vec` overloads pass one list of factors, and the others a factor for each axis."""
    if factors and isinstance(factors[0], Sequence):
        factors = factors[0]
    factors = [*factors, *[None] * (x.ndim - 2 - len(factors))]
    return scaled_sizes(x, factors) if sizes is None else sizes, factors


def _is_exact(factor: float, is_by_factor: bool) -> bool:
    """Whether Resize takes this factor as PyTorch does.

    It holds a factor as a float32. Given sizes it goes by their ratio, which a whole factor equals.
    """
    parts = 1 if not is_by_factor else 64 if factor < 1 else 2
    return float(factor * parts).is_integer()


def _filtered(
    x: Tensor, sizes: Any, align_corners: bool, *scales: Any, mode: str, antialias: bool
) -> Any:
    """PyTorch's filter weights are computed from the sizes."""
    factors = _geometry(x, sizes, scales)[1]
    if not antialias and all(f is None or _is_exact(f, sizes is None) for f in factors):
        return NotImplemented
    return _weighted(x, sizes, align_corners, *scales, mode=mode, antialias=antialias)


def _weighted(
    x: Tensor, sizes: Any, align_corners: bool, *scales: Any, mode: str, antialias: bool
) -> Any:
    """Each source position is rounded as in PyTorch, which Resize's own is not."""
    sizes, factors = _geometry(x, sizes, scales)
    if not x.is_floating_point():
        resized = resize(x.float(), sizes, factors, mode, align_corners, antialias)
        return resized.round().clamp(0, torch.iinfo(x.dtype).max).to(x.dtype)
    return resize(x, sizes, factors, mode, align_corners, antialias)


def _nearest(x: Tensor, sizes: Any, *scales: Any, mode: str) -> Any:
    """Each source pixel is chosen with PyTorch's rounding."""
    is_by_factor = sizes is None
    sizes, factors = _geometry(x, sizes, scales)
    by_powers_of_two = is_by_factor and all(math.frexp(factor)[0] == 0.5 for factor in factors)
    if mode == "nearest" and (
        by_powers_of_two or all(map(_rounds_alike, x.shape[2:], sizes, factors, strict=True))
    ):
        return NotImplemented
    return resize(x, sizes, factors, mode)


def _rounds_alike(length: Size, count: Size, factor: float | None) -> bool:
    """PyTorch multiplies by the step and runtimes divide by the scale, each in float32."""
    if factor is not None and not float(factor).is_integer():
        return False
    if is_free(length, count):
        whole = (k for k in range(1, 33) if always_equal(count, k * length))
        length, count = 4096, 4096 * int(factor or next(whole, 0))
    if count == 0:
        return False
    index, scale = np.arange(count, dtype=np.float32), np.float32(count / length)
    exact = np.arange(count) * length // count
    products, quotients = index * np.float32(length / count), index / scale
    return all(np.array_equal(np.floor(source), exact) for source in (products, quotients))


for _packet, (_mode, _antialias) in _FILTERS.items():
    _overloads = _packet.default, _packet.vec
    lowers(*_overloads, mode=_mode, antialias=_antialias)(_filtered)
    lowers(*_overloads, only_if_precise=True, mode=_mode, antialias=_antialias)(_weighted)
for _packet, _mode in _NEAREST.items():
    lowers(_packet.default, _packet.vec, mode=_mode)(_nearest)
