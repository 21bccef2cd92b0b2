"""The sides of conditions that no probe takes.

Each is checked with its condition negated, both in the eager model and in a copy of the file.
"""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from truecast.capture.eager import Eager, Rejected
from truecast.capture.negating import Negation, negations, time_limit
from truecast.capture.probing import Probe
from truecast.capture.program import Fork
from truecast.checks.store import save_arrays
from truecast.errors import ExportError, WorkerError
from truecast.search.candidates import Entry, Workshop
from truecast.search.judge import Judge, Miss
from truecast.spec import Array
from truecast.targets.onnx.files import save
from truecast.targets.onnx.forks import count_sides, present, swap_sides

_MOST_DETOURS = 32
_SECONDS_A_DETOUR = 20
_SLOWER, _GRACE_SECONDS = 20, 1  # a negated call that takes longer than that is taken not to end

Side = tuple[str, int]
"""A fork's name, and one of its two sides."""


@dataclass(frozen=True)
class _Detour:
    forks: tuple[Fork, ...]
    negations: tuple[Negation, ...]
    sides: Mapping[Probe, set[Side]]
    """Those that each probe takes. Its outputs are the negated model's."""

    @contextmanager
    def taken(self) -> Iterator[None]:
        with ExitStack() as stack:
            for negation in self.negations:
                stack.enter_context(negation())
            yield


class Unreached:
    def __init__(self, eager: Eager, shop: Workshop) -> None:
        self.unchecked: dict[Fork, str] = {}
        """With the reason."""
        self._eager = eager
        self._shop = shop
        self._detours: list[_Detour] = []
        self._names: list[str] = []

    @property
    def negated(self) -> list[Fork]:
        return list(dict.fromkeys(each.forks[-1] for each in self._detours))

    def explore(self, exact: Entry, forks: Collection[Fork], probes: Sequence[Probe]) -> None:
        """Finds the detours on which the exact file matches. The rest is left `unchecked`."""
        by_name = {fork.name: fork for fork in forks}
        self._names = present(ir.load(exact.path), by_name)
        if not self._names:
            return
        routes = [_Detour((), (), self._run(exact, (), probes)[1])]
        reasons: dict[str, str] = {}

        def lacking() -> list[str]:
            seen = {side for each in routes for sides in each.sides.values() for side in sides}
            return [name for name in self._names if not {(name, 0), (name, 1)} <= seen]

        for route in routes:  # which grows meanwhile, since a side may hold more conditions
            for name in lacking():
                fork = by_name[name]
                if name in lacking() and fork not in route.forks and len(routes) <= _MOST_DETOURS:
                    found = self._detour(exact, route, fork)
                    if isinstance(found, _Detour):
                        routes.append(found)
                    elif found:
                        reasons.setdefault(name, found)
        self._detours = routes[1:]
        default = "it could not be made to take it"
        self.unchecked = {by_name[name]: reasons.get(name, default) for name in lacking()}

    def _detour(self, exact: Entry, route: _Detour, fork: Fork) -> _Detour | str | None:
        """From this route to the fork's other side; or else why not, if the file is the cause."""
        reaching = [p for p, sides in route.sides.items() if fork.name in dict(sides)]
        if not (reaching and fork.line):
            return None
        with route.taken():
            ways = negations(fork.line, lambda: self._eager(reaching[0].inputs))
        reason = None
        for negation in ways:
            detour = _Detour((*route.forks, fork), (*route.negations, negation), {})
            with detour.taken():
                probes = list(self._answered(reaching))
            if not probes:
                continue
            outputs, sides = self._run(exact, detour.forks, probes)
            detour = replace(detour, sides=sides)
            if not (miss := self._judged(detour, outputs)):
                return detour
            reason = reason or f"with the condition negated, the file is not the model: {miss}"
        return reason

    def _answered(self, probes: Sequence[Probe]) -> Iterator[Probe]:
        """A side that was not meant for an input may fail on it, or give nothing finite."""
        folder, seconds = self._shop.new_folder(), 0.0
        for number, probe in enumerate(probes):
            try:
                with time_limit(_GRACE_SECONDS + _SLOWER * probe.seconds):
                    outputs = self._eager(probe.inputs)
            except (Rejected, ExportError) as error:
                if isinstance(error.__cause__, TimeoutError):
                    return
                continue
            if all(np.isfinite(each).all() for each in outputs):
                yield replace(probe, outputs_file=save_arrays(folder / str(number), outputs))
            if (seconds := seconds + probe.seconds) > _SECONDS_A_DETOUR:
                return

    def _results(self, twin: Entry, probes: Sequence[Probe]) -> list[list[Array] | str]:
        try:
            return list(self._shop.run(twin, [probe.inputs_file for probe in probes]))
        except WorkerError as error:
            return [str(error)] * len(probes)
        finally:
            self._shop.release(twin)
            shutil.rmtree(twin.folder)

    def _run(
        self, exact: Entry, swapped: Collection[Fork], probes: Sequence[Probe]
    ) -> tuple[list[list[Array] | str], dict[Probe, set[Side]]]:
        model, twin = ir.load(exact.path), replace(exact, folder=self._shop.new_folder())
        count_sides(model, self._names)
        swap_sides(model, [fork.name for fork in swapped])
        save(model, twin.path)
        results = self._results(twin, probes)
        counts = (np.zeros((0, 2)) if isinstance(each, str) else each.pop() for each in results)
        sides = [{(self._names[row], int(k)) for row, k in np.argwhere(each)} for each in counts]
        return results, dict(zip(probes, sides, strict=True))

    def _judged(self, detour: _Detour, results: Sequence[list[Array] | str]) -> Miss | None:
        with detour.taken():
            return Judge(self._eager, list(detour.sides)).exact(results, [])

    def check(self, entry: Entry, source: Path, build: Callable[[Entry, Path], None]) -> str | None:
        """Takes the same detours in another exact file, which `build` made from this source."""
        for detour in self._detours:
            model, folder = ir.load(source), self._shop.new_folder()
            swap_sides(model, [fork.name for fork in detour.forks])
            save(model, folder / source.name)
            twin = replace(entry, folder=self._shop.new_folder())
            build(twin, folder / source.name)
            results = self._results(twin, list(detour.sides))
            shutil.rmtree(folder)
            if miss := self._judged(detour, results):
                return f"with {detour.forks[-1]} negated, {miss}."
        return None
