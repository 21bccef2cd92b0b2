"""The record of one run through the model with symbolic inputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.weak import WeakIdKeyDictionary

from truecast.capture.conditions import SizeExpression
from truecast.capture.frames import Line, caller, current_place, is_model_file, model_frames
from truecast.capture.lessons import Lessons, Retrace, Slot, Template
from truecast.capture.loops import Loop, Origin
from truecast.capture.program import Decision
from truecast.capture.sequences import Collected, Collector, SymbolicSequence
from truecast.capture.syntax import choice_at, goes_on_after_errors, is_assertion, loop_stopped_at
from truecast.capture.text_tracking import TextTracker
from truecast.capture.variables import as_tensor
from truecast.errors import ExportError
from truecast.ops.plugins import Call
from truecast.spec import Repair

_MOST_DECISIONS = 2000
_MOST_APART = 3  # value decisions on one path, each of which doubles the paths


class Trace:
    def __init__(
        self,
        model: nn.Module,
        lessons: Lessons,
        script: Sequence[bool],
        truths: Mapping[Line, Sequence[bool]],
    ) -> None:
        """Value decisions follow `script`, and after it `truths`, which the eager model gave."""
        self.model = model
        self.lessons = lessons
        self.decisions: list[Decision] = []
        self.predicates: list[Tensor] = []
        self.loops: list[Loop] = []
        self.loop_lengths: set[SizeExpression] = set()
        self.running: list[Loop] = []
        self.loop_ends: list[Tensor] = []
        self.choices: set[Line] = set()
        self.open_choices: list[tuple[CodeType, int]] = []
        self.sizes: dict[str, Any] = {}
        self.set_members: dict[tuple[FrameType, int], list[Any]] = defaultdict(list)
        """The sizes that each instruction has put into a set."""
        self.latest_index: Any = None
        self.origins: Any = WeakIdKeyDictionary()
        self.collector = Collector(self)
        self.text_tracker = TextTracker(self)
        self.repairs: list[Repair] = []
        self.plugin_calls: list[Call] = []
        self.symbols: dict[sympy.Symbol, sympy.Basic] = {}
        """PyTorch's symbols for sizes, in terms of the free axes."""
        self.hints: dict[sympy.Symbol, int] = {}
        """The traced value of each symbol that stands for a long expression."""
        self.originals: dict[CodeType, CodeType] = {}
        """The code that each recompiled function had."""
        self.shape_env: Any = None
        self.lines: set[Line] = set()
        self.tests: set[tuple[Line, int]] = set()
        self.pending: BaseException | None = None
        self.is_active = False
        self.is_tagging = True
        self._in_axes: dict[sympy.Basic, SizeExpression] = {}
        self._script = script
        self._truths = truths
        self._asked: Counter[Line] = Counter()
        self._answers: dict[Any, bool] = {}

    def report(self, kind: Any, detail: str) -> None:
        place = current_place(self.model)
        repair = Repair(kind=kind, detail=detail, where=place.short if place else None)
        if repair not in self.repairs:
            self.repairs.append(repair)

    def in_axes(self, expression: sympy.Basic) -> SizeExpression | None:
        """None if it depends on values, or on nothing."""
        if expression not in self._in_axes:
            symbols = expression.free_symbols
            if not (symbols and symbols <= self.symbols.keys()):
                return None
            self._in_axes[expression] = SizeExpression(expression.xreplace(self.symbols))
        return self._in_axes[expression]

    def guards(self) -> list[SizeExpression]:
        if not self.shape_env:
            return []
        deferred = self.shape_env.deferred_runtime_asserts.values()
        guards = [*self.shape_env.guards, *(each for group in deferred for each in group)]
        return list(filter(None, map(self.in_axes, dict.fromkeys(each.expr for each in guards))))

    def need_shadows(self, detail: str) -> None:
        """Trace again with symbolic builtins in the running function, unless it has them."""
        if self.lessons.shadow(model_frames()[:1]):
            self.report("size", detail)
            self.lessons.repairs += self.repairs[-1:]
            raise Retrace

    def _is_at_check(self) -> bool:
        return is_assertion(current_place(self.model)) and not goes_on_after_errors(model_frames())

    def _restructure(self) -> None:
        """If this condition ends a loop, or is one of many, have its statement recompiled."""
        frame = caller()
        if not is_model_file(frame.f_code.co_filename) or self._is_at_check():
            return
        is_one_of_many = self.open_choices or len(self.predicates) >= _MOST_APART
        line = loop_stopped_at(frame) or (choice_at(frame) if is_one_of_many else None)
        if line and (frame.f_code.co_filename, line) not in self.lessons.left_as_written:
            code = self.originals.get(frame.f_code, frame.f_code)
            if line not in (lines := self.lessons.rewritten.setdefault(code, set())):
                lines.add(line)
                raise Retrace
        if self.open_choices:  # a path cannot part inside one side of a choice
            self.leave_as_written(*self.open_choices[-1])

    def leave_as_written(self, code: CodeType, line: int) -> NoReturn:
        self.lessons.rewritten[self.originals[code]].remove(line)
        self.lessons.left_as_written.add((code.co_filename, line))
        raise Retrace

    def is_positive(self, size: Any) -> bool:
        """Whatever the inputs."""
        if not isinstance(size, torch.SymInt):
            return bool(size > 0)
        known = self.in_axes(size.node.expr)
        return bool(known and known.expression.is_positive)

    def from_inputs(self, size: Any) -> Any:
        """The same size, computed from the inputs' and not read off a tensor in a loop."""
        expression = self.in_axes(size.node.expr) if isinstance(size, torch.SymInt) else None
        return expression.at(self.sizes) if expression else size

    def template_of(self, item: Any) -> Template | None:
        if not isinstance(item, Tensor):
            return None
        sizes = (
            self.in_axes(n.node.expr) or 0 if isinstance(n, torch.SymInt) else n for n in item.shape
        )
        return item.dtype, tuple(sizes)

    def zeros_like(self, template: Template) -> Tensor:
        dtype, shape = template
        return torch.zeros(
            [n if isinstance(n, int) else n.at(self.sizes) for n in shape], dtype=dtype
        )

    def record(self, outcome: bool, **about: Any) -> bool:
        if len(self.decisions) > _MOST_DECISIONS:
            raise ExportError(f"a loop does not end while tracing, at {current_place(self.model)}")
        loops = tuple(loop.name for loop in self.running)
        about |= {"loops": loops, "is_check": self._is_at_check()}
        self.decisions.append(Decision(outcome, current_place(self.model), **about))
        return outcome

    def decide_on(self, truth: Any) -> bool:
        """Answer a question about sizes or values, and note it, so that both sides get traced."""
        if not isinstance(truth, torch.SymBool):
            return bool(truth)
        expression = truth.node.expr
        # What PyTorch knows of the sizes is not used: it may hold only inside an earlier loop.
        if condition := self.in_axes(expression):
            if not condition.axes:
                return bool(condition.expression)
            self._restructure()
            return self.record(truth.node.bool_(), condition=condition)
        if statically_known_true(truth):
            return True
        if statically_known_true(torch.sym_not(truth)):
            return False
        self._restructure()
        if expression not in self._answers:
            self._answers[expression] = self._force(as_tensor(truth), ())
            if all(each.is_integer for each in expression.free_symbols):  # NaN is neither < nor >=
                self._answers[sympy.Not(expression)] = not self._answers[expression]
        return self._answers[expression]

    def decide_on_tensor(self, tensor: Tensor) -> bool:
        if not self.lessons.tests_tensors:
            self.lessons.tests_tensors = True
            raise Retrace
        self._restructure()
        seen: Sequence[bool] = ()
        if place := current_place(self.model):
            seen = self._truths.get(place.position, ())[self._asked[place.position] :]
            self._asked[place.position] += 1
        return self._force(self.outside_loops(tensor).reshape(()).bool(), seen)

    def _force(self, predicate: Tensor, seen: Sequence[bool]) -> bool:
        number = len(self.predicates)
        outcome = self._script[number] if number < len(self._script) else any(seen[:1])
        self.predicates.append(predicate)
        return self.record(outcome, follows_eager=list(seen[:1]) == [outcome])

    def new_name(self) -> str:
        """For a loop. Paths that part only after it has begun give it the same name."""
        return f"{len(self.loops)}:" + "".join(str(int(each.outcome)) for each in self.decisions)

    def loop_at(self, frame: FrameType, trips: Any) -> Loop:
        for loop in self.loops[-1:]:
            if (
                loop.site == (frame, frame.f_lasti)
                and len(loop.indexes) == 1
                and not loop.is_closed
            ):
                return loop  # zipped with the iterator that began it
        if is_model_file(frame.f_code.co_filename) and self.lessons.shadow(model_frames()[:2]):
            raise Retrace  # for `enumerate`, `sum` and `len`
        self.report("loop", "A Python loop of no fixed length is kept as a real loop")
        return self.new_loop(frame, trips)

    def new_loop(self, frame: FrameType | None, trips: Any) -> Loop:
        self.loops.append(Loop(self, frame, trips))
        return self.loops[-1]

    def rows(self, tensor: Tensor, dim: int = 0) -> SymbolicSequence:
        return SymbolicSequence(self, tensor.shape[dim], lambda index: tensor.select(dim, index))

    def collected(self, items: Iterable[Any], loop: Loop, slot: Slot) -> Collected:
        return Collected(self, items, loop, slot)

    def tagged(self, tensor: Tensor) -> Tensor:
        if self.running:
            self.origins[tensor] = Origin(self.running[-1])
        return tensor

    @contextmanager
    def untagged(self) -> Iterator[None]:
        previous, self.is_tagging = self.is_tagging, False
        try:
            yield
        finally:
            self.is_tagging = previous

    def outside_loops(self, tensor: Tensor) -> Tensor:
        """What a loop made is, after the loop, that of its last iteration."""
        while self.collector.finished_loop(tensor):
            tensor = self.origins[tensor].loop.last(tensor)
        return tensor
