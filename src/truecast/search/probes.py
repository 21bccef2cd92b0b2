"""Choosing probes: from the declared ranges, the capture's own conditions, and the values."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from truecast import memory
from truecast.capture.conditions import SizeExpression
from truecast.capture.coverage import numbers_in_code
from truecast.capture.eager import Eager
from truecast.capture.probing import Probe, Prober
from truecast.capture.program import Capture, Path
from truecast.checks.values import FURTHER_STYLES, NON_FINITE_STYLES, STYLES, TYPICAL, Style
from truecast.errors import UsageError
from truecast.search.integer_probes import probe_integer_ranges
from truecast.search.judge import unchanging_outputs
from truecast.search.reach import Reach
from truecast.search.rounding_probes import probe_size_roundings
from truecast.search.sample_probes import probe_samples as probe_samples
from truecast.spec import Sizes, batch_axis, describe_sizes

_TRIES_PER_GUARD = 3
_MOST_GUARD_TRIES = 60
_NEAREST = 3000
_MIN_NONEMPTY_PROBE_COUNT = 5
_CHEAP_SECONDS = 0.03
_SLOW_SECONDS = 8
_FEWEST_STYLES = 2
_LARGE_BATCHES = (9, 33, 130, 1100)
_LARGE_BATCH_SECONDS = 10
_NAMED_BATCH_SECONDS = 1


def _probe_wanted(prober: Prober, wanted: Sizes) -> None:
    axes, told = prober.space.axes, f"--verify-at {describe_sizes(wanted)}"
    if not all(name in axes and axes[name].allows(size) for name, size in wanted.items()):
        raise UsageError(f"{told} is outside the free axes {list(map(str, axes.values()))}")
    memory.require_room_for(prober.elements({**prober.example.sizes, **wanted}), told)
    before = len(prober.rejections)
    if not prober.probe({**prober.example.sizes, **wanted}):
        reason = "".join(prober.rejections[before:]) or "out of memory"
        raise UsageError(f"the model itself fails at {told}: {reason}")


def probe_sizes(prober: Prober, wanted: Sequence[Sizes]) -> None:
    """What needs no capture, so that an axis which is not free is found before one is made."""
    prober.for_tracing()
    for choices in prober.space.spread():
        example = prober.example.sizes.items()
        is_needed = any(all(p.sizes[name] == n for p in prober.probes) for name, n in example)
        if is_needed or (prober.call_seconds < _SLOW_SECONDS and prober.has_time()):
            prober.first(choices)
    for choices in prober.space.low_ends():
        prober.first(choices)
    for sizes in wanted:
        _probe_wanted(prober, sizes)


def _breaking(guard: SizeExpression, path: Path, pool: Iterable[Sizes]) -> list[Sizes]:
    return list(islice((each for each in pool if not guard.holds(each) and path.takes(each)), 200))


def probe_guards(prober: Prober, paths: Sequence[Path]) -> None:
    """Break each assumption that PyTorch made while tracing, where the model allows that."""
    tries = _MOST_GUARD_TRIES
    for path in paths:
        # Each input that shares a free axis adds a guard that is constant in terms of the axes.
        guards = [guard for guard in dict.fromkeys(path.guards()) if guard.axes]
        for guard in (*guards, *path.blind_spots):
            probed = (probe.sizes for probe in prober.generated_probes)
            if any(path.takes(sizes) and not guard.holds(sizes) for sizes in probed):
                continue
            others = [each for each in guards if each is not guard]
            nearest = _breaking(guard, path, prober.pool(guard.constants))
            nearest = nearest or _breaking(guard, path, prober.search(path.sizes, guard))
            far = nearest[-1:] if guard.is_order else []  # the two sides may meet at the edge
            nearest.sort(key=lambda sizes: sum(not each.holds(sizes) for each in others))
            before = len(prober.rejections)
            if prober.first(nearest[: _TRIES_PER_GUARD if tries > 0 else 1], paths):
                prober.first(far, paths)
            tries -= len(prober.rejections) - before


def probe_large_batches(prober: Prober, eager: Eager) -> None:
    """A trace at batch 1 cannot see a condition on the batch's size, so these must.

    They repeat a few rows: hundreds of new ones would add nothing but chances of a near tie.
    """
    if axis := batch_axis(eager.inputs):
        few = next(each for each in prober.generated_probes if each.sizes[axis.name] > 1)
        named = (n + step for n in numbers_in_code(lambda: eager(few.inputs)) for step in (0, 1))
        limits = dict.fromkeys(named, _NAMED_BATCH_SECONDS)
        for size, seconds in (limits | dict.fromkeys(_LARGE_BATCHES, _LARGE_BATCH_SECONDS)).items():
            if axis.allows(size) and prober.call_seconds * size < seconds:
                rows = [np.resize(each, (size, *each.shape[1:])) for each in few.inputs]
                prober.probe({**few.sizes, axis.name: size}, given=rows)


def _variety(prober: Prober, paths: Sequence[Path]) -> list[Sizes]:
    """The sizes at which to vary the values: one for each path, and cheap where that matters."""
    example, is_cheap = prober.example.sizes, prober.call_seconds <= _CHEAP_SECONDS
    probed = [probe.sizes for probe in prober.generated_probes]
    own = [example if not is_cheap and each.takes(example) else each.sizes for each in paths]
    return list({tuple(s.values()): s for s in own if s in probed}.values()) or [example]


def _probe_paths(prober: Prober, paths: Sequence[Path]) -> None:
    probe_guards(prober, paths)
    probe_size_roundings(prober, paths)
    for sizes in _variety(prober, paths):
        for number, style in enumerate(filter(prober.values.applies, STYLES)):
            if number < _FEWEST_STYLES or prober.has_time():
                prober.probe(sizes, style)
    for choices in prober.space.high_ends():
        if prober.has_time():
            prober.first(choices, paths)
    for choices in prober.space.far_ends() if paths else ():
        prober.first((each for each in choices if prober.is_quick(each, paths)), paths)
    for path in paths if len(paths) > 1 else ():  # more than one size on each
        if (
            len({tuple(p.sizes.values()) for p in prober.generated_probes if path.takes(p.sizes)})
            < 3
        ):
            taking = [sizes for sizes in prober.pool(())[:_NEAREST] if path.takes(sizes)]
            for start in (len(taking) // 20, len(taking) // 5):
                prober.first(taking[start : start + 8], paths)


def further_probes(
    prober: Prober, paths: Sequence[Path], styles: Sequence[Style]
) -> Iterator[Probe]:
    sizes = _variety(prober, paths)[0]
    again = Style(f"other {TYPICAL.name}")
    for style in (again, *filter(prober.values.applies, styles)):
        if probe := prober.probe(sizes, style):
            yield probe


def _reach_both_sides(prober: Prober, paths: Sequence[Path], reach: Reach) -> None:
    """Add the probes that turn a condition on values a new way."""
    known = set(prober.probes)
    further = further_probes(prober, paths, (*FURTHER_STYLES, *NON_FINITE_STYLES))
    while not reach.turns_all(prober.probes) and (probe := next(further, None)):
        others = [each for each in prober.probes if each is not probe]
        if probe not in known and not reach.is_new(probe, others):
            prober.probes[:] = others


def _needs_more_values(prober: Prober, reach: Reach, unchanging: Sequence[str]) -> bool:
    counts = reach.count_nonempty_outputs(prober.probes).values()
    return bool(unchanging) or min(counts, default=np.inf) < min(
        _MIN_NONEMPTY_PROBE_COUNT, len(prober.probes)
    )


def probe_values(eager: Eager, prober: Prober, capture: Capture | None) -> tuple[Reach, list[str]]:
    """Gives how far they reach, and the outputs that never changed."""
    paths, reach = capture.paths if capture else (), Reach(eager, capture)
    _probe_paths(prober, paths)
    for sizes in _variety(prober, paths):
        probe_integer_ranges(eager, prober, prober.nearest(sizes), is_opaque=capture is None)
    _reach_both_sides(prober, paths, reach)
    unchanging = unchanging_outputs(prober.probes, eager.output_names)
    further = further_probes(prober, paths, FURTHER_STYLES)
    while _needs_more_values(prober, reach, unchanging) and (probe := next(further, None)):
        if unchanging:  # the earlier probes all agree, so one of this size stands for them
            pair = [prober.nearest(probe.sizes), probe]
            unchanging = [
                n for n in unchanging_outputs(pair, eager.output_names) if n in unchanging
            ]
    return reach, unchanging
