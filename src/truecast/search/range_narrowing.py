"""The ranges of sizes over which a lossy file stays inside its budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from truecast.bundle.manifest import LossCheck
from truecast.errors import WorkerError
from truecast.search.evidence import Stored
from truecast.search.range_samples import RangeSamples, SizePoint
from truecast.spec import (
    Axis,
    InputSpec,
    Sizes,
    describe_ranges,
    describe_sizes,
    free_axes,
    replace_axes,
)


@dataclass(frozen=True)
class RangeResult:
    inputs: list[InputSpec]
    """The shapes that the file may accept."""
    checks: list[LossCheck]
    failure: str | None = None
    """Why it fails at some declared size. Otherwise `inputs` leave out only untested sizes."""
    is_usable: bool = True
    """False if no range excludes the failure."""


def _measure_distance(sizes: Sizes, typical: Mapping[str, tuple[int, int]]) -> float:
    ratios = (max(size / typical[name][1], typical[name][0] / size) for name, size in sizes.items())
    return max(ratios, default=1)


def _describe_failure(
    point: SizePoint,
    compute_checks: Callable[[SizePoint], list[LossCheck]],
    checks: list[LossCheck],
) -> str | None:
    """Return why the file fails at `point`, and append its worst output's loss to `checks`."""
    prefix = f"at {describe_sizes(point.sizes)}"
    if not point.samples:
        return f"{prefix}, no input could be made from the samples"
    try:
        worst = max(compute_checks(point), key=lambda check: check.share_of_budget)
    except WorkerError as error:
        return f"{prefix}, it {error}"
    checks.append(worst)
    return f"{prefix}, {worst.budget.output!r} has {worst}" if worst.share_of_budget > 1 else None


def _exclude_sizes(
    axes: Mapping[str, Axis], failed: Sizes, passed: Sequence[Sizes], samples: RangeSamples
) -> dict[str, Axis]:
    """Return the axes on which `failed` is not typical, cut to the furthest size that passed."""
    narrowed = {}
    for name, size in failed.items():
        low, high = samples.typical[name]
        good_sizes = [low, high, *(sizes[name] for sizes in passed if name in sizes)]
        if size > high:
            bound = {"high": max(good for good in good_sizes if good < size)}
        elif size < low:
            bound = {"low": min(good for good in good_sizes if good > size)}
        else:
            continue
        narrowed[name] = axes[name].model_copy(update=bound)
    return narrowed


def describe_narrowing(artifact_id: str, inputs: Sequence[InputSpec], failure: str | None) -> str:
    cause = (
        f"it is outside the budget {failure}"
        if failure
        else "it was not shown to hold at other sizes; --verify-at adds one"
    )
    return f"{artifact_id} accepts only {describe_ranges(inputs)} and raises otherwise: {cause}."


def narrow_ranges(
    inputs: Sequence[InputSpec],
    samples: RangeSamples,
    compute_checks: Callable[[SizePoint], list[LossCheck]],
    spoils_later_calls: Callable[[Sequence[Stored] | None], bool],
) -> RangeResult:
    """Judge a file from the typical sizes outward, and end each range before its first failure."""
    axes = {
        name: axis.intersect(*samples.reached[name]) for name, axis in free_axes(inputs).items()
    }

    def accepts(sizes: Sizes) -> bool:
        return all(axes[name].allows(size) for name, size in sizes.items())

    checks, passed, first_failure = list[LossCheck](), list[Sizes](), None
    for point in sorted(samples.points, key=lambda p: _measure_distance(p.sizes, samples.typical)):
        if not (accepts(point.sizes) or point.is_required):
            continue
        if not (failure := _describe_failure(point, compute_checks, checks)):
            passed.append(point.sizes)
            continue
        axes |= (narrowed := _exclude_sizes(axes, point.sizes, passed, samples))
        if not narrowed or not all(accepts(p.sizes) for p in samples.points if p.is_required):
            return RangeResult(list(inputs), checks, failure, is_usable=False)
        # One input for all samples, such as a text cut to its start token, is not a real one.
        if len(point.samples) != 1:
            first_failure = first_failure or failure
    usual_lows = {name: low for name, (low, _) in samples.typical.items()}
    small_points = [
        point
        for point in samples.points
        if point.sizes in passed
        and any(size < usual_lows[name] for name, size in point.sizes.items())
    ]
    for point in sorted(small_points, key=lambda p: math.prod({**usual_lows, **p.sizes}.values())):
        if accepts(point.sizes):
            if not spoils_later_calls(point.samples):
                break
            axes |= _exclude_sizes(axes, point.sizes, passed, samples)
    else:
        if spoils_later_calls(None):
            failure = "if its first input is the smallest sample, which spoils later calls"
            return RangeResult(list(inputs), checks, failure, is_usable=False)
    return RangeResult(replace_axes(inputs, axes), checks, first_failure)
