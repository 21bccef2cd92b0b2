"""Sizes for probes, from the declared ranges of the free axes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice

import numpy as np

from truecast.spec import Axis, Sizes

_SMALL = (1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096)
DENSE = range(1, 1101)
_TRIES_A_SIZE = 3
LARGEST = 1 << 22


class SizeSpace:
    """The sizes that the free axes may take. Each `Iterator` is a choice, the best one first."""

    def __init__(self, axes: Mapping[str, Axis], example: Sizes) -> None:
        self.axes = axes
        self.example = dict(example)

    def valid(self, choices: Iterable[Sizes]) -> Iterator[Sizes]:
        seen = set()
        for wanted in choices:
            sizes = {name: self._by_rule(name, size) for name, size in wanted.items()}
            key = tuple(sizes[name] for name in self.axes)
            if key not in seen and all(a.allows(sizes[name]) for name, a in self.axes.items()):
                seen.add(key)
                yield sizes

    def _by_rule(self, name: str, size: int) -> int:
        """The next multiple, going away from the example's size."""
        step = self.axes[name].multiple
        return size + -size % step if size > self.example[name] else size - size % step

    def _twins(self, name: str) -> list[str]:
        """The axes that the model may need to be equal to this one, as the example has them."""
        return [other for other, size in self.example.items() if size == self.example[name] > 1]

    def _snapped(self, name: str, wanted: int, coarseness: int) -> int:
        """The nearest size that is a whole number of steps from the example's."""
        start = self.example[name]
        if wanted == start or start <= 3:
            return wanted
        steps = [step for step in (1, 2, 8, 14, 16, 32, 64) if start % step == 0]
        step = [*steps, start][min(coarseness, len(steps))]
        count = max(1, round(abs(wanted - start) / step))
        direction = 1 if wanted > start else -1
        if not self.axes[name].allows(start + direction * count * step):
            count -= 1
        return start + direction * count * step

    def near(self, wanted: Sizes) -> Iterator[Sizes]:
        """These sizes, then rounder ones, then square ones, for a model that is particular."""
        rounded = [
            self.example | {name: self._snapped(name, n, coarseness) for name, n in wanted.items()}
            for coarseness in range(8)
        ]
        square = (
            sizes | {twin: sizes[name] for name in wanted for twin in self._twins(name)}
            for sizes in rounded
        )
        return self.valid(chain(rounded, square))

    def _clamped(self, name: str, size: int) -> int:
        axis = self.axes[name]
        return max(axis.low, min(size, axis.high or size))

    def for_tracing(self) -> Iterator[Sizes]:
        """The example's sizes, but without a 1, which a trace would take for broadcasting."""
        ones = [name for name, size in self.example.items() if size < 2]
        grown = (
            self.example | {name: self._clamped(name, size + k) for k, name in enumerate(ones)}
            for size in (2, 4, 8)
        )
        return self.valid(chain(grown, [self.example]))

    def spread(self) -> list[Iterator[Sizes]]:
        """Each axis alone, then all at once: odd, unequal, larger and smaller."""

        def moved(name: str, factor: float, offset: int) -> int:
            size = self.example[name]
            wanted = self._clamped(name, (int(size * factor) | 1) + offset)
            return wanted if wanted != size else self._clamped(name, size - 1)

        wishes = [{name: moved(name, 1.1, 2)} for name in self.axes]
        for factor in (1.4, 0.7):
            wishes.append({name: moved(name, factor, 2 * k) for k, name in enumerate(self.axes)})
        if len(self.axes) > 1:
            wishes.append({name: moved(name, 1.2, 3 + 4 * k) for k, name in enumerate(self.axes)})
        return [self.near(wish) for wish in wishes]

    def low_ends(self) -> list[Iterator[Sizes]]:
        def rising(names: list[str]) -> Iterator[Sizes]:
            floors = sorted({0, *(self.axes[name].low for name in names), *_SMALL})
            for floor in floors:
                low = {n: min(self._clamped(n, floor), self.example[n]) for n in names}
                yield self.example | low

        groups = [*([name] for name in self.axes), list(self.axes)]
        return [self.valid(rising(names)) for names in groups]

    def high_ends(self) -> list[Iterator[Sizes]]:
        def falling(names: list[str]) -> Iterator[Sizes]:
            tops = {n: self.axes[n].high or 2 * self.example[n] + 3 for n in names}
            while any(top > self.example[name] for name, top in tops.items()):
                yield from self.near(tops)
                tops = {name: max(top // 2, self.example[name]) for name, top in tops.items()}

        groups = [[name] for name in self.axes]
        if len(bounded := [name for name, axis in self.axes.items() if axis.high]) > 1:
            groups.append(bounded)
        return [falling(names) for names in groups]

    def far_ends(self) -> list[Iterator[Sizes]]:
        """For axes with no top, past any threshold that the model may hide from a trace."""
        start = next(self.for_tracing())

        def falling(name: str) -> Iterator[Sizes]:
            top = DENSE[-1]
            while top > 4 * self.example[name] + 3:
                yield from islice(self.near({**start, name: top}), _TRIES_A_SIZE)
                top //= 2

        return [falling(name) for name, axis in self.axes.items() if not axis.high]

    def _sparse(self, landmarks: Iterable[int]) -> list[int]:
        sparse = {int(2 ** (k / 2)) for k in range(45)} | {*landmarks}
        sparse |= {size * k for size in self.example.values() for k in range(1, 5)}
        sparse |= {end for axis in self.axes.values() for end in (axis.low, axis.high or 1)}
        return sorted({size + d for size in sparse for d in (-1, 0, 1) if 0 < size <= LARGEST})

    def around(self, start: Sizes, landmarks: Iterable[int]) -> list[Sizes]:
        """These sizes with one axis changed, or with those that the example has equal."""
        every = sorted({*self._sparse(landmarks), *DENSE})
        groups = sorted({(n,) for n in self.axes} | {tuple(self._twins(n)) for n in self.axes})
        choices = ({**start, **dict.fromkeys(names, size)} for names in groups for size in every)
        return sorted(self.valid(choices), key=lambda sizes: self._distance(sizes, start))

    def pool(self, landmarks: Collection[int] = ()) -> list[Sizes]:
        """Many sizes, nearest the example first, in which to look for a side of a condition.

        `landmarks` are the constants of the conditions, near which their sides meet.
        """
        start, sparse = next(self.for_tracing()), self._sparse(landmarks)
        choices = self.around(start, landmarks)
        if len(self.axes) > 1:
            rng = np.random.default_rng(0)
            columns = [
                np.select(
                    [(mode := rng.integers(4, size=4000)) == 0, mode == 1, mode == 2],
                    [
                        start[name],
                        rng.choice([n for n in sparse if axis.allows(n)], 4000),
                        axis.low,
                    ],
                    rng.integers(axis.low, self._clamped(name, 3 * start[name] + 3) + 1, 4000),
                ).tolist()
                for name, axis in self.axes.items()
            ]
            choices += [
                dict(zip(self.axes, row, strict=True)) for row in zip(*columns, strict=True)
            ]
        return sorted(self.valid(choices), key=lambda sizes: self._distance(sizes, start))

    @staticmethod
    def _distance(sizes: Sizes, start: Sizes) -> float:
        ratios = (size / start[name] for name, size in sizes.items())
        return sum(max(ratio, 1 / ratio) for ratio in ratios) + 100 * (1 in sizes.values())
