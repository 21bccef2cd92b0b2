"""Which candidates `optimize` tries, the likeliest gains first, for as long as time allows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from truecast import memory
from truecast.errors import UsageError
from truecast.passes.network import reason_for
from truecast.search.bench import Bench
from truecast.search.candidates import Entry
from truecast.search.clock import Clock
from truecast.search.evidence import Evidence
from truecast.search.fidelity import Fidelity
from truecast.search.fitting import Fitting
from truecast.search.ladder import climb
from truecast.search.proof import Proof
from truecast.search.rewritten import Rewritten
from truecast.search.savings import products
from truecast.search.tuning import Tuner
from truecast.settings import EXACT, Settings
from truecast.targets import SEARCHED, Target
from truecast.targets.hardware import CPU

_SHARE_OF_MEMORY = 0.6
_LEAVES_ROOM = 0.4  # the outlook of a file in bf16, under which int8 can be added to it
_LAST_STEPS_SECONDS = 15
_SHARE_FOR_STOCK = 0.2  # their int8 seldom beats a file made to measure
_BUILD_SECONDS = 10  # beside running the samples, of which a calibration does several rounds
_CALIBRATION_ROUNDS = 4
_TUNING_CALL_COUNT = 100


class Exploration:
    def __init__(
        self,
        bench: Bench,
        proof: Proof,
        settings: Settings,
        clock: Clock,
        progress: Callable[[str], None],
    ) -> None:
        self.notes: list[str] = []
        self._bench = bench
        self._shop = bench.shop
        self._proof = proof
        self._settings = settings
        self._clock = clock
        self._progress = progress
        self._rewritten: Rewritten | None = None
        self._starts: dict[str, Entry] = {}
        """For each target, its fastest file in floats that was made from the draft."""
        self._skipped: list[str] = []

    @contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        """A speed-up that cannot be made costs itself, and not the verified files beside it."""
        try:
            with memory.ceiling(_SHARE_OF_MEMORY):
                yield
        except UsageError:
            raise
        except Exception as error:
            self.notes.append(f"{what}: {reason_for(error)}.")

    def exact(self, targets: Sequence[Target], plain: Entry) -> None:
        if self._clock.left > 0:
            with self._optional("The graph was not rewritten"):
                if any(t.name in SEARCHED for t in targets) and self._bench.rewritten.draft:
                    self._rewritten = self._bench.rewritten
        for target in targets:
            is_made = target is plain.target
            if is_made:
                self._bench.enter(plain)
            if self._rewritten and target.name in SEARCHED:
                entry = self._shop.entry(target, EXACT)
                entry.variant = "rewritten" if is_made else ""
                if self._bench.enter(entry, self._rewritten.draft).rejection:
                    entry.variant = "rewritten"  # the plain file takes its id
                else:
                    self._starts[target.name] = entry
            if not (is_made or target.name in self._starts):
                self._bench.enter(self._shop.entry(target, EXACT))

    def lossy(
        self, wanted: Sequence[tuple[Target, str]], evidence: Evidence, fidelity: Fidelity
    ) -> None:
        splits = fidelity.calibration, evidence.choice
        self._fitting = Fitting(
            self._bench, self._proof, *splits, fidelity.metrics, self._progress, self._clock
        )
        call = self._proof.prober.call_seconds
        self._clock.reserve += _LAST_STEPS_SECONDS
        entries = {(t.name, p): self._shop.entry(t, p) for t, p in wanted}
        for entry in (each for each in entries.values() if each.precision != "bf16"):
            self._bench.begin(entry)
        screening_seconds = _BUILD_SECONDS + call * len(evidence.choice)
        deferred = []
        for entry in (each for each in entries.values() if each.precision != "int8"):
            # A tuned file usually beats dynamic int8, so it goes first if only one of them fits.
            is_short = self._clock.left < self._tuning_seconds + 3 * screening_seconds
            if entry.precision == "int8-dynamic" and is_short:
                deferred.append(entry)
            else:
                self._try(entry, screening_seconds)
        in_int8 = [target for target, precision in wanted if precision == "int8"]
        if starts := [
            self._starts[each.name]
            for each in in_int8
            if each.name in self._starts and self._starts[each.name].device == CPU
        ]:
            with self._optional("No file was made to measure"):
                self._tune(starts, evidence, fidelity)
        for entry in deferred:
            self._try(entry, screening_seconds)
        if any(each.steps and each.precision == "int8" for each in self._bench.passing):
            self._clock.cut_to(_SHARE_FOR_STOCK * self._settings.time_budget)
        for target in reversed(in_int8):
            seconds = 3 * _BUILD_SECONDS + _CALIBRATION_ROUNDS * call * len(evidence.calibration)
            entry = entries[target.name, "int8"]
            self._try(entry, _BUILD_SECONDS if self._shop.has_begun(entry) else seconds)
        if self._skipped:
            self.notes.append(
                f"The time budget left no room for {', '.join(self._skipped)}; "
                f"--time-budget is {self._settings.time_budget:g} s."
            )

    @property
    def _tuning_seconds(self) -> float:
        """The least for a first tuned file. The surveys shrink to the time that is left."""
        return 3 * _BUILD_SECONDS + _TUNING_CALL_COUNT * self._proof.prober.call_seconds

    def _try(self, entry: Entry, seconds: float) -> None:
        target, precision = entry.target, entry.precision
        if self._clock.left < seconds:
            self._skipped.append(entry.id)
            return
        if target.is_symmetric and precision == "int8":
            self._fitting.tries(target, self._settings.seed, is_last_resort=False)
            return
        # The runtimes' own quantizers know the plain file's forms best.
        from_draft = precision == "bf16" and target.name in self._starts
        self._bench.enter(entry, self._rewritten.draft if self._rewritten and from_draft else None)
        if from_draft and not entry.rejection and (entry.outlook or 0) < _LEAVES_ROOM:
            self._starts[target.name] = entry

    def _tune(self, starts: Sequence[Entry], evidence: Evidence, fidelity: Fidelity) -> None:
        rewritten, timed_on = self._rewritten, self._bench.timed_on
        assert rewritten is not None
        if self._clock.left < self._tuning_seconds:
            self._skipped.append("a file made to measure")
            return
        self._progress("Surveying the layers")
        tuner = Tuner(
            rewritten,
            fidelity.calibration,
            evidence.choice,
            fidelity.metrics,
            self._shop,
            self._clock,
            self._settings.seed,
        )
        network = rewritten.network_at(timed_on.sizes)
        work = products(network, [torch.from_numpy(each) for each in timed_on.inputs])
        # A few photos would let it drop whatever they happen not to need.
        may_restructure = not evidence.is_demonstration
        climb(tuner, self._bench, starts, work, self._clock, may_restructure, self._progress)
