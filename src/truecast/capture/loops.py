"""A Python loop of unknown length, traced for one iteration that stands for all.

The loop runs as the user wrote it; only its iterator is ours. Before the iteration, the variables
that it changes are swapped for loop-carried values, and after it for their final ones. Which
variables those are is learned by comparing the frame before and after, and tracing again.
"""

from copy import deepcopy
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from truecast.capture import markers
from truecast.capture.lessons import LoopLesson, Retrace, Slot
from truecast.capture.variables import Variables, as_tensor, differing_axes, form_of, is_same

if TYPE_CHECKING:
    from truecast.capture.trace import Trace


@dataclass(frozen=True)
class Origin:
    """The loop that made a tensor. In a list, such a tensor stands for one item per iteration."""

    loop: Loop
    backwards: bool = False
    is_absent: bool = False
    """It only holds the place of an item that other paths through the body append."""


def _is_unknown_number(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat) and has_free_unbacked_symbols(value)


def _unknown_axes(value: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(value.shape) if has_free_unbacked_symbols(size)]


class Loop:
    def __init__(self, trace: Trace, frame: FrameType | None, trips: Any) -> None:
        """Without a frame it is a loop of our own, which carries nothing."""
        self.site = frame and (frame, frame.f_lasti)
        self.parent = trace.running[-1] if trace.running else None
        self.lesson = trace.lessons.loops[frame.f_code, frame.f_lasti] if frame else LoopLesson()
        self.indexes: list[Any] = []
        """Those handed out so far: 0 if it is peeled, then the symbolic one."""
        self.is_closed = False
        self.ran_to_end = False
        self._trace = trace
        self._trips = trips
        self._variables = Variables(frame, trace.model)
        self._exits = 0

    def index(self, step: int) -> Any:
        """The index at this step, or None after the last. Zipped iterators each ask for it."""
        if step == len(self.indexes) and not self.is_closed:
            if self in self._trace.running:
                self.close(go_on=True)
            elif step == 0 and self.lesson.peeled:
                self.is_closed = not self._trace.decide_on(self._trips > 0)
                self.indexes += [] if self.is_closed else [0]
            elif self._has_no_more_than(step):
                self.is_closed = True
            else:
                self.indexes.append(self._open())
        return self.indexes[step] if step < len(self.indexes) else None

    def _has_no_more_than(self, count: int) -> bool:
        """An iteration cannot be traced at sizes that give none, so those get their own path."""
        trips = self._trips
        hint: Any = trips.node.hint if isinstance(trips, torch.SymInt) else None
        if hint is not None and hint <= count and not self.lesson.may_be_short:
            self.lesson.may_be_short = True
            raise Retrace
        return self.lesson.may_be_short and not self._trace.decide_on(trips > count)

    def _open(self) -> Any:
        skipped = len(self.indexes)
        self._trips = self._trips - skipped
        self.name = self._trace.new_name()
        self._trace.running.append(self)
        if isinstance(self._trips, torch.SymInt) and (
            trips := self._trace.in_axes(self._trips.node.expr)
        ):
            self._trace.loop_lengths.add(trips)
        self._marker = markers.loop_index(as_tensor(self._trips), self.name)
        index = self._marker.item()
        torch._check(index >= 0)
        torch._check(index < self._trips)
        self._originals = self._variables.read()
        self._lists = {s: v for s, v in self._originals.items() if isinstance(v, list)}
        for slot in sorted(
            self.lesson.collected.keys() & self._lists.keys(), key=len, reverse=True
        ):
            self._variables.write(slot, self._trace.collected(self._lists[slot], self, slot))
        self._lengths = {
            s: len(v) for s, v in self._originals.items() if isinstance(v, list | tuple)
        }
        self._carried = {
            slot: self._carry(slot, sorted(varying))
            for slot, varying in self.lesson.carried.items()
            if form_of(self._originals.get(slot))
        }
        self._before = self._variables.read()
        self._versions = {s: v._version for s, v in self._before.items() if isinstance(v, Tensor)}
        self.iteration = index
        """The symbolic number of finished iterations, without the peeled one."""
        return index + skipped

    def was_defined_before(self, value: Any) -> bool:
        return any(value is original for original in self._originals.values())

    def _carry(self, slot: Slot, varying: list[int]) -> Tensor:
        original = self._originals[slot]
        initial = as_tensor(original).clone()
        carried: Tensor = markers.loop_carry(self._marker, initial, varying, f"{self.name}{slot}")
        self._put(slot, carried.clone())
        return carried

    def _put(self, slot: Slot, value: Tensor) -> None:
        original = self._originals[slot]
        if slot in self.lesson.written:  # its views must see the change too
            original.copy_(value)
            value = original
        self._variables.write(slot, value if isinstance(original, Tensor) else value.item())

    def close(self, go_on: bool) -> None:
        trace = self._trace
        self.is_closed, self.ran_to_end = True, go_on
        trace.running.remove(self)
        after = self._variables.read()
        grown = {
            slot
            for slot, length in self._lengths.items()
            if isinstance(after.get(slot), list | tuple) and len(after[slot]) > length
        }
        following = dict(after)
        for slot in grown:  # `states[-1]` is carried too
            last = self._lengths[slot] - 1
            following |= {(*slot, k): self._before.get((*slot, k)) for k in range(last)}
            following[*slot, last] = after.get((*slot, len(after[slot]) - 1))
        known = deepcopy(self.lesson)
        self.lesson.breaks |= not go_on
        self._learn_items(after, grown)
        self._learn(following)
        if self.lesson != known:
            raise Retrace
        slots = [
            s for s in self._carried if form_of(following.get(s)) == form_of(self._originals[s])
        ]
        self._decided_at_close = len(trace.decisions)
        self._end = markers.loop_end(
            self._marker,
            as_tensor(go_on),
            [self._carried[slot] for slot in slots],
            [as_tensor(following[slot]).clone() for slot in slots],
        )
        trace.loop_ends.append(self._end)
        self._leave(slots, after, grown)

    def _learn_items(self, after: dict[Slot, Any], grown: set[Slot]) -> None:
        lesson, trace = self.lesson, self._trace
        for slot in grown & self._lists.keys():
            added = after[slot][self._lengths[slot] :]
            if slot not in lesson.collected:
                lesson.collected[slot] = (len(added), trace.template_of(added[0]))
            lesson.is_irregular |= len(added) != lesson.collected[slot][0]
        for slot in lesson.collected.keys() & self._lists.keys() - grown:
            lesson.is_irregular = True
            if (template := lesson.collected[slot][1]) is None:
                raise ValueError(
                    "a loop appends something other than a tensor in only some iterations"
                )
            after[slot].append(absent := trace.zeros_like(template))
            trace.origins[absent] = Origin(self, is_absent=True)
            grown.add(slot)

    def _learn(self, following: dict[Slot, Any]) -> None:
        lesson = self.lesson
        for slot, before in self._before.items():
            after = following.get(slot, before)
            if slot in self._versions and before._version != self._versions[slot]:
                # Changing the carried copy of a variable that is also rebound harms nothing.
                if slot not in lesson.carried and not self._is_view_of_variable(before):
                    lesson.written.add(slot)
                    lesson.carried[slot] = frozenset()
            elif is_same(before, after):
                continue
            is_first_flag = type(before) is bool and not lesson.peeled
            if before is None or is_first_flag or form_of(before) != form_of(after):
                lesson.peeled = True
            elif form_of(before) and before is not after:
                varying = differing_axes(before, after)
                if varying and not lesson.peeled:  # often only the first iteration broadcasts
                    lesson.peeled, lesson.carried = True, {}
                    return
                lesson.carried[slot] = lesson.carried.get(slot, frozenset()) | varying

    def _is_view_of_variable(self, tensor: Tensor) -> bool:
        return tensor._base is not None and any(tensor._base is v for v in self._before.values())

    def _leave(self, slots: list[Slot], after: dict[Slot, Any], grown: set[Slot]) -> None:
        """Give each variable the value that it has once the loop is over."""
        for slot in grown & self._lists.keys():
            items = after[slot]
            for k, item in enumerate(items[:]):
                for old in (s for s in self._carried if s[:-1] == slot and self._before[s] is item):
                    items[k] = self._originals[old]
            self._lists[slot][:] = items[:]  # others may hold the list that ours replaced
        for slot, value in after.items():
            if any(slot[:k] in grown for k in range(1, len(slot))):
                continue
            if slot in slots:
                varying = sorted(self.lesson.carried[slot])
                final = markers.loop_final(self._end, self._carried[slot], varying)
                self._put(slot, self._outside(final))
            elif isinstance(value, Tensor) and (origin := self._trace.origins.get(value)):
                is_new_list = isinstance(after.get(slot[:-1]), list)
                if origin.loop is self and not is_new_list:
                    self._variables.write(slot, self.last(value, repr(slot)))
            elif _is_unknown_number(value) and value is not self._before.get(slot):
                self._variables.write(slot, self.last(as_tensor(value), repr(slot)).item())

    def _outside(self, value: Tensor) -> Tensor:
        self._trace.origins.pop(value, None)
        if self.parent:
            self._trace.origins[value] = Origin(self.parent)
        return value

    def _key(self) -> str:
        """The same for the exits that match up on different paths through the body."""
        self._exits += 1
        later = [each.outcome for each in self._trace.decisions[self._decided_at_close :]]
        return f"{self.name}/{self._exits}/{later}"

    def last(self, value: Tensor, variable: str = "") -> Tensor:
        key = f"{self.name}/{variable}" if variable else self._key()
        return self._outside(markers.loop_last(self._end, value, _unknown_axes(value), key))

    def concatenate(self, piece: Tensor, backwards: bool) -> Tensor:
        """The pieces of all iterations, along the first axis."""
        piece = piece.flip(0) if backwards else piece
        empty = torch.zeros([0, *map(self._trace.from_inputs, piece.shape[1:])], dtype=piece.dtype)
        if _unknown_axes(piece) or self.lesson.is_irregular:
            whole = markers.loop_concat(self._end, piece, empty, self._key())
        else:
            count = None if self.lesson.breaks else self._trips
            whole = markers.loop_stack(self._end, piece, count, self._key())
            whole = whole.reshape(whole.shape[0] * piece.shape[0], *empty.shape[1:])
            if not self._trace.is_positive(self._trips):  # no runtime knows an empty stack's shape
                choice = markers.choice(as_tensor(self._trips > 0), [whole], [empty], "")
                whole = markers.chosen(choice, whole, [], "0")
        return self._outside(whole.flip(0) if backwards else whole)
