"""Judging a lossy file on real samples."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Literal

import numpy as np

from truecast.bundle.manifest import Accuracy, LossCheck, WorstSample
from truecast.checks import statistics
from truecast.checks.budgets import MEASURES, Budget
from truecast.checks.exact import compare
from truecast.checks.losses import SampleLoss
from truecast.errors import WorkerError
from truecast.search.candidates import Entry, Workshop
from truecast.search.clock import telling
from truecast.search.evidence import FEWEST, Evidence, Stored
from truecast.search.loss_checks import (
    build_loss_check,
    describe_excess,
    find_budget_violation,
    find_untested_output,
)
from truecast.search.output_metrics import OutputMetrics, fit_output_metrics
from truecast.search.range_narrowing import RangeResult, narrow_ranges
from truecast.search.range_samples import RangeSamples, SizePoint
from truecast.search.reference_outputs import ReferenceOutputs
from truecast.search.sample_batches import build_batches
from truecast.search.stratification import stratify_splits
from truecast.spec import Array, InputSpec, OutputSpec, batch_axis

_MOST_PADDED = 16
_EARLIEST_DROP = 16
_MOST_WORST = 5
_HOPELESS = 3  # times the budget, on the samples so far
_MAX_UNTESTED_CLASS_COUNT, _SAMPLES_PER_UNTESTED_CLASS = 8, 4
_MAX_OPTIONAL_SECONDS = 8
CONSTANT_OUTPUTS = "the model gives one output for all the samples, so no check on them could fail"


class Fidelity:
    def __init__(
        self,
        references: ReferenceOutputs,
        evidence: Evidence,
        outputs: Sequence[OutputSpec],
        limits: Mapping[str, float],
        shop: Workshop,
        progress: Callable[[str], None],
    ) -> None:
        """`limits` are by output name."""
        self._references = references
        self._evidence = evidence
        self._outputs = outputs
        self._limits = limits
        self._shop = shop
        self._progress = progress
        self._batch = batch_axis(references.reference.inputs)
        self._optional_seconds = 0.0
        self._classes: dict[Stored, set[Hashable]] = {}

    def _run_reference(self, optional: Sequence[Stored]) -> Iterator[tuple[Stored, list[Array]]]:
        """Yield the outputs for the samples that judge files, and for `optional` as time allows."""
        required = [*self._evidence.verdict, *self._evidence.choice] or optional[: FEWEST // 2]
        for sample in telling(
            required, lambda n: self._progress(f"{n} of {len(required)} samples")
        ):
            yield sample, self._references.get_outputs(sample)
        for sample in optional:
            if (
                self._references.has_outputs(sample)
                or self._optional_seconds < _MAX_OPTIONAL_SECONDS
            ):
                start = time.monotonic()
                outputs = self._references.get_outputs(sample)
                self._optional_seconds += time.monotonic() - start
                yield sample, outputs

    @cached_property
    def metrics(self) -> OutputMetrics:
        self._progress("Running the reference on the samples")
        rows = self._run_reference(self._evidence.calibration)
        pairs = ((sample.inputs, outputs) for sample, outputs in rows)
        inputs = self._references.reference.inputs
        return fit_output_metrics(inputs, self._outputs, pairs, self._limits)

    @cached_property
    def budgets(self) -> list[Budget]:
        return [metric.budget for metric in self.metrics.metrics]

    def stratify_splits(self) -> None:
        """Spread the predicted classes over the splits, before any file is built from them."""
        if not any(spec.has_classes for spec in self._outputs):
            return
        evidence = self._evidence
        evidence.sort_unused()
        for sample, outputs in self._run_reference([*evidence.calibration, *evidence.unused]):
            self._classes[sample] = self.metrics.predict_classes(sample.inputs, outputs)
        stratify_splits(evidence, defaultdict(set, self._classes))

    @cached_property
    def _second_batches(self) -> list[Stored]:
        """The verdict samples again, several at a time: some kernels err more in a batch."""
        return self._in_batches(self._evidence.verdict)

    @cached_property
    def _padded_choice(self) -> list[Stored]:
        """Padding is unlike any text, so a file that is good without it may still fail on it."""
        return self._in_batches(self._evidence.choice) if self._evidence.is_padded else []

    @cached_property
    def calibration(self) -> list[Stored]:
        """Text also in a few padded batches, which come early since time may cut the rest."""
        samples = self._evidence.calibration
        padded = self._in_batches(samples[-_MOST_PADDED:]) if self._evidence.is_padded else []
        return [*samples[:2], *padded, *samples[2:]]

    @cached_property
    def _untested_class_samples(self) -> list[Stored]:
        """Samples of the few classes that the test split lacks. Many such classes are not rare."""
        tested = set().union(*(self._classes.get(s, ()) for s in self._evidence.verdict))
        by_class = defaultdict(list)
        for sample in reversed(self._evidence.all_samples):  # those that shaped no file come first
            for class_id in self._classes.get(sample, set()) - tested:
                by_class[class_id].append(sample)
        if len(by_class) > _MAX_UNTESTED_CLASS_COUNT:
            return []
        selected = (samples[:_SAMPLES_PER_UNTESTED_CLASS] for samples in by_class.values())
        return list(dict.fromkeys(chain.from_iterable(selected)))

    def _in_batches(self, samples: Sequence[Stored]) -> list[Stored]:
        return build_batches(samples, self._evidence, self._references, self._shop.new_folder())

    def _evaluate(
        self, entry: Entry, samples: Sequence[Stored]
    ) -> Iterator[tuple[list[SampleLoss], list[tuple[bool, bool]]]]:
        """Yield each sample's losses, and whether the reference and the file get its labels."""
        results = self._shop.run(entry, [sample.inputs_file for sample in samples])
        for sample, actual in zip(samples, results, strict=True):
            if isinstance(actual, str):
                raise WorkerError(f"fails on a sample: {actual}")
            expected = self._references.get_outputs(sample)
            losses = self.metrics.compute_losses(sample.inputs, expected, actual)
            yield losses, self._top1(sample, expected, actual)

    def _summarize(
        self,
        stage: Literal["choice", "verdict", "range"],
        samples: Sequence[Stored],
        rows: Sequence[Sequence[SampleLoss]],
        risk: float | None,
    ) -> list[LossCheck]:
        """Return a check for each output, with bounds if `risk` is given."""
        groups = [sample.group for sample in samples[: len(rows)]]
        batch_size = samples[0].shapes[0][0] if self._batch else None
        return [
            build_loss_check(
                losses, groups, risk, stage=stage, budget=budget, batch_size=batch_size
            )
            for budget, losses in zip(self.budgets, zip(*rows, strict=True), strict=True)
        ]

    def screen(self, entry: Entry) -> str | None:
        """The reason to reject it, going by the choice samples."""
        for samples in filter(None, (self._evidence.choice, self._padded_choice)):
            if reason := self._screen_on(entry, samples):
                return reason
        return None

    def _screen_on(self, entry: Entry, samples: Sequence[Stored]) -> str | None:
        allowed = np.array([budget.allowed_loss for budget in self.budgets])
        rows: list[list[SampleLoss]] = []
        for losses, _ in self._evaluate(entry, samples):
            rows.append(losses)
            if (
                len(rows) >= _EARLIEST_DROP
                and (np.median(_to_means(rows), 0) > _HOPELESS * allowed).any()
            ):
                break
        checks = self._summarize("choice", samples, rows, statistics.RISK)
        outlook = max(check.budget.as_share(check.worst_loss) for check in checks)
        entry.outlook = max(outlook, entry.outlook or 0)
        no_bounds = dict.fromkeys(("bound", "class_bound", "confidence"))
        entry.losses += [check.model_copy(update=no_bounds) for check in checks]
        worst = max(entry.losses, key=lambda each: each.share_of_budget)
        return describe_excess(worst) if worst.share_of_budget > 1 else None

    def verdict(self, entry: Entry, finalists: int) -> str | None:
        """The reason to reject it, going by samples that have served nothing else."""
        if not self.metrics.can_fail:
            return CONSTANT_OUTPUTS
        risk, samples = statistics.RISK / finalists, entry.select_accepted(self._evidence.verdict)
        if len(samples) < min(FEWEST // 2, len(self._evidence.verdict)):
            return f"only {len(samples)} test samples are inside the range over which it holds"
        rows, hits = zip(*self._evaluate(entry, samples), strict=True)
        self._note_worst(entry, samples, _to_means(rows))
        checks = self._summarize("verdict", samples, rows, risk)
        if extra_samples := entry.select_accepted(self._untested_class_samples):
            # They count in the mean over classes alone.
            extra_rows = [losses for losses, _ in self._evaluate(entry, extra_samples)]
            extended = self._summarize(
                "verdict", [*samples, *extra_samples], [*rows, *extra_rows], risk
            )
            checks = [
                check.model_copy(
                    update=other.model_dump(include={"class_mean_loss", "class_bound"})
                )
                for check, other in zip(checks, extended, strict=True)
            ]
        entry.losses += checks
        reason = find_budget_violation(checks) or find_untested_output(
            self._outputs, checks, len(samples)
        )
        if reason := reason or self._judge_top1(entry, hits):
            return reason
        if not (batches := entry.select_accepted(self._second_batches)):
            return None
        batch_rows = [losses for losses, _ in self._evaluate(entry, batches)]
        checks = [
            check.model_copy(update={"samples": single.samples})
            for check, single in zip(
                self._summarize("verdict", batches, batch_rows, risk), checks, strict=True
            )
        ]
        entry.losses += checks
        return find_budget_violation(checks)

    def judge_ranges(
        self, entry: Entry, inputs: Sequence[InputSpec], samples: RangeSamples
    ) -> RangeResult:
        """Return the part of the ranges of `inputs` over which `entry` is inside the budget."""
        checks = partial(self._check_point, entry), partial(self._spoils_later_calls, entry)
        return narrow_ranges(inputs, samples, *checks)

    def _spoils_later_calls(self, entry: Entry, samples: Sequence[Stored] | None) -> bool:
        """Return whether outputs change if the smallest of `samples` comes first after loading.

        By default they are the verdict's.
        """
        usual = sorted(entry.select_accepted(self._evidence.verdict), key=_count_elements)
        first, second = min(samples or usual, key=_count_elements), usual[len(usual) // 2]
        if not entry.target.cache_workarounds or first.shapes == second.shapes:
            return False
        usual_file = second.inputs_file
        (expected,) = self._shop.run(entry, [usual_file])
        self._shop.release(entry)
        _, actual = self._shop.run(entry, [first.inputs_file, usual_file])
        if isinstance(expected, str) or isinstance(actual, str):
            is_spoiled = True
        else:
            is_spoiled = any(compare(*pair).problem for pair in zip(expected, actual, strict=True))
        if is_spoiled:
            self._shop.release(entry)
        return is_spoiled

    def _check_point(self, entry: Entry, point: SizePoint) -> list[LossCheck]:
        rows = [losses for losses, _ in self._evaluate(entry, point.samples)]
        checks = self._summarize("range", point.samples, rows, None)
        return [check.model_copy(update={"sizes": dict(point.sizes)}) for check in checks]

    @staticmethod
    def _judge_top1(entry: Entry, hits: Sequence[Sequence[tuple[bool, bool]]]) -> str | None:
        if not (pairs := [pair for sample_hits in hits for pair in sample_hits]):
            return None
        expected, got = np.transpose(pairs)
        entry.accuracy = Accuracy(samples=len(pairs), pytorch_top1=expected.mean(), top1=got.mean())
        if statistics.top1_drop_is_real(expected, got):
            return f"top-1 falls from {expected.mean():.1%} to {got.mean():.1%}"
        return None

    def _note_worst(self, entry: Entry, samples: Sequence[Stored], losses: Array) -> None:
        shares = losses / [budget.allowed_loss for budget in self.budgets]
        for row in np.argsort(-shares.max(1))[:_MOST_WORST]:
            sample, column = samples[row], shares[row].argmax()
            budget = self.budgets[column]
            error = f"{MEASURES[budget.kind].name} {budget.show(losses[row, column])}"
            entry.worst[sample.inputs_file] = WorstSample(
                name=sample.name, output=budget.output, error=error
            )

    def _top1(
        self, sample: Stored, reference: list[Array], actual: list[Array]
    ) -> list[tuple[bool, bool]]:
        for budget, *pair in zip(self.budgets, reference, actual, strict=True):
            if budget.class_axis is not None and pair[0].shape[:-1] == (len(sample.labels),):
                return list(zip(*(each.argmax(-1) == sample.labels for each in pair), strict=True))
        return []


def _count_elements(sample: Stored) -> int:
    return sum(map(math.prod, sample.shapes))


def _to_means(rows: Sequence[Sequence[SampleLoss]]) -> Array:
    return np.nan_to_num([[loss.mean for loss in row] for row in rows], posinf=np.inf)
