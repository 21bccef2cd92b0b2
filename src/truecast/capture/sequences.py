"""Sequences whose length is not known while tracing, and the lists that loops fill."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from truecast.capture.frames import caller, is_model_file
from truecast.capture.lessons import Retrace, Slot
from truecast.capture.loops import Loop

if TYPE_CHECKING:
    from truecast.capture.trace import Trace


class SymbolicSequence:
    """It has no `__len__`, which Python would force to a plain number."""

    def __init__(self, trace: Trace, length: Any, item: Callable[[Any], Any]) -> None:
        self.trace, self.length, self.item = trace, length, item

    def __iter__(self) -> SymbolicIterator:
        return SymbolicIterator(self)

    def __reversed__(self) -> SymbolicIterator:
        return iter(self[::-1])  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        def from_start(index: Any) -> Any:
            if isinstance(index, torch.SymInt) and not statically_known_true(index >= 0):
                return index + self.length * torch.sym_max(0, torch.sym_min(1, -index))
            return index + self.length if isinstance(index, int) and index < 0 else index

        if not isinstance(key, slice):
            return self.item(from_start(key))
        if key == slice(None, None, -1):
            return SymbolicSequence(
                self.trace, self.length, lambda k: self.item(self.length - 1 - k)
            )
        start, stop, step = from_start(key.start), from_start(key.stop), key.step or 1
        if isinstance(step, int) and step < 0:
            start = self.length - 1 if start is None else torch.sym_min(start, self.length - 1)
            stop = -1 if stop is None else torch.sym_max(stop, -1)
        else:
            start = 0 if start is None else torch.sym_max(start, 0)
            stop = self.length if stop is None else torch.sym_min(stop, self.length)
        indexes = symbolic_range(self.trace, start, stop, step)
        return SymbolicSequence(self.trace, indexes.length, lambda k: self.item(indexes.item(k)))


def symbolic_range(trace: Trace, *bounds: Any) -> SymbolicSequence:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_falling = isinstance(step, int) and step < 0
    span, stride = (start - stop, -step) if is_falling else (stop - start, step)
    length = torch.sym_max(0, (span + stride - 1) // stride)
    return SymbolicSequence(trace, length, lambda k: start + k * step)


class SymbolicIterator:
    def __init__(self, sequence: SymbolicSequence) -> None:
        self._sequence = sequence
        self._loop: Loop | None = None
        self._step = 0

    def __iter__(self) -> SymbolicIterator:
        return self

    def __next__(self) -> Any:
        trace = self._sequence.trace
        self._loop = self._loop or trace.loop_at(caller(), self._sequence.length)
        index = self._loop.index(self._step)
        trace.latest_index = index if isinstance(index, torch.SymInt) else None
        if index is None:
            raise StopIteration
        self._step += 1
        return self._sequence.item(index)

    def __del__(self) -> None:
        """`break` and `return` drop the iterator, which is the only sign of them."""
        trace = self._sequence.trace
        if self._loop in trace.running and trace.is_active:
            try:
                self._loop.close(go_on=False)
            except (Retrace, Exception) as error:  # Python would swallow it here
                trace.pending = error


class Collected(list[Any]):
    """A list that a loop fills, where one item stands for those of all iterations."""

    def __init__(
        self, trace: Trace, items: Iterable[Any], loop: Loop | None = None, slot: Slot = ()
    ) -> None:
        super().__init__(items)
        self.loop = loop
        """The loop that appends to it, under the variable `slot`."""
        self._trace, self._slot, self._initial_count = trace, slot, len(self)
        self._is_nested = isinstance(items, Collected) and items.loop in trace.running

    def count_items(self) -> Any:
        """Return its length while `loop` runs, with the items of the earlier iterations."""
        assert self.loop is not None
        lesson = self.loop.lesson
        if lesson.is_irregular or self._is_nested or self._trace.collector.repeats(self.copy()):
            self.check_read()
        return len(self) + self.loop.iteration * lesson.collected[self._slot][0]

    def check_read(self, key: Any = None) -> None:
        """Raise if `key`, or all items for None, needs an earlier iteration other than the last."""
        if self.loop not in self._trace.running:
            return
        carried_index = self._initial_count - 1
        if isinstance(key, int) and (
            0 <= key < carried_index or carried_index - len(self) <= key < 0
        ):
            return
        raise ValueError(
            "a loop of no fixed length reads items that its earlier iterations appended, other "
            "than the last; keep each in a variable of its own"
        )

    def _turned(self, item: Any) -> Any:
        origin = self._trace.origins.get(item) if isinstance(item, Tensor) else None
        if origin is None:
            return item
        turned = item.clone()
        self._trace.origins[turned] = replace(origin, backwards=not origin.backwards)
        return turned

    def _is_read_after_loop(self) -> bool:
        by_model = is_model_file(sys._getframe(2).f_code.co_filename)
        return by_model and self._trace.collector.repeats(self.copy())

    def _keeps_loops_whole(self, key: slice) -> bool:
        """Whether it only cuts off items from before and after those that stand for many."""
        repeated = [k for k, e in enumerate(self.copy()) if self._trace.collector.finished_loop(e)]
        start, stop = key.start or 0, key.stop
        if key.step not in (None, 1) or not (
            isinstance(start, int) and isinstance(stop, int | None)
        ):
            return False
        return 0 <= start <= repeated[0] and (stop is None or repeated[-1] - len(self) < stop < 0)

    def insert(self, index: SupportsIndex, item: Any) -> None:
        super().insert(index, self._turned(item) if index == 0 else item)

    def reverse(self) -> None:
        self[:] = [self._turned(item) for item in self.copy()[::-1]]

    def __reversed__(self) -> Iterator[Any]:
        return iter(self[::-1])  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        if is_model_file(sys._getframe(1).f_code.co_filename):
            self.check_read(key)
        if isinstance(key, slice):
            if key != slice(None, None, -1):
                if self._is_read_after_loop() and not self._keeps_loops_whole(key):
                    rows = self._trace.rows(self._trace.collector.stack(self.copy()))[key]
                    return Collected(self._trace, [row.clone() for row in rows])
                return super().__getitem__(key)
            return Collected(self._trace, map(self._turned, super().__getitem__(key)))
        if self._is_read_after_loop():
            return self._trace.collector.stack(self.copy())[key]
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[Any]:
        if is_model_file(sys._getframe(1).f_code.co_filename):
            self.check_read()
        if self._is_read_after_loop():
            return iter(self._trace.rows(self._trace.collector.stack(self.copy())))
        return super().__iter__()

    def __bool__(self) -> bool:
        """`if outputs:` is false in the first iteration only."""
        if not len(self) and self._trace.running and not self._trace.running[-1].lesson.peeled:
            self._trace.running[-1].lesson.peeled = True
            raise Retrace
        return len(self) > 0


class Collector:
    """`stack`, `cat` and the like, for lists with items that loops made."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def finished_loop(self, item: Any, within: Loop | None = None) -> Loop | None:
        """The outermost finished loop, inside `within`, that repeats this item."""
        origin = self._trace.origins.get(item) if isinstance(item, Tensor) else None
        found, loop = None, origin.loop if origin else None
        while loop and loop.is_closed and loop is not within:
            found, loop = loop, loop.parent
        return found

    def repeats(self, items: Any) -> bool:
        return isinstance(items, list | tuple) and any(map(self.finished_loop, items[:]))

    def _is_absent(self, item: Tensor) -> bool:
        origin = self._trace.origins.get(item)
        return origin is not None and origin.is_absent

    def _joined(
        self, items: Sequence[Tensor], piece: Callable[[Tensor], Tensor], within: Loop | None = None
    ) -> Tensor:
        parts: list[Tensor] = []
        with self._trace.untagged():
            for loop, grouped in groupby(items[:], lambda item: self.finished_loop(item, within)):
                run = list(grouped)
                if loop is None:
                    parts += (piece(k)[:0] if self._is_absent(k) else piece(k) for k in run)
                else:
                    backwards = self._trace.origins[run[0]].backwards
                    parts.append(loop.concatenate(self._joined(run, piece, loop), backwards))
            whole = torch.cat(parts)
        return self._trace.tagged(whole)

    def cat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        return self._joined(tensors, lambda item: item.movedim(dim, 0)).movedim(0, dim)

    def stack(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        return self._joined(tensors, lambda item: item[None]).movedim(0, dim)

    def count(self, tensors: Sequence[Tensor]) -> Any:
        return self._joined(tensors, lambda _: torch.zeros(1)).shape[0]

    def pad_sequence(
        self,
        sequences: Sequence[Tensor],
        batch_first: bool = False,
        padding_value: float = 0.0,
        padding_side: str = "right",
    ) -> Tensor:
        rows = self.cat(sequences)
        lengths = self._joined(sequences, lambda item: torch.full([1, 1], item.shape[0]))
        longest: Any = lengths.max().item()
        torch._check(longest >= 0)
        steps = torch.arange(longest) - (longest - lengths if padding_side == "left" else 0)
        starts = lengths.cumsum(0) - lengths
        padded = torch.cat([rows.new_full([1, *rows.shape[1:]], padding_value), rows])
        batch = padded[torch.where((steps >= 0) & (steps < lengths), starts + steps + 1, 0)]
        return batch if batch_first else batch.transpose(0, 1)
