"""Values for probes, made from the example's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.random import Generator

from truecast.checks.exact import ordinary
from truecast.spec import Array, Arrays, InputSpec, Sizes, sizes_of

Shape = tuple[int, ...]

SYNTHETIC = "synthetic values"
_SYNTHETIC_STREAM = 0x5EED  # the example may itself come from `default_rng(seed)`
_MIN_REVEALING_MASK_SIZE = 4
_MAX_DIMENSION_COUNT = 4


@dataclass(frozen=True)
class Style:
    """A range of values, as a change to typical ones. It leaves other kinds of input alone."""

    name: str
    floats: Callable[[Array, Generator], Array] | None = None
    masks: Callable[[Array, Generator], Array] | None = None
    integers: Callable[[Array, Generator], Array] | None = None


def _scaled(factor: float) -> Style:
    return Style(f"values × {factor:g}", floats=lambda x, _: x * factor)


def _shifted(offset: float) -> Style:
    return Style(f"values {offset:+g}", floats=lambda x, _: x + offset)


def _padded(mask: Array, rng: Generator) -> Array:
    """Each row keeps its first value for a while, then has the other one."""
    if not mask.ndim:
        return np.logical_not(mask)
    length = mask.shape[-1]
    kept = rng.integers(1, max(length, 2), (*mask.shape[:-1], 1))
    return np.asarray((np.arange(length) >= kept) ^ mask[..., :1].astype(bool))


def _row_masked(mask: Array, rng: Generator) -> Array:
    masked = np.array(_padded(mask, rng))
    if mask.ndim:
        masked[-1] = np.logical_not(mask.flat[0])
    return masked


def _one_sample_changed(x: Array, factor: float) -> Array:
    changed = x.copy()
    if x.ndim:
        changed[-1] *= factor
    return changed


def _spiked(value: float) -> Style:
    def spike(x: Array, rng: Generator) -> Array:
        changed = x.copy()
        changed.flat[rng.integers(x.size)] = value
        return changed

    return Style(f"one value of {value:g}", floats=spike)


def _integers_below(limit: int) -> Style:
    return Style(f"integers below {limit}", integers=lambda x, rng: rng.integers(0, limit, x.shape))


TYPICAL = Style("typical values")
STYLES = (
    TYPICAL,
    Style("values in 0..255", floats=lambda x, rng: rng.uniform(0, 255, x.shape)),
    Style("values in 0..1", floats=lambda x, rng: rng.uniform(0, 1, x.shape)),
    Style("wide values", floats=lambda x, rng: rng.normal(0, 4 * max(x.std(), 0.5), x.shape)),
    _scaled(0.01),
    Style("ties and exact zeros", floats=lambda x, rng: rng.integers(-1, 3, x.shape)),
    Style("zeros", floats=lambda x, _: np.zeros_like(x)),
    Style("padded rows", masks=_padded),
    Style("a fully masked row", masks=_row_masked),
    Style("scattered masks", masks=lambda x, rng: rng.random(x.shape) < 0.5),
    _integers_below(2),
    _integers_below(100),
)
FURTHER_STYLES = (
    *(_scaled(factor) for factor in (-1, 0.3, 0.1, 3, 10, 30, 1e-4, 1e3, 1e5)),
    *(_shifted(offset) for offset in (1, -1, 3, -3, 30, -30, 1e3, -1e3)),
    Style("one sample of zeros", floats=lambda x, _: _one_sample_changed(x, 0)),
    Style("one sample × 100", floats=lambda x, _: _one_sample_changed(x, 100)),
    Style("one constant", floats=lambda x, _: np.ones_like(x), integers=lambda x, _: x * 0),
    *(Style(f"masks of {on}", masks=lambda x, _, on=on: x * 0 + on) for on in (0, 1)),  # type: ignore[misc]
    _integers_below(10),
    _integers_below(1000),
    *(_spiked(value) for value in (1e4, -1e4)),
)
"""Tried only while a side of a branch has not been reached, or an output has never changed."""
NON_FINITE_STYLES = (_spiked(np.nan), _spiked(np.inf))


def is_mask(example: Array) -> bool:
    if example.dtype.kind == "f":  # all ones or all zeros is just a lazy example
        return example.size > 2 and np.array_equal(np.unique(example), (0, 1))
    return bool(np.isin(example, (0, 1)).all())


def tiled(example: Array, shape: Shape) -> Array:
    if not example.size or not shape:
        return np.resize(example, shape)
    positions = (np.arange(n) % m for n, m in zip(shape, example.shape, strict=True))
    return np.asarray(example[np.ix_(*positions)])


def _typical_floats(example: Array, shape: Shape, rng: Generator) -> Array:
    finite = example[np.isfinite(example)]
    if not finite.size or not finite.any():
        return rng.standard_normal(shape)
    if finite.min() == finite.max():
        return float(finite.max()) * rng.uniform(0.25, 1.25, shape)
    drawn = rng.choice(finite, shape) + 0.1 * finite.std() * rng.standard_normal(shape)
    beyond = (drawn < finite.min()) | (drawn > finite.max())
    drawn = np.where(beyond, rng.uniform(finite.min(), finite.max(), shape), drawn)
    repeated = tiled(example, shape)
    return np.where(np.isfinite(repeated), drawn, repeated)  # keeps the -inf of an additive mask


def _typical_integers(
    example: Array,
    shape: Shape,
    resized: Sequence[tuple[int, int]],
    rng: Generator,
    bounds: tuple[int, int] | None = None,
) -> list[Array]:
    """Integers often describe a free axis, so each reading that fits the example is offered.

    Values are drawn within `bounds`, by default the example's minimum and maximum.
    """
    low, high = int(example.min()), int(example.max())
    draw_low, draw_high = bounds or (low, high)
    readings: list[Array] = []
    for before, now in resized:
        if example.ndim == 1 and shape[0] and example.sum() == before:  # sizes of groups
            spare = max(now - shape[0], 0)
            readings.append(1 + rng.multinomial(spare, np.full(shape[0], 1 / shape[0])))
        if example.ndim <= 1 and low > 0 and high <= before:  # lengths
            lengths = np.sort(rng.integers(1, now + 1, shape), axis=None)[::-1].reshape(shape)
            readings += [rng.permutation(lengths.ravel()).reshape(shape), lengths]
            readings.append(np.where(lengths == lengths.max(), now, lengths))
    readings.append(rng.integers(draw_low, draw_high, shape, example.dtype, endpoint=True))
    readings += [
        rng.integers(0, now, shape) for before, now in resized if 0 <= low <= high < before
    ]
    if example.ndim == 1 and (np.diff(example) >= 0).all():  # offsets, or sorted group numbers
        for before, now in resized:
            if high <= before:
                top = now if high == before else now - 1
                readings.append(np.linspace(draw_low, top, shape[0]).round())
    return readings


def _generate_synthetic_floats(example: Array, shape: Shape, rng: Generator) -> list[Array]:
    """Return random values, then sorted, normalized and constant ones, for a model with rules."""
    inliers = example[ordinary(example)].astype(np.float64)
    scale = 4.0 ** np.floor(np.log2(np.abs(inliers).max(initial=0) or 1) / 2)
    low = -scale if inliers.min(initial=0) < 0 else 0
    high = 0 if low and inliers.max() <= 0 else scale
    unit = rng.uniform(0, 1, shape or (1,))
    variants = (
        low + (high - low) * unit,
        scale * np.sort(unit),
        unit / unit.sum(-1, keepdims=True),
        rng.integers(0, 2, unit.shape),
        np.ones_like(unit),
    )
    return [values.reshape(shape) for values in variants]


def _generate_synthetic_integers(
    example: Array, shape: Shape, resized: Sequence[tuple[int, int]], rng: Generator
) -> list[Array]:
    constants = [np.ones(shape), np.zeros(shape)]
    if is_mask(example):
        mask = np.asarray(rng.random(shape) < 0.5)
        if shape:
            mask[..., :1] = True  # attention over a fully masked row is NaN
        return [mask, *constants]
    # Below the example's maximum, so valid as indices wherever the example is.
    high = max(2 ** (int(example.max()).bit_length() - 1) - 1, 1) if example.max() > 0 else 1
    bounds = int(example.min() > 0), high
    return [*_typical_integers(example, shape, resized, rng, bounds), *constants]


def _is_copy(values: Array, example: Array) -> bool:
    """Return whether `values` equal the example by chance. A constant mask reveals nothing."""
    if is_mask(example) and (example.size < _MIN_REVEALING_MASK_SIZE or example.std() == 0):
        return False
    return bool(example.any()) and np.array_equal(values, tiled(example, values.shape))


class ValueMaker:
    """Makes inputs of any size that resemble the example, or depart from it in a given style."""

    def __init__(self, specs: Sequence[InputSpec], example: Arrays, seed: int) -> None:
        self._specs = specs
        self._example = example
        self._example_sizes = sizes_of(specs, [each.shape for each in example])
        self._rng = np.random.default_rng(seed)
        self._synthetic_rng = np.random.default_rng([seed, _SYNTHETIC_STREAM])

    def applies(self, style: Style) -> bool:
        return style is TYPICAL or any(self._change(style, each) for each in self._example)

    def attempts(self, sizes: Sizes, style: Style) -> Iterator[list[Array]]:
        """Inputs to try in turn, for the model may demand something of its values."""
        resized = [(before, sizes[name]) for name, before in self._example_sizes.items()]
        choices = [
            self._readings(example, spec.shape_at(sizes), resized)
            for spec, example in zip(self._specs, self._example, strict=True)
        ]
        for attempt in range(max(map(len, choices))):
            yield [
                self._styled(readings[min(attempt, len(readings) - 1)], example, style)
                for readings, example in zip(choices, self._example, strict=True)
            ]

    def generate_synthetic_inputs(self, sizes: Sizes) -> Iterator[list[Array]]:
        """Yield inputs to try in turn, which may be published.

        Of the example they reveal only each input's sign, order of magnitude and role.
        """
        dimensions = sorted({n for spec in self._specs for n in spec.shape if isinstance(n, int)})
        resized = [(before, sizes[name]) for name, before in self._example_sizes.items()]
        resized += [(size, size) for size in dimensions[-_MAX_DIMENSION_COUNT:] if size]
        variants = [
            self._generate_synthetic_variants(example, spec.shape_at(sizes), resized)
            for spec, example in zip(self._specs, self._example, strict=True)
        ]
        if not all(variants):
            return
        is_float = [example.dtype.kind == "f" and not is_mask(example) for example in self._example]
        counts = [1, 1]
        for choices, group in zip(variants, is_float, strict=True):
            counts[group] = max(counts[group], len(choices))
        for attempts in sorted(product(*map(range, counts)), key=sum):
            yield [
                choices[min(attempts[group], len(choices) - 1)]
                for choices, group in zip(variants, is_float, strict=True)
            ]

    def _generate_synthetic_variants(
        self, example: Array, shape: Shape, resized: Sequence[tuple[int, int]]
    ) -> list[Array]:
        rng = self._synthetic_rng
        if example.dtype.kind == "f" and not is_mask(example):
            variants = _generate_synthetic_floats(example, shape, rng)
        else:
            variants = _generate_synthetic_integers(example, shape, resized, rng)
        arrays = (np.array(values, dtype=example.dtype, order="C") for values in variants)
        return [values for values in arrays if not _is_copy(values, example)]

    def _readings(
        self, example: Array, shape: Shape, resized: Sequence[tuple[int, int]]
    ) -> list[Array]:
        repeated = tiled(example, shape)
        if is_mask(example):
            return [repeated]
        if example.dtype.kind != "f":
            return [*_typical_integers(example, shape, resized, self._rng), repeated]
        typical = _typical_floats(example, shape, self._rng)
        # Unlike fresh values, scaled rows keep such rules as x1 < x2 in a box.
        rows = self._rng.uniform(0.7, 1.0, (*shape[:-1], 1) if shape else ())
        keeps_rules = [repeated * rows, repeated] if example.ndim < 4 else []
        return [typical, *keeps_rules]

    @staticmethod
    def _change(style: Style, example: Array) -> Callable[[Array, Generator], Array] | None:
        if not example.size:
            return None
        if example.dtype.kind == "f":
            return (is_mask(example) and style.masks) or style.floats
        if not is_mask(example):
            return style.integers
        # Token ids of all zeros or all ones look like a mask, so they get both treatments.
        return style.masks or (None if example.dtype == bool else style.integers)

    def _styled(self, typical: Array, example: Array, style: Style) -> Array:
        change = self._change(style, example)
        values = change(np.array(typical), self._rng) if change else typical
        with np.errstate(over="ignore"):
            return np.array(values, dtype=example.dtype, order="C")


def nudged(values: Array, seed: int) -> Array:
    """Moved by a few units in the last place.

    Equal values stay equal and whole numbers stay put, so that a file which is wrong on exact ties
    or zeros is not excused.
    """
    if values.dtype != np.float32:
        return values
    bits = np.ascontiguousarray(values).view(np.uint32).astype(np.uint64)
    scrambled = (bits * np.uint64(2654435761 + 2 * seed * 40503)) >> np.uint64(13)
    factor = 1 + ((scrambled % np.uint64(33)).astype(np.float64) - 16) * 2.0**-23
    moved = np.where(values == np.round(values), values, values * factor.reshape(values.shape))
    return moved.astype(np.float32)
