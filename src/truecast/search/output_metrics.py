"""The metrics of all outputs, fitted to the user's samples."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from truecast.capture.probing import Probe
from truecast.checks.budgets import MEASURES
from truecast.checks.losses import OutputMetric, SampleLoss
from truecast.checks.metric_fitting import compute_baseline_loss, fit_metric, tighten_metric
from truecast.checks.padding import find_positions
from truecast.checks.probabilities import recognize_probabilities
from truecast.settings import Judging
from truecast.spec import Arrays, InputSpec, OutputSpec

_MIN_FITTED_COUNT = 8
_MAX_FITTED_BYTES = 64e6


@dataclass(frozen=True)
class OutputMetrics:
    input_specs: Sequence[InputSpec]
    output_specs: Sequence[OutputSpec]
    metrics: Sequence[OutputMetric]
    can_fail: bool = True
    """False if no output varies between the samples, so that a constant file would pass."""
    notes: Sequence[str] = field(default_factory=list)

    def compute_losses(self, inputs: Arrays, expected: Arrays, actual: Arrays) -> list[SampleLoss]:
        rows = zip(self.metrics, self.output_specs, expected, actual, strict=True)
        return [
            metric.compute_loss(ref, output, find_positions(self.input_specs, inputs, spec, ref))
            for metric, spec, ref, output in rows
        ]

    def predict_classes(self, inputs: Arrays, expected: Arrays) -> set[Hashable]:
        losses = self.compute_losses(inputs, expected, expected)
        return {(index, key) for index, loss in enumerate(losses) for key in loss.by_class}


def resolve_output_kinds(
    specs: Sequence[OutputSpec], probes: Sequence[Probe], settings: Judging
) -> list[OutputSpec]:
    """Return `specs` with the kind `probabilities` wherever `probes` show that kind."""
    judge_as = settings.judge_as or {}
    is_stated = [
        "tensor" in settings.budget or isinstance(judge_as, str) or spec.name in judge_as
        for spec in specs
    ]
    small = sorted(probes, key=lambda probe: probe.outputs_file.stat().st_size)
    sizes = accumulate(probe.outputs_file.stat().st_size for probe in small)
    rows = [p.outputs for p, size in zip(small, sizes, strict=True) if size < _MAX_FITTED_BYTES]
    columns = zip(*(rows or [small[0].outputs]), strict=True)
    return list(map(recognize_probabilities, specs, columns, is_stated, strict=True))


def fit_output_metrics(
    input_specs: Sequence[InputSpec],
    output_specs: Sequence[OutputSpec],
    samples: Iterable[tuple[Arrays, Arrays]],
    limits: Mapping[str, float],
) -> OutputMetrics:
    """Return metrics with the `limits` by output name, tightened where they could not fail.

    Each of `samples` is its inputs and the reference's outputs.
    """
    rows, position_rows, total_bytes = [], [], 0
    for inputs, outputs in samples:
        rows.append(outputs)
        pairs = zip(output_specs, outputs, strict=True)
        position_rows.append([find_positions(input_specs, inputs, *pair) for pair in pairs])
        total_bytes += sum(array.nbytes for array in outputs)
        if total_bytes > _MAX_FITTED_BYTES and len(rows) >= _MIN_FITTED_COUNT:
            break
    metrics, notes, can_fail = [], [], False
    for index, spec in enumerate(output_specs):
        column = [outputs[index] for outputs in rows]
        metric = fit_metric(spec, limits[spec.name], column)
        baseline = compute_baseline_loss(metric, column, [row[index] for row in position_rows])
        metrics.append(tighten_metric(metric, baseline) if baseline else metric)
        can_fail |= baseline is not None
        if baseline and metrics[-1] is not metric:
            budget = metrics[-1].budget
            notes.append(
                f"The budget of {spec.name!r} was tightened to {MEASURES[spec.kind].name} "
                f"{budget.show(budget.allowed_loss)}, since an output that ignores its input "
                f"would reach {budget.show(baseline)} on these samples."
            )
    return OutputMetrics(input_specs, output_specs, metrics, can_fail, notes)
