"""The time budget of a search, and signs of life during its long steps."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

_SILENT_SECONDS = 8


def telling[Item](items: Iterable[Item], tell: Callable[[int], None]) -> Iterator[Item]:
    """Now and then, `tell` is given the number of items that are done."""
    told = time.monotonic()
    for number, item in enumerate(items):
        if time.monotonic() > told + _SILENT_SECONDS:
            told = time.monotonic()
            tell(number)
        yield item


class Clock:
    def __init__(self, seconds: float, progress: Callable[[str], None]) -> None:
        self._end = time.monotonic() + seconds
        self._progress = progress
        self.reserve = 0.0
        """What the last steps, timing and the verdict, are expected to take."""

    @property
    def left(self) -> float:
        return self._end - self.reserve - time.monotonic()

    def cut_to(self, seconds: float) -> None:
        self._end -= max(self.left - seconds, 0)

    def rationed[Item](self, items: Sequence[Item], share: float, fewest: int) -> Iterator[Item]:
        """As many as the caller gets through in this share of the time that is left."""
        end = time.monotonic() + share * self.left
        told = telling(items, lambda done: self._progress(f"{done} of at most {len(items)}"))
        for number, item in enumerate(told):
            if number >= fewest and time.monotonic() > end:
                return
            yield item
