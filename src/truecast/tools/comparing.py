"""The full check of finished files against a reference."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from truecast.bundle.keepsakes import INPUTS, PYTORCH
from truecast.capture.eager import Rejected
from truecast.capture.paths import Explorer
from truecast.capture.probing import Probe, Prober
from truecast.capture.program import Path as TracedPath
from truecast.checks.budgets import Budget, get_limit
from truecast.checks.exact import compare, form_problem
from truecast.checks.losses import OutputMetric
from truecast.checks.values import TYPICAL
from truecast.errors import ExportError, WorkerError
from truecast.search import probes
from truecast.search.candidates import Workshop
from truecast.search.evidence import Evidence
from truecast.search.fidelity import CONSTANT_OUTPUTS, Fidelity
from truecast.search.judge import Judge, has_unsteady_output, is_unsteady, unchanging_outputs
from truecast.search.output_metrics import resolve_output_kinds
from truecast.search.range_samples import RangeSampler
from truecast.search.reference_outputs import ReferenceOutputs
from truecast.search.subject import Subject
from truecast.settings import Kind, VerifySettings
from truecast.spec import (
    InputSpec,
    OutputSpec,
    accepts_sizes,
    describe_ranges,
    describe_sizes,
    free_axes,
    replace_axes,
    sizes_of,
)
from truecast.tools.against import FileModel, adapted
from truecast.tools.departure import first_departure
from truecast.tools.deployed import Deployed
from truecast.tools.figures import figures
from truecast.tools.placed import Placed, placed
from truecast.tools.rechecking import kept_probes, recheck
from truecast.tools.results import FileVerdict, OutputCheck

_ENOUGH_VALUES = 16  # in an output, for its relative error to be steady
_GROSS, _TIMES_WORSE = 0.3, 10
_RELATIVE_ERROR = OutputMetric(Budget(output="", kind="tensor", limit=1))


def resolve_limits(
    file: Deployed, outputs: Sequence[OutputSpec], stated: Mapping[Kind, float]
) -> dict[str, float]:
    """Return each output's limit: the stated one, else the one that its bundle was made with."""
    losses = file.artifact.losses if file.artifact else []
    limits = {}
    for spec in outputs:
        stored = {e.budget.kind: e.budget.limit for e in losses if e.budget.output == spec.name}
        limits[spec.name] = get_limit(spec.kind, stated, default=get_limit(spec.kind, stored))
    return limits


def verdict_on_samples(entry: Placed, fidelity: Fidelity, evidence: Evidence) -> dict[str, Any]:
    if not fidelity.metrics.can_fail:
        return {"status": "unverified", "reason": CONSTANT_OUTPUTS}
    problem = fidelity.verdict(entry, finalists=1)
    return {
        "status": "failed" if problem else "passed",
        "reason": problem or f"inside the budget on {len(evidence.verdict)} samples",
        "losses": entry.losses,
        "accuracy": entry.accuracy,
    }


def report_shortage(shortage: str) -> dict[str, Any]:
    return {"status": "unverified", "reason": f"it is lossy, and {shortage}"}


@dataclass
class _Probed:
    checks: list[OutputCheck] = field(default_factory=list)
    misses: dict[Probe, str] = field(default_factory=dict)
    faults: dict[Probe, str] = field(default_factory=dict)
    """The misses that even a lossy file may not make."""
    excused: set[Probe] = field(default_factory=set)
    errors: dict[str, dict[Probe, float]] = field(default_factory=lambda: defaultdict(dict))
    """By output, the relative error on each probe of usual values."""

    def outlier(self) -> str | None:
        """Rounding errs about alike at every size. A branch that was left out does not."""
        for name, errors in self.errors.items():
            least, worst = min(errors.values()), max(errors, key=errors.__getitem__)
            if errors[worst] > max(_GROSS, _TIMES_WORSE * least):
                return (
                    f"on {worst}, output {name!r} is off by {errors[worst]:.0%}, and elsewhere by "
                    f"{least:.1%}, so it may lack a branch; narrow its sizes with --input"
                )
        return None


class Comparison:
    """Of files that are fed alike."""

    def __init__(
        self,
        first: Deployed,
        subject: Subject,
        settings: VerifySettings,
        shop: Workshop,
        progress: Callable[[str], None],
    ) -> None:
        self.notes: list[str] = []
        self._first = first
        self._subject = subject
        self._eager = subject.eager
        self._settings = settings
        self._shop = shop
        self._progress = progress
        self._data = subject.data()
        self._references = ReferenceOutputs(subject.eager)
        self._paths: Sequence[TracedPath] = ()

    @cached_property
    def _prober(self) -> Prober:
        self._progress("Probing the reference")
        eager = self._eager
        prober = Prober(eager, self._shop.new_folder(), self._settings.seed)
        probes.probe_sizes(prober, self._settings.verify_at)
        if self._data is not None:
            probes.probe_samples(prober, self._evidence.all_samples)
            self._references.add_probes(prober.probes)
        capture = None
        try:
            if not isinstance(eager.model, FileModel):
                capture = Explorer(eager, prober, self._progress).capture()
        except ExportError:
            self.notes.append("The model cannot be captured, so no probe is aimed at its branches.")
        self._paths = capture.paths if capture else ()
        self._reach, _ = probes.probe_values(eager, prober, capture)
        for name in eager.axes:
            if len({each.sizes[name] for each in prober.probes}) == 1:
                self.notes.append(
                    f"The reference takes one size of {name!r}, so no other was checked."
                )
        return prober

    @cached_property
    def _outputs(self) -> list[OutputSpec]:
        given = self._settings.judge_as
        judged = self._subject.with_kinds(self._prober.outputs(), given)
        stated = [each.kind for each in self._first.outputs] if self._first.manifest else []
        if not isinstance(given, str) and len(stated) == len(judged):
            judged = [
                spec if spec.name in (given or ()) else spec.model_copy(update={"kind": kind})
                for spec, kind in zip(judged, stated, strict=True)
            ]
        settings = self._settings
        if stated and not given:  # a bundle's plain tensor was judged as one
            settings = settings.model_copy(update={"judge_as": "tensor"})
        return resolve_output_kinds(judged, self._prober.probes, settings)

    @cached_property
    def _evidence(self) -> Evidence:
        assert self._data is not None
        self._progress("Reading the data")
        self.notes += self._data.notes
        use = self._first.manifest.data if self._first.manifest else None
        folder, seen = self._shop.new_folder(), use.fitted_on if use else ()
        return Evidence(
            self._data, self._eager.inputs, folder, self._settings.seed, "verdict", seen
        )

    def _get_accepted_inputs(self, entry: Placed) -> list[InputSpec]:
        """Return the reference's inputs, with the ranges to which the file was narrowed."""
        artifact = entry.deployed.artifact
        own_axes = free_axes(artifact.inputs or ()) if artifact else {}
        axes = {
            name: axis.intersect(own_axes[name].low, own_axes[name].high)
            for name, axis in self._eager.axes.items()
            if name in own_axes
        }
        return replace_axes(self._eager.inputs, axes)

    def _probed(self, entry: Placed) -> _Probed:
        inputs = self._get_accepted_inputs(entry)
        probed = _Probed()
        found = [probe for probe in self._prober.probes if accepts_sizes(inputs, probe.sizes)]
        judge = Judge(self._eager, found)
        results = self._shop.run(entry, [probe.inputs_file for probe in found])
        for probe, outputs in zip(found, results, strict=True):
            if isinstance(outputs, str):
                probed.misses[probe] = probed.faults[probe] = f"the runtime fails: {outputs}"
                continue
            graded = judge.checks(probe, outputs, may_excuse=entry.is_exact and not probed.misses)
            is_usual = probe.style in (TYPICAL.name, self._prober.example.style)
            for spec, check, *pair in zip(
                self._outputs, graded, probe.outputs, outputs, strict=True
            ):
                grade, problem = str(check.grade), f"output {spec.name!r} {check.note}"
                if grade == "excused":
                    probed.excused.add(probe)
                elif grade == "miss":
                    probed.misses.setdefault(probe, problem)
                    if form_problem(*pair) and is_usual:
                        probed.faults.setdefault(probe, problem)
                    elif not entry.is_exact:
                        grade = "lossy"
                if is_usual and pair[0].size >= _ENOUGH_VALUES:
                    error = _RELATIVE_ERROR.compute_loss(pair[0], pair[1]).mean
                    probed.errors[spec.name][probe] = error
                stated = check.model_dump(include={"sizes", "values", "output", "note"})
                probed.checks.append(
                    OutputCheck(**stated, grade=grade, **figures(pair[0], pair[1], spec))
                )
        return probed

    def _is_the_bundles_model(self) -> bool:
        kept = kept_probes(self._first)
        try:
            pairs = (zip(p[PYTORCH], self._eager(p[INPUTS]), strict=True) for p in kept)
            return bool(kept) and not any(compare(*pair).problem for each in pairs for pair in each)
        except Rejected, ValueError:
            return False

    def _judge_on_data(self, entry: Placed) -> dict[str, Any]:
        inputs = self._get_accepted_inputs(entry)
        evidence = self._evidence.select_verdict(
            lambda sample: accepts_sizes(inputs, sizes_of(inputs, sample.shapes))
        )
        if evidence.shortage:
            return report_shortage(evidence.shortage)
        limits = resolve_limits(entry.deployed, self._outputs, self._settings.budget)
        fidelity = Fidelity(
            self._references, evidence, self._outputs, limits, self._shop, self._progress
        )
        self.notes += fidelity.metrics.notes
        result = verdict_on_samples(entry, fidelity, evidence)
        result["demonstration"] = evidence.is_demonstration
        if result["status"] != "passed" or not self._eager.axes:
            return result
        self._progress(f"Evaluating {entry.id} across the ranges of its dynamic axes")
        sampler = RangeSampler(
            self._references,
            evidence.verdict,
            self._prober,
            self._paths,
            self._shop.new_folder(),
            free_axes(inputs),
        )
        samples = sampler.build_samples(self._settings.verify_at, evidence.verdict)
        ranges = fidelity.judge_ranges(entry, inputs, samples)
        result["range_losses"] = ranges.checks
        if ranges.failure:
            return result | {"status": "failed", "reason": f"outside the budget {ranges.failure}"}
        result["reason"] += f", and for {describe_ranges(ranges.inputs)}"
        return result

    def _as_lossy(self, entry: Placed) -> dict[str, Any]:
        if self._data is not None:
            return self._judge_on_data(entry)
        if entry.deployed.artifact and not (self._settings.budget or self._settings.judge_as):
            if not self._is_the_bundles_model():
                return {"status": "failed", "reason": "it was made from another model than this"}
            again = recheck(entry, self._shop)
            return {"status": again.status, "reason": f"{again.reason}; --data would judge it anew"}
        reason = "it is lossy, and random probes are no evidence of its error: pass --data"
        return {"status": "unverified", "reason": reason}

    def _judged(self, entry: Placed, probed: _Probed) -> dict[str, Any]:
        checks, misses = probed.checks, probed.misses
        names = self._eager.output_names
        for probe, problem in (misses if entry.is_exact else probed.faults).items():
            cause = first_departure(self._eager, entry.file, probe) if entry.is_exact else ""
            return {
                "status": "failed",
                "reason": f"on {probe}, {problem}.{cause}",
                "checks": checks,
            }
        if reason := self._reach.describe_empty_outputs(self._prober.probes):
            return {"status": "unverified", "reason": reason, "checks": checks}
        if len(unchanging_outputs(self._prober.probes, names)) == len(names):
            reason = "the reference gives one answer to every probe, so no check could fail"
            return {"status": "unverified", "reason": reason, "checks": checks}
        if is_unsteady([each.grade for each in checks]) or has_unsteady_output(checks):
            reason = "the reference is so unsteady under rounding that nothing can be shown"
            return {"status": "unverified", "reason": reason, "checks": checks}
        if not entry.deployed.artifact and (outlier := probed.outlier()):
            return {"status": "unverified", "reason": outlier, "checks": checks}
        if misses or (self._data is not None and not entry.is_exact):
            return self._as_lossy(entry) | {"checks": checks}
        reason = f"it matches on {len(self._prober.generated_probes)} probes"
        if sample_count := sum(probe.is_sample for probe in self._prober.probes):
            reason += f" and {sample_count} of {len(self._evidence.all_samples)} samples"
        return {"status": "passed", "reason": reason, "checks": checks}

    def verdict(self, file: Deployed) -> FileVerdict:
        file = replace(file, is_lossy=True) if self._settings.lossy else file
        entry = placed(self._shop, file, adapted(file, self._subject))
        try:
            inputs = self._get_accepted_inputs(entry)
            for sizes in self._settings.verify_at:
                if (
                    sizes.keys() <= self._eager.axes.keys()
                    and not accepts_sizes(inputs, sizes)
                    and inputs != self._eager.inputs
                ):
                    reason = f"it accepts {describe_ranges(inputs)}, not {describe_sizes(sizes)}"
                    return FileVerdict(file=file.name, status="failed", reason=reason)
            self._progress(f"Checking {file.name}")
            found = self._judged(entry, probed := self._probed(entry))
            telling = [each for each in self._prober.probes if each not in probed.excused]
            if found["status"] == "passed" and (missed := self._reach.missed(telling)):
                found["status"] = "unverified"
                found["reason"] += (
                    f", but no probe takes one side of {missed[0]}; pass an --example that "
                    "takes it, or narrow the sizes with --input"
                )
            return FileVerdict(file=file.name, **found)
        except WorkerError as error:
            return FileVerdict(file=file.name, status="failed", reason=f"it {error}")
        finally:
            self._shop.release(entry)
