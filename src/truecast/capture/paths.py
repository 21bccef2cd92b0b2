"""Every path through the model that an input within the declared ranges can take."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from truecast.capture.batch_conditions import probe_batch_conditions
from truecast.capture.conditions import SizeExpression
from truecast.capture.coverage import recording_truths
from truecast.capture.eager import Eager
from truecast.capture.explain import frozen_axis, too_many_paths, untraceable
from truecast.capture.frames import Line, Place, was_raised_on_purpose
from truecast.capture.lessons import Lessons, Retrace
from truecast.capture.probing import Prober
from truecast.capture.program import Branch, Capture, Decision, Path, leaves
from truecast.capture.sameness import serves_for
from truecast.capture.tracing import TraceFailure, trace_path
from truecast.ops.implementations import require_called_implementations
from truecast.spec import Repair, Sizes

MOST_PATHS = 64
_MOST_PINNED_VALUES = 8
_WITNESS_TRIES = 12

Route = Sequence[Decision]


def _script(route: Route) -> tuple[bool, ...]:
    return tuple(each.outcome for each in route if each.condition is None)


def _follows(route: Route, sizes: Sizes) -> bool:
    return all(each.condition.holds(sizes) == each.outcome for each in route if each.condition)


class Explorer:
    """Traces one path, then the other side of each decision on it, and so on."""

    def __init__(self, eager: Eager, prober: Prober, progress: Callable[[str], None]) -> None:
        self._eager = eager
        self._prober = prober
        self._progress = progress
        self._lessons = Lessons()
        self._splits: list[SizeExpression] = []
        self._paths: list[Path] = []
        self._witnesses: list[Sizes] = []
        self._checks: dict[Place | None, None] = {}
        """Where the model tests something only to raise an error."""
        self._tried: set[tuple[object, ...]] = set()
        self._keeps_idle = self._dropped_idle = False

    def split(self, condition: SizeExpression, witness: Sizes | None = None) -> bool:
        """Trace the two sides of this apart, though the model's code does not ask it."""
        if condition in self._splits:
            return False
        self._splits.append(condition)
        self._witnesses += [witness] if witness else []
        return True

    def _start_over(self, lessons: Lessons) -> None:
        self._lessons = lessons
        self._splits.clear()
        self._paths.clear()
        self._tried.clear()

    def take_export_form(self) -> bool:
        """Tell the model from now on that it is being exported, if it asks."""
        if self._lessons.takes_export_form or not self._lessons.has_export_form:
            return False
        self._start_over(Lessons(by_row=self._lessons.by_row, takes_export_form=True))
        return True

    def go_by_row(self) -> bool:
        """Trace the model at batch 1 from now on, if it treats its samples apart."""
        if self._lessons.by_row or not self._prober.rows_are_independent():
            return False
        self._start_over(Lessons(by_row=True, takes_export_form=self._lessons.takes_export_form))
        return True

    def capture(self) -> Capture:
        if self._lessons.by_row:
            probe_batch_conditions(self._eager, self._prober)
        while True:
            try:
                self._explore()
                break
            except Retrace:  # the paths have to agree on their loops, so all are traced anew
                self._paths.clear()
                self._tried.clear()
        require_called_implementations()
        branches: list[Branch] = []
        for path in self._paths:
            path.splits = []
        root = self._tree(self._paths, frozenset(), 0, branches)
        for branch in (each for each in branches if each.decision.condition in self._splits):
            for outcome, side in ((True, branch.if_true), (False, branch.if_false)):
                for path in leaves(side):
                    path.splits.append(replace(branch.decision, outcome=outcome))
        order = {path.program: number for number, path in enumerate(self._paths)}
        paths = sorted(leaves(root), key=lambda path: order[path.program])
        return Capture(root, paths, branches, self._repairs(branches), self._lessons.knows_of_trace)

    def keep_idle_conditions(self) -> bool:
        """Lower the two sides apart from now on, even where their steps are the same."""
        had_dropped, self._keeps_idle = self._dropped_idle and not self._keeps_idle, True
        return had_dropped

    def _route(self, decisions: Route, sizes: Sizes) -> Route:
        return [*(Decision(each.holds(sizes), None, each) for each in self._splits), *decisions]

    def _explore(self) -> None:
        if not self._paths:
            self._trace(self._prober.for_tracing().sizes, ())
        for path in self._paths:  # which grows meanwhile
            splits = len(self._splits)
            taken = self._route(path.decisions, path.sizes)
            for route in self._other_routes(taken, path.settled_by_weights):
                self._follow(route, path.sizes, path.guards())
            if splits != len(self._splits):
                return self._explore()
        return None

    def _other_routes(self, route: Route, settled: Collection[int] = ()) -> Iterator[Route]:
        for k, decision in enumerate(route):
            if decision.follows_eager and len(_script(route[:k])) in settled:
                continue
            if decision.is_check and not decision.pins:
                self._checks[decision.place] = None
            elif not decision.condition or all(
                e.condition != decision.condition for e in route[:k]
            ):
                yield [*route[:k], replace(decision, outcome=not decision.outcome)]

    def _follow(self, route: Route, start: Sizes, guards: Sequence[SizeExpression]) -> None:
        """Trace a route that parts, at its last decision, from the one taken at these sizes."""
        key = tuple((each.condition, each.outcome) for each in route)
        if key in self._tried:
            return
        self._tried.add(key)
        sizes = start if route[-1].condition is None else self._witness(route, start, guards)
        if sizes is None:
            return
        for name in (name for name, size in sizes.items() if size == 1):
            self.split(SizeExpression.axis_is(name, 1), sizes)
        script = _script(route)
        if not any(
            _follows(self._route(path.decisions, path.sizes), sizes)
            and _script(path.decisions)[: len(script)] == script
            for path in self._paths
        ):
            self._trace(sizes, script)

    def _witness(
        self, route: Route, start: Sizes, guards: Sequence[SizeExpression]
    ) -> Sizes | None:
        """Sizes that take this route, and that the eager model accepts."""
        last = route[-1]
        landmarks = {n for each in route if each.condition for n in each.condition.constants}

        def fits(sizes: Sizes) -> bool:
            return _follows([last], sizes) and _follows(route, sizes)

        assert last.condition
        fitting = list(filter(fits, [*self._witnesses, *self._prober.pool(landmarks)]))
        if not fitting:  # an equation on the way ties the axes, so it has to be solved again
            ties = {e.condition for e in route if e.condition and e.condition.ties_axes_at(start)}
            found = self._prober.search(start, last.condition, *sorted(ties, key=str))
            fitting = list(filter(fits, found))
        if last.pins:  # a value that no path has yet
            known = {last.pins.at(p.sizes) for p in self._paths if _follows(route[:-1], p.sizes)}
            fitting = [sizes for sizes in fitting if last.pins.at(sizes) not in known]
        # Those that break none of the model's other demands are the likeliest to be accepted.
        demands = [guard for guard in guards if guard != last.condition]
        broken = {guard for guard in demands if not any(map(guard.holds, fitting))}
        likely = (s for s in fitting if all(g.holds(s) for g in demands if g not in broken))
        rounded = (
            s for s in fitting if all(n % start[k] == 0 or n % 32 == 0 for k, n in s.items())
        )
        candidates = [
            each for some in (likely, rounded, fitting) for each in islice(some, _WITNESS_TRIES)
        ]
        candidates += fitting[_WITNESS_TRIES :: len(fitting) // _WITNESS_TRIES + 1]
        witness = self._prober.first_accepted(candidates, self._paths)
        if witness is not None:
            self._witnesses.append(witness)
            if last.pins and len({last.pins.at(sizes) for sizes in fitting}) >= _MOST_PINNED_VALUES:
                raise frozen_axis(last, start, witness)
        return witness

    def _trace(self, sizes: Sizes, script: Sequence[bool]) -> None:
        if len(self._paths) >= MOST_PATHS:
            raise too_many_paths(self._paths, MOST_PATHS)
        self._progress(f"Capturing path {len(self._paths) + 1}" if self._paths else "Capturing")
        try:
            self._paths.append(
                trace_path(self._eager, self._lessons, sizes, script, self._truths(sizes))
            )
        except TraceFailure as failure:
            error, decisions = failure.__cause__, failure.decisions
            assert isinstance(error, Exception)
            last = decisions[-1] if _script(decisions) else None
            if not (last and was_raised_on_purpose(error, last.place)):
                raise untraceable(error, self._eager, sizes, decisions) from error
            # This path ends in the model's own error, so the file need not have it.
            self._checks[last.place] = None
            route = self._route(decisions, sizes)
            passing = [*route[:-1], replace(last, outcome=not last.outcome)]
            for other in (passing, *self._other_routes(route)):
                self._follow(other, sizes, ())
            if not self._paths:
                raise untraceable(error, self._eager, sizes, decisions) from error

    def _truths(self, sizes: Sizes) -> Mapping[Line, Sequence[bool]]:
        with recording_truths() as truths:
            if self._lessons.tests_tensors:
                self._eager(self._prober.nearest(sizes).inputs)
        return truths

    def _tree(
        self, paths: Sequence[Path], settled: frozenset[object], number: int, found: list[Branch]
    ) -> Branch | Path:
        """`number` value decisions and the `settled` size conditions are behind these paths."""
        while len(paths) > 1:
            upcoming = [self._next_decision(path, settled, number) for path in paths]
            open_ones = list(filter(None, upcoming))
            if not open_ones:
                break
            decision = next((each for each in open_ones if each.condition), open_ones[0])
            if decision.condition:
                sides = [decision.condition.holds(path.sizes) for path in paths]
            else:
                sides = [any(_script(path.decisions)[number : number + 1]) for path in paths]
            before = number
            settled, number = settled | {decision.condition}, number + (decision.condition is None)
            if len(set(sides)) == 2:
                if_true, if_false = (
                    self._tree(
                        [path for path, side in zip(paths, sides, strict=True) if side == wanted],
                        settled,
                        number,
                        found,
                    )
                    for wanted in (True, False)
                )
                if either := self._for_both(decision, if_true, if_false):
                    return either
                found.append(Branch(decision, before, if_true, if_false))
                return found[-1]
        return paths[0]

    def _for_both(self, decision: Decision, a: Branch | Path, b: Branch | Path) -> Path | None:
        """One path, if the condition changes nothing."""
        if self._keeps_idle or not (decision.condition and decision.place):
            return None
        if not (isinstance(a, Path) and isinstance(b, Path)):
            return None
        usual, other = (a, b) if decision.condition.holds(self._paths[0].sizes) else (b, a)
        pool = self._prober.pool(decision.condition.constants)
        guards = other.guards()
        taking = (s for s in pool if other.takes(s) and all(each.holds(s) for each in guards))
        if not serves_for(usual, other, [other.sizes, *taking]):
            return None
        self._dropped_idle = True
        rest = [each for each in usual.decisions if each.condition != decision.condition]
        return replace(usual, decisions=rest, lines=a.lines | b.lines, tests=a.tests | b.tests)

    def _next_decision(
        self, path: Path, settled: frozenset[object], number: int
    ) -> Decision | None:
        values = 0
        for decision in self._route(path.decisions, path.sizes):
            values += decision.condition is None
            if values > number or (decision.condition and decision.condition not in settled):
                return decision
        return None

    def _repairs(self, branches: Sequence[Branch]) -> list[Repair]:
        repairs = [*self._lessons.repairs, *(each for path in self._paths for each in path.repairs)]
        if self._lessons.takes_export_form:
            detail = "The model is traced in the form that it takes for export"
            repairs.append(Repair(kind="mode", detail=detail))
        for decision in (branch.decision for branch in branches):
            subject = f"`{decision.condition}`" if decision.condition else "a condition on values"
            where = decision.place.short if decision.place else None
            detail = f"Both sides of {subject} are in the file"
            repairs.append(Repair(kind="branch", detail=detail, where=where))
        detail = "A check that only raises an error is left out"
        repairs += [
            Repair(kind="assertion", detail=detail, where=p.short) for p in self._checks if p
        ]
        return list(dict.fromkeys(repairs))
