"""Real samples brought to other sizes: joined or cut sequences, resized or tiled images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from truecast.checks.padding import decode_padding_mask
from truecast.checks.values import is_mask, tiled
from truecast.spec import Array, Arrays, Axis, InputSpec, Sizes, batch_axis, sizes_of

_MAX_JOINED_COUNT = 64  # beyond it the joined samples repeat


def _find_axes(spec: InputSpec, name: str) -> list[int]:
    return [i for i, dim in enumerate(spec.shape) if isinstance(dim, Axis) and dim.name == name]


def _interpolate(array: Array, axis: int, size: int) -> Array:
    """Resize one axis: linearly, or by the nearest value for masks and integers."""
    length = array.shape[axis]
    centers = np.clip((np.arange(size) + 0.5) * length / size - 0.5, 0, length - 1)
    if array.dtype.kind != "f" or not np.isfinite(array).all() or is_mask(array):
        return np.asarray(array.take(centers.round().astype(int), axis))
    lower = centers.astype(int)
    weights = (centers - lower).astype(array.dtype).reshape(-1, *[1] * (array.ndim - axis - 1))
    before, after = array.take(lower, axis), array.take(np.minimum(lower + 1, length - 1), axis)
    return np.asarray(before + weights * (after - before))


@dataclass(frozen=True)
class Resampler:
    specs: Sequence[InputSpec]
    sources: Sequence[Arrays]

    def generate_inputs(self, sizes: Sizes) -> Iterator[list[Array]]:
        """Yield inputs at `sizes`, each from other sources. Axes not named keep their size."""
        sources, batch = cycle(self.sources), batch_axis(self.specs)
        names = sorted(sizes, key=lambda name: bool(batch and name == batch.name))
        for interpolates in cycle((True, False)):
            arrays = self._resample(sources, {name: sizes[name] for name in names}, interpolates)
            yield [np.array(array, order="C", copy=None) for array in arrays]

    def _get_sizes(self, arrays: Arrays) -> dict[str, int]:
        return sizes_of(self.specs, [array.shape for array in arrays])

    def _resample(self, sources: Iterator[Arrays], sizes: Sizes, interpolates: bool) -> list[Array]:
        if not sizes:
            return list(next(sources))
        *inner_names, name = sizes
        inner_sizes = {inner_name: sizes[inner_name] for inner_name in inner_names}
        arrays = self._resample(sources, inner_sizes, interpolates)
        own_sizes, size = self._get_sizes(arrays), sizes[name]
        if own_sizes[name] == size:
            return arrays
        axes = [_find_axes(spec, name) for spec in self.specs]
        is_spatial = any(
            indices and indices[0] > 0 and len(spec.shape) >= 4
            for spec, indices in zip(self.specs, axes, strict=True)
        )
        if is_spatial and interpolates and all(len(indices) < 2 for indices in axes):
            pairs = zip(arrays, axes, strict=True)
            resized = [_interpolate(a, indices[0], size) if indices else a for a, indices in pairs]
        elif is_spatial or any(len(indices) > 1 for indices in axes):
            resized = self._tile(arrays, own_sizes | {name: size})
        else:
            parts = [self._strip_padding(arrays, name)]
            length = self._get_sizes(parts[0])[name]
            other_sizes = {key: value for key, value in own_sizes.items() if key != name}
            while length < size and len(parts) < _MAX_JOINED_COUNT:
                part = self._resample(sources, other_sizes, interpolates)
                parts.append(self._strip_padding(part, name))
                length += max(self._get_sizes(parts[-1])[name] - 2 * self._is_text(name), 0)
            resized = self._join(parts, name, own_sizes | {name: size})
        return self._rescale_integers(resized, name, own_sizes[name], size)

    def _tile(self, arrays: Arrays, sizes: Sizes) -> list[Array]:
        pairs = zip(self.specs, arrays, strict=True)
        return [tiled(array, spec.shape_at(sizes)) for spec, array in pairs]

    def _is_text(self, name: str) -> bool:
        spec = self.specs[0]
        return "int" in spec.dtype and len(spec.shape) == 2 and _find_axes(spec, name) == [1]

    def _strip_padding(self, arrays: Arrays, name: str) -> Arrays:
        for mask_spec, values in zip(self.specs, arrays, strict=True):
            is_row = values.ndim == 2 and len(values) == 1 and _find_axes(mask_spec, name) == [1]
            valid = decode_padding_mask(mask_spec, values) if is_row else None
            if valid is not None and valid.any():
                return [
                    array.compress(valid[0], axes[0]) if (axes := _find_axes(spec, name)) else array
                    for spec, array in zip(self.specs, arrays, strict=True)
                ]
        return arrays

    def _join(self, parts: Sequence[Arrays], name: str, sizes: Sizes) -> list[Array]:
        """Concatenate `parts` along `name`. Text keeps one start token and one end token."""
        lengths = np.array([self._get_sizes(part)[name] for part in parts])
        ends, size = lengths.cumsum(), sizes[name]
        indices = np.resize(np.arange(ends[-1]), size)
        inner = np.setdiff1d(np.arange(ends[-1]), [ends - lengths, ends - 1])
        if self._is_text(name) and inner.size:
            indices = np.r_[0, np.resize(inner, max(size - 2, 0)), ends[-1] - 1][:size]
        return [
            np.concatenate(column, axes[0]).take(indices, axes[0])
            if (axes := _find_axes(spec, name))
            else column[0]
            for spec, column in zip(self.specs, zip(*parts, strict=True), strict=True)
        ]

    def _rescale_integers(
        self, arrays: list[Array], name: str, old_size: int, size: int
    ) -> list[Array]:
        """Keep the lengths and the indices that refer to the axis `name` in step with its size."""
        source_sizes = [self._get_sizes(source)[name] for source in self.sources]
        for index, spec in enumerate(self.specs):
            if not spec.dtype.startswith("int") or _find_axes(spec, name):
                continue
            maxima = [source[index].max(initial=0) for source in self.sources]
            margin = np.subtract(source_sizes, maxima).min()
            if len(spec.shape) <= 1 and (
                margin == 0 or (margin > 0 and "len" in spec.name.lower())
            ):
                arrays[index] = np.asarray(np.ceil(arrays[index] * size / old_size), spec.dtype)
            elif margin == 1:
                arrays[index] = np.asarray(arrays[index] % size)
        return arrays
