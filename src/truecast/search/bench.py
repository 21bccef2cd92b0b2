"""The candidates of one run, and what is done to each: build, check, screen, time, judge."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from truecast.bundle.manifest import Timing
from truecast.capture.probing import Probe
from truecast.checks.statistics import estimate_latencies
from truecast.errors import CheckError, WorkerError
from truecast.passes.network import reason_for
from truecast.search.candidates import Entry, Workshop
from truecast.search.evidence import Evidence
from truecast.search.fidelity import Fidelity
from truecast.search.judge import Miss
from truecast.search.proof import Proof
from truecast.search.range_enforcement import enforce_ranges
from truecast.search.range_samples import RangeSamples
from truecast.search.rewritten import Draft, Rewritten
from truecast.search.timing import ROUNDS, Timer, build_timings, interleaved
from truecast.spec import clamp_sizes
from truecast.targets import CALIBRATED, Recipe
from truecast.workers.tasks import time_calls

_FIRST_ROUNDS = 3
_CONTENDER = 1.25  # times the fastest of its kind, beyond which more rounds would change nothing


class Bench:
    def __init__(
        self,
        proof: Proof,
        exact: Entry,
        shop: Workshop,
        evidence: Evidence | None,
        fidelity: Callable[[], Fidelity],
        get_range_samples: Callable[[], RangeSamples],
        keeps_opset: Callable[[Draft | None], bool],
        progress: Callable[[str], None],
    ) -> None:
        self.shop = shop
        self.entries: list[Entry] = []
        self.timed_on: Probe = proof.prober.example
        self.pytorch_timing: Timing | None = None
        self.sensitivity: dict[str, float] = {}
        self._is_provable = not proof.doubt()
        self._drafts: dict[Entry, Draft | None] = {}
        self._guarded: set[Entry] = set()
        self._proof = proof
        self._exact = exact
        self._evidence = evidence
        self._fidelity = fidelity
        self._get_range_samples = get_range_samples
        self._keeps_opset = keeps_opset
        self._progress = progress

    @property
    def passing(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.rejection]

    @contextmanager
    def may_reject(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            entry.rejection = str(error)
        if entry.rejection:
            self.shop.release(entry)

    def _recipe(self, entry: Entry, draft: Draft | None) -> Recipe:
        is_calibrated = not (draft and draft.plan) and entry.precision in CALIBRATED
        samples = self._fidelity().calibration if self._evidence and is_calibrated else []
        inputs = entry.inputs or self._proof.eager.inputs
        return Recipe(
            precision=entry.precision,
            calibration=tuple(sample.inputs_file for sample in entry.select_accepted(samples)),
            weight_bits=self.shop.weight_bits(entry.target),
            plan=draft.plan if draft else None,
            keeps_opset=self._keeps_opset(draft),
            device=entry.device,
            inputs=tuple(inputs),
            usual_sizes=clamp_sizes(inputs, self.timed_on.sizes),
            plugin_libraries=self.shop.plugin_libraries,
        )

    def begin(self, entry: Entry) -> Entry:
        """Build it from the exact file meanwhile, unless it is tied to its machine."""
        if not (entry.target.reads_programs or entry.target.is_symmetric):
            self.shop.begin(entry, self._exact.path, self._recipe(entry, None))
        return entry

    def build(self, entry: Entry, draft: Draft | None) -> None:
        """From the draft, or else from the exact file or the program."""
        self._drafts[entry] = draft
        draft = self._program(entry) if entry.target.reads_programs else draft
        entry.steps = list(draft.steps if draft else ())
        self._build_from(draft, entry, draft.graph if draft else self._exact.path)

    def _build_from(self, draft: Draft | None, entry: Entry, source: Path) -> None:
        self.shop.build(entry, source, self._recipe(entry, draft), self._exact.size_bytes)

    @cached_property
    def rewritten(self) -> Rewritten:
        self._progress("Rewriting the graph")
        return Rewritten(self._proof, self.shop)

    def _program(self, entry: Entry) -> Draft:
        try:
            return self.rewritten.get_program(entry.inputs or self._proof.eager.inputs)
        except Exception as error:
            raise WorkerError(f"could not be made one program: {reason_for(error)}") from error

    def _cause(self, entry: Entry, miss: Miss) -> str:
        if not entry.target.reads_programs:
            return self._proof.explain(entry, miss)
        branches = (each.decision for each in self._proof.capture.branches)
        conditions = ", ".join(f"`{each.condition}`" for each in branches)
        return conditions and (
            f" A program holds only one side of {conditions}.\nTo fix it: narrow the ranges."
        )

    def enter(self, entry: Entry, draft: Draft | None = None, explain: bool = False) -> Entry:
        """Build and check it, and screen it if there are choice samples."""
        with self.may_reject(entry):
            if entry is not self._exact:
                self._progress(f"Building {entry.id}")
                self.build(entry, draft)
                if miss := self._proof.check(entry):
                    cause = self._cause(entry, miss) if explain and entry.is_exact else ""
                    entry.rejection = f"{miss}.{cause}"
                elif entry.is_exact:
                    source = draft.graph if draft else self._exact.path
                    build = partial(self._build_from, draft)
                    entry.rejection = self._proof.unreached.check(entry, source, build)
            if self._evidence and self._evidence.choice and not (entry.is_exact or entry.rejection):
                entry.rejection = self._fidelity().screen(entry)
        entry.is_verified = entry.is_exact and self._is_provable
        self.entries.append(entry)  # only now, so that one whose checks broke off cannot win
        return entry

    def judge_ranges(self, entry: Entry) -> None:
        """Find the ranges over which a lossy file holds; reject it if none excludes a failure."""
        entry.inputs = declared = self._proof.eager.inputs
        if not self._proof.eager.axes:
            return
        samples = self._get_range_samples()
        self._progress(f"Evaluating {entry.id} across the ranges of its dynamic axes")
        with self.may_reject(entry):
            result = self._fidelity().judge_ranges(entry, declared, samples)
            entry.inputs, entry.range_failure = result.inputs, result.failure
            can_keep_file = result.inputs == declared or entry.target.can_narrow_in_place(
                entry.device
            )
            if result.is_usable and not can_keep_file:
                self.shop.release(entry)  # the ranges are compiled into its file
                self.build(entry, self._drafts[entry])
                result = self._fidelity().judge_ranges(entry, result.inputs, samples)
                result = replace(
                    result, is_usable=result.inputs == entry.inputs and not result.failure
                )
            entry.range_losses = result.checks
            if not result.is_usable:
                entry.rejection = f"outside the budget {result.failure or entry.range_failure}"

    def guard(self, entry: Entry) -> None:
        """Make its file raise outside its ranges."""
        if entry not in self._guarded:
            inputs = entry.inputs or self._proof.eager.inputs
            enforce_ranges(self.shop, entry, inputs, self._proof.prober.probes)
            self._guarded.add(entry)

    def give_verdict(self, entry: Entry, finalists: int) -> None:
        self._progress(f"Judging {entry.id} on unseen samples")
        with self.may_reject(entry):
            try:
                self.guard(entry)  # first, so that the verdict is on the file that ships
            except CheckError as error:
                raise WorkerError(str(error)) from error
            entry.rejection = self._fidelity().verdict(entry, finalists)
            entry.is_verified = not entry.rejection and self._is_provable

    def _timer(self, entry: Entry) -> Timer:
        def turn(seconds: float) -> list[float]:
            with self.may_reject(entry):
                return self.shop.time(entry, self.timed_on.inputs_file, seconds)
            return []

        return turn

    def rounds(self, entries: Sequence[Entry], count: int) -> dict[Entry, list[float]]:
        return interleaved({entry: self._timer(entry) for entry in entries}, count)

    def time(self) -> None:
        """All for a few rounds beside PyTorch, then those that could still win for the rest."""
        self._progress("Timing")
        timers: dict[Entry | None, Timer] = {entry: self._timer(entry) for entry in self.passing}
        with self._proof.eager.bare(self.timed_on.inputs) as call:
            first = interleaved({**timers, None: partial(time_calls, call)}, _FIRST_ROUNDS)
        latencies = estimate_latencies(first)
        times = {entry: latency for entry, latency in latencies.items() if entry}
        contenders = [
            entry
            for entry, time in times.items()
            if time < _CONTENDER * min(t for e, t in times.items() if e.is_exact >= entry.is_exact)
        ]
        if len(contenders) > 1:
            for entry, more in self.rounds(contenders, ROUNDS - _FIRST_ROUNDS).items():
                first[entry] += more
        timings = build_timings(first, baseline=None)
        self.pytorch_timing = timings[None]
        for entry in times:
            entry.timing = timings[entry]
