"""Judging a file's outputs on the probes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from truecast.bundle.manifest import ProbeCheck
from truecast.capture.eager import Eager
from truecast.capture.probing import Probe
from truecast.checks.exact import (
    Comparison,
    channel_sizes,
    compare,
    form_problem,
    is_excused,
    ordinary,
)
from truecast.spec import Array, Arrays

_RANKS = {"same form": -1, "match": 0, "close": 1, "excused": 2, "miss": 3}
_MOST_EXCUSED = 0.8
_SMALL_OUTPUTS = 1 << 24  # bytes of a probe's outputs, beyond which it is read only once
_MAX_SCALE_SAMPLE_COUNT = 16
_MAX_ERROR_OVER_VARIATION, _MAX_ERROR_OVER_TYPICAL = 0.5, 4
_NUMBER = re.compile(r"(?<![\w.])-?\d+(\.\d+)?(e[-+]?\d+)?")


@dataclass(frozen=True)
class Miss:
    probe: Probe
    problem: str
    is_of_values: bool = False
    """The file ran, and gave other answers."""

    def __str__(self) -> str:
        return f"on {self.probe}, {self.problem}"


class _OutputGrade(Protocol):
    @property
    def output(self) -> str: ...
    @property
    def grade(self) -> str: ...


def _describe_runtime_failure(probe: Probe, message: str) -> Miss:
    """Runtimes quote input values, as in `idx=31337`, and a rejection goes into the manifest."""
    inputs = probe.inputs
    public_numbers = {0, 1, *(size for values in inputs for size in values.shape)}

    def redact_number(match: re.Match[str]) -> str:
        number = float(match[0])
        is_value = any(np.isclose(values, number, rtol=1e-5, atol=0).any() for values in inputs)
        return "<input value>" if is_value and number not in public_numbers else match[0]

    return Miss(probe, f"the runtime fails: {_NUMBER.sub(redact_number, message)}")


def _select_worst(checks: Iterable[ProbeCheck]) -> ProbeCheck:
    return max(checks, key=lambda check: (_RANKS[check.grade], check.error or 0))


def summarize_sample_checks(
    probes: Sequence[Probe], checks: Sequence[ProbeCheck]
) -> list[ProbeCheck]:
    """Return `checks`, of the first of `probes`, with the samples' as one check for each grade."""
    summary, by_grade = [], defaultdict(list)
    for probe, check in zip(probes, checks, strict=False):
        if probe.is_sample and check.grade != "miss":
            by_grade[check.grade].append(check)
        else:
            summary.append(check)
    for group in by_grade.values():
        values = "1 data sample" if len(group) == 1 else f"{len(group)} data samples"
        summary.append(_select_worst(group).model_copy(update={"values": values}))
    return summary


def _compute_rms_difference(reference: Array, actual: Array) -> float:
    inliers = ordinary(reference) & np.isfinite(actual)
    differences = reference[inliers].astype(np.float64) - actual[inliers]
    return float(np.sqrt(np.mean(differences**2))) if differences.size else 0.0


class Judge:
    def __init__(self, eager: Eager, probes: Sequence[Probe]) -> None:
        self._eager = eager
        self._names = eager.output_names
        samples = [probe for probe in probes if probe.is_sample][:_MAX_SCALE_SAMPLE_COUNT]
        pooled = [*(probe for probe in probes if not probe.is_sample), *samples]
        small = [p for p in pooled if p.outputs_file.stat().st_size < _SMALL_OUTPUTS] or pooled[:2]
        columns = zip(*(probe.outputs for probe in small), strict=True)
        self._channels = [channel_sizes(column) for column in columns]
        self.probes = list(probes)

    def _compare(self, position: int, reference: Array, actual: Array) -> Comparison:
        channels = {
            axis: share
            for axis, share in self._channels[position].items()
            if axis < reference.ndim and len(share) == reference.shape[axis]
        }
        return compare(reference, actual, channels)

    def checks(self, probe: Probe, outputs: Arrays, may_excuse: bool = True) -> list[ProbeCheck]:
        references = probe.outputs
        found = list(map(self._compare, range(len(references)), references, outputs, strict=True))
        unexcused = {k for k, each in enumerate(found) if each.problem}
        for moved in self._eager.under_rounding(probe.inputs) if unexcused and may_excuse else ():
            unexcused = {
                k
                for k in unexcused
                if not is_excused(found[k], self._compare(k, references[k], moved[k]))
            }
            if not unexcused:
                break
        checks = [
            ProbeCheck(
                sizes=dict(probe.sizes),
                values=probe.style,
                output=name,
                grade="excused" if each.problem and k not in unexcused else each.grade,
                error=each.error,
                note=each.problem
                and each.problem
                + ("" if k in unexcused else ", but rounding moves PyTorch as far"),
            )
            for k, (name, each) in enumerate(zip(self._names, found, strict=True))
        ]
        empty = {"grade": "same form", "error": None, "note": "has no finite value to compare"}
        return [
            check if check.note or np.isfinite(reference).any() else check.model_copy(update=empty)
            for check, reference in zip(checks, references, strict=True)
        ]

    def exact(self, results: Iterable[Arrays | str], checks: list[ProbeCheck]) -> Miss | None:
        """Appends to `checks`, and stops at the first miss."""
        output_checks: list[ProbeCheck] = []
        generated_excuses: list[bool] = []  # samples must not outvote the other sizes and values
        for probe, outputs in zip(self.probes, results, strict=True):
            if isinstance(outputs, str):
                return _describe_runtime_failure(probe, outputs)
            output_checks += (probe_checks := self.checks(probe, outputs))
            checks.append(check := _select_worst(probe_checks))
            generated_excuses += [] if probe.is_sample else [check.grade == "excused"]
            if check.grade == "miss":
                return Miss(probe, f"output {check.output!r} {check.note}", is_of_values=True)
        if (
            sum(generated_excuses) > _MOST_EXCUSED * len(generated_excuses)
            or is_unsteady([check.grade for check in checks])
            or has_unsteady_output(output_checks)
        ):
            problem = "PyTorch's own answer is so unsteady under rounding that nothing can be shown"
            return Miss(self.probes[0], problem)
        return None

    def form(
        self, probes: Sequence[Probe], results: Iterable[Arrays | str], checks: list[ProbeCheck]
    ) -> Miss | None:
        """For a lossy file, on whose error random values are no evidence.

        Those of `probes` that have identifiers must come last.
        """
        typical_errors = [0.0] * len(self._names)
        for probe, outputs in zip(probes, results, strict=True):
            if isinstance(outputs, str):
                return _describe_runtime_failure(probe, outputs)
            rows = zip(self._names, probe.outputs, outputs, strict=True)
            for index, (name, reference, actual) in enumerate(rows):
                if problem := form_problem(reference, actual):
                    return Miss(probe, f"output {name!r} {problem}")
                error = _compute_rms_difference(reference, actual)
                if not probe.has_identifiers:
                    typical_errors[index] = max(typical_errors[index], error)
                elif error > _MAX_ERROR_OVER_TYPICAL * typical_errors[index] and (
                    error > _MAX_ERROR_OVER_VARIATION * self._compute_variation(probe, index)
                ):
                    return Miss(probe, f"output {name!r} is unrelated to PyTorch's")
            checks.append(
                ProbeCheck(
                    sizes=dict(probe.sizes), values=probe.style, output=name, grade="same form"
                )
            )
        return None

    def _compute_variation(self, probe: Probe, output_index: int) -> float:
        """Return how far other identifiers move this output, or infinity if they do not."""
        reference = probe.outputs[output_index]
        others = (
            other.outputs[output_index]
            for other in self.probes
            if other.has_identifiers or other is self.probes[0]
            if other.output_shapes[output_index] == reference.shape
        )
        return max(_compute_rms_difference(reference, other) for other in others) or np.inf


def is_unsteady(grades: Sequence[str]) -> bool:
    """Comparisons of empty outputs, graded `same form`, are not counted."""
    return grades.count("excused") > _MOST_EXCUSED * (len(grades) - grades.count("same form"))


def has_unsteady_output(checks: Iterable[_OutputGrade]) -> bool:
    """Return whether `is_unsteady` holds for any one output, whatever the others' grades."""
    grades_by_output = defaultdict(list)
    for check in checks:
        grades_by_output[check.output].append(check.grade)
    return any(map(is_unsteady, grades_by_output.values()))


def unchanging_outputs(probes: Sequence[Probe], names: Sequence[str]) -> list[str]:
    """Those for which any probe's answer would pass as any other's of the same size."""
    by_size: dict[tuple[int, ...], list[Probe]] = defaultdict(list)
    for probe in probes:
        by_size[tuple(probe.sizes.values())].append(probe)
    # An output that is empty for the example and not for another probe has changed, at any sizes.
    same = {
        k
        for k in range(len(names))
        if all(probes[0].output_shapes[k]) or not any(all(p.output_shapes[k]) for p in probes)
    }
    for first, *others in by_size.values():
        references = first.outputs if others and same else []
        for outputs in (other.outputs for other in others if same):
            finite = {k for k in same if np.isfinite(outputs[k]).all()}
            same -= {k for k in finite if compare(references[k], outputs[k]).problem}
    return [names[k] for k in sorted(same)]
