"""`export`: exactly what was asked for, or an error."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from truecast.errors import CheckError, UsageError
from truecast.extras import require
from truecast.search.candidates import Entry
from truecast.search.choice import first_to_pass
from truecast.search.evidence import FEWEST, Stored
from truecast.search.fitting import LARGE_BYTES, Fitting
from truecast.search.job import Job
from truecast.settings import EXACT, Settings
from truecast.targets import TARGETS, Target
from truecast.targets.hardware import CPU
from truecast.targets.runnable import FORMATS

_SHARES_OF_SIZE = {EXACT: 1.0, "fp16": 0.5, "bf16": 0.5, "w4": 0.15}
_LIKELY_TO_PASS = 0.8


def _wanted(settings: Settings) -> list[tuple[Target, str]]:
    precisions = settings.precision or [EXACT]
    return [(target, each) for target in Export.targets(settings) for each in precisions]


class Export(Job):
    command = "export"
    is_search = False

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        for target, precision in _wanted(settings):
            if precision not in target.precisions:
                raise UsageError(f"the target {target.name} has no precision {precision}")
            for module in target.needs(precision):
                require(module, f"{precision} for {target.name}")

    @classmethod
    def targets(cls, settings: Settings) -> list[Target]:
        return [TARGETS[name] for name in settings.target or ["onnx"]]

    @classmethod
    def file_names(cls, settings: Settings) -> dict[str, str]:
        targets = {f"{target.label}-{precision}": target for target, precision in _wanted(settings)}
        given = settings.file_name
        if isinstance(given, str) and len(targets) == 1 and Path(given).suffix in FORMATS:
            given = dict.fromkeys(targets, given)
        if not isinstance(given, dict):
            return super().file_names(settings)
        for key, name in given.items():
            if key not in targets:
                raise UsageError(
                    f"--file-name is given for {key!r}, but the ids are {list(targets)}"
                )
            if not name.endswith(
                suffix := Path(f"_{targets[key].suffix_on(settings.device)}").suffix
            ):
                raise UsageError(f"the file of {key} must end in {suffix}, unlike {name}")
        if len(set(given.values())) < len(given):
            raise UsageError("--file-name gives two files one name")
        return given

    def _copies_on_disk(self) -> float:
        others = (p for target, p in _wanted(self._settings) if (target.name, p) != ("onnx", EXACT))
        return 1 + sum(_SHARES_OF_SIZE.get(precision, 0.25) for precision in others)

    def run(self) -> Entry:
        wanted = _wanted(self._settings)
        lossy = [precision for _, precision in wanted if precision != EXACT]
        if "bf16" in lossy and self._settings.device == CPU and not self._shop.hardware.has_bf16:
            raise UsageError("this CPU has no bf16, so a file in it cannot be verified here")
        has_choice = any(p == "int8" and not target.reads_programs for target, p in wanted)
        shortage = self._read("choice" if has_choice else "calibration") if lossy else None
        if "int8" in lossy and not (self._evidence and self._evidence.calibration):
            raise UsageError(f"int8 is calibrated on real data: pass at least {FEWEST} samples")
        self._require_verifiable(lossy, shortage)
        self._establish()
        if lossy and not shortage:
            self._require_verifiable(lossy, shortage := self._prepare_evaluation())
        made = [self._make(*each, has_verdict=not shortage) for each in wanted]
        if shortage:
            self.notes.append(f"The lossy files are unverified: {shortage}.")
        return made[0]

    def _require_verifiable(self, lossy_precisions: list[str], obstacle: str | None) -> None:
        if obstacle and not self._settings.allow_unverified:
            raise CheckError(
                f"a file in {lossy_precisions[0]} cannot be verified: {obstacle}; pass more data, "
                "or --allow-unverified to write it all the same"
            )

    def _make(self, target: Target, precision: str, has_verdict: bool) -> Entry:
        bench = self._bench
        for entry in (self._exact, *bench.entries):  # nothing is timed, so none need stay loaded
            self._shop.release(entry)
        if precision == EXACT and (folded := self._folded(target)):
            return folded
        if (target, precision) == (self._exact.target, EXACT):
            return bench.enter(self._exact)
        if precision == "int8":
            tries = self._in_int8(target, has_verdict)
        else:
            tries = [bench.enter(self._shop.entry(target, precision), explain=True)]
        passing = [entry for entry in tries if not entry.rejection]
        needs_verdict = has_verdict and precision != EXACT
        best = first_to_pass(bench, passing) if needs_verdict else next(iter(passing), None)
        if best is None:
            last = next(entry for entry in reversed(tries) if entry.rejection)
            raise CheckError(f"{last.id} is rejected: {last.rejection}")
        for number, entry in enumerate(tries, 1):
            if entry is not best:
                entry.variant = f"try{number}"
                if not entry.rejection:
                    entry.deselect(f"{best.id} passed first")
        return best

    def _folded(self, target: Target) -> Entry | None:
        """Embedded preprocessing goes into the first layer, if the rewritten graph passes."""
        if not self._settings.embed_preprocessing or target.reads_programs:
            return None
        try:
            draft = self._bench.rewritten.draft
        except Exception:  # PyTorch's own passes raise all sorts, and the plain file will do
            return None
        if (entry := self._bench.enter(self._shop.entry(target, EXACT), draft)).rejection:
            entry.variant = "rewritten"
        return None if entry.rejection else entry

    def _holds_over_ranges(self, entry: Entry) -> bool:
        if not entry.rejection and entry.inputs is None:
            self._bench.judge_ranges(entry)
        return not (entry.rejection or entry.range_failure)

    def _in_int8(self, target: Target, has_verdict: bool) -> list[Entry]:
        """The runtime's own quantizer first, unless the model is too large for it."""
        assert self._evidence is not None
        if target.reads_programs:
            return [self._bench.enter(self._shop.entry(target, "int8"))]
        is_large, seed = self._subject.weight_bytes > LARGE_BYTES, self._settings.seed
        has_own = not (is_large or target.is_symmetric)
        tries = [self._bench.enter(self._shop.entry(target, "int8"))] if has_own else []
        likely = [e for e in tries if not e.rejection and (e.outlook or 0) < _LIKELY_TO_PASS]
        if likely and (not has_verdict or self._holds_over_ranges(likely[0])):
            return tries
        splits = self._fidelity.calibration, self._evidence.choice
        metrics = self._fidelity.metrics if self._evidence.choice and not is_large else None
        fitting = Fitting(self._bench, self._proof, *splits, metrics, self._progress)
        tries += fitting.tries(target, seed, is_last_resort=not tries)
        if not has_verdict or is_large or any(map(self._holds_over_ranges, tries)):
            return tries
        if not any(entry.range_failure for entry in tries):
            return tries
        # Calibrated on other sizes too, the layers whose inputs grow with them stay in floats.
        calibration, choice = map(self._add_range_samples, splits)
        fitting = replace(fitting, calibration=calibration, choice=choice)
        return tries + fitting.tries(target, seed, is_last_resort=False)

    def _add_range_samples(self, split: Sequence[Stored]) -> list[Stored]:
        points = (
            self._create_range_sampler(split).build_samples(self._settings.verify_at, split).points
        )
        return [*(sample for point in points for sample in point.samples[:4]), *split]
