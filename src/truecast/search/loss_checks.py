"""From the losses of samples to checks against a budget, and the reasons to reject a file."""

from collections.abc import Sequence
from typing import Any

from truecast.bundle.manifest import LossCheck
from truecast.checks.losses import SampleLoss
from truecast.checks.statistics import samples_to_settle, summarize_losses
from truecast.spec import OutputSpec

_MIN_NONEMPTY_COUNT = 16


def build_loss_check(
    losses: Sequence[SampleLoss], groups: Sequence[str], risk: float | None, **fields: Any
) -> LossCheck:
    """Return the means of one output's `losses`, with their bounds if `risk` is given."""
    summary = summarize_losses(losses)
    # Without a bound, a class of a few single answers would be noise.
    has_positions = any(sum(count for _, count in loss.by_class.values()) > 1 for loss in losses)
    by_class = summary.by_class if risk or has_positions else None
    return LossCheck(
        samples=int(summary.by_sample.weights.sum()),
        mean_loss=summary.by_sample.mean,
        bound=summary.by_sample.compute_bound(groups, risk) if risk else None,
        class_mean_loss=by_class.mean if by_class else None,
        class_bound=by_class.compute_bound(groups, risk) if by_class and risk else None,
        confidence=1 - risk if risk else None,
        **fields,
    )


def describe_excess(check: LossCheck) -> str:
    loss = check.budget.show_against_limit(check.worst_mean)
    is_of_classes = check.mean_loss < check.budget.allowed_loss
    scope = " in the mean over predicted classes" if is_of_classes else ""
    return f"outside the budget: {check.budget.output!r} has {loss}{scope}"


def find_budget_violation(checks: Sequence[LossCheck]) -> str | None:
    """Return why `checks` do not show that each output is inside its budget."""
    checks = sorted(checks, key=lambda check: -check.share_of_budget)
    for check in checks:
        if check.worst_mean >= check.budget.allowed_loss:
            return describe_excess(check)
    if (worst := checks[0]).share_of_budget <= 1:
        return None
    needed_count = samples_to_settle(
        worst.samples, worst.worst_mean, worst.worst_loss, worst.budget.allowed_loss
    )
    return (
        f"{worst.samples} verdict samples cannot show that {worst.budget.output!r} is "
        f"inside the budget; about {needed_count} would settle it"
    )


def find_untested_output(
    specs: Sequence[OutputSpec], checks: Sequence[LossCheck], sample_count: int
) -> str | None:
    """Return which output was empty for too many of the `sample_count` test samples."""
    min_count = min(_MIN_NONEMPTY_COUNT, sample_count)
    for spec, check in zip(specs, checks, strict=True):
        can_be_empty = None in spec.shape and 0 not in spec.shape
        if (check.samples or can_be_empty) and check.samples < min_count:
            return (
                f"output {spec.name!r} has a value for only {check.samples} test samples, "
                f"and {min_count} are needed"
            )
    return None
