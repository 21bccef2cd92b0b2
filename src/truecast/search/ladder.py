"""The tries of a made-to-measure file: on which runtime, and how far to go."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median

from truecast.errors import WorkerError
from truecast.search.bench import Bench
from truecast.search.candidates import Entry
from truecast.search.clock import Clock
from truecast.search.savings import Savings
from truecast.search.tuning import Knob, Tuner

_FIRST_ERROR = 0.25
_AIM = 0.75  # for the bound on the choice samples, so that the verdict is likely to pass
_NEAR_ENOUGH = (0.6, 0.85)
_MOST_TRIES = 5
_SKETCH_ROUNDS = 3
_WORTH_A_PROFILE = 1.4  # times the fastest sketch


def _best_start(
    tuner: Tuner, bench: Bench, starts: Sequence[Entry], work: Mapping[str, int]
) -> tuple[Entry, Savings]:
    """Of these files in floats, the one that is fastest with int8 wherever that pays."""
    sketches: dict[Entry, Entry] = {}
    for start in starts:
        sketch = bench.shop.entry(start.target, "int8", start.target.options_for(start.precision))
        with bench.may_reject(sketch):
            bench.build(sketch, tuner.sketch(start.target))
            sketches[sketch] = start
    times = {e: median(t) for e, t in bench.rounds(list(sketches), _SKETCH_ROUNDS).items()}
    for sketch in sketches:
        bench.shop.release(sketch)
    if not times:
        raise WorkerError("no runtime took the model in int8")
    savings = {}
    for sketch, seconds in times.items():
        if seconds < _WORTH_A_PROFILE * min(times.values()):
            pair = sketches[sketch], sketch
            in_floats, in_int8 = bench.shop.profile(pair, bench.timed_on.inputs_file, seconds)
            savings[sketch] = Savings(in_floats, in_int8, work)
    fastest = min(savings, key=lambda each: times[each] * (1 - savings[each].of_floats))
    return sketches[fastest], savings[fastest]


def _next_error(tried: Mapping[float, float]) -> float:
    """From the predicted errors so far, and the measured ones."""
    over = min((each for each in tried.items() if each[1] >= _AIM), default=None)
    under = max((each for each in tried.items() if not over or each[0] < over[0]), default=None)
    if not under:
        assert over is not None
        return over[0] * max(_AIM / over[1] / 2, 0.1)
    if not over:
        return under[0] + (_AIM - under[1]) * min(max(under[0] / max(under[1], 1e-9), 0.2), 0.6)
    return under[0] + (over[0] - under[0]) * max((_AIM - under[1]) / (over[1] - under[1]), 0.1)


def climb(
    tuner: Tuner,
    bench: Bench,
    starts: Sequence[Entry],
    work: Mapping[str, int],
    clock: Clock,
    may_restructure: bool,
    progress: Callable[[str], None],
) -> None:
    start, savings = _best_start(tuner, bench, starts, work)
    progress(f"Weighing each layer's error against its time in {start.target.runtime}")
    tuner.target = start.target
    tuner.appraise(savings, may_restructure)
    bench.sensitivity = tuner.sensitivity
    tried: dict[float, float] = {}
    made: list[dict[Knob, int]] = [{}]
    error, seconds = _FIRST_ERROR, 0.0
    while len(made) <= _MOST_TRIES and (not tried or clock.left > seconds):
        began = time.monotonic()
        # The first has int8 alone, whose errors have no heavy tail: a file to fall back on.
        settings, predicted = tuner.settings(error, only_int8=not tried)
        if settings in made:
            settings, predicted = tuner.settings(error)
        if settings in made:
            break
        entry = bench.shop.entry(start.target, "int8", start.target.options_for(start.precision))
        entry.variant = f"tuned{len(made)}"
        made.append(settings)
        progress(f"Tuning {entry.id}")
        bench.enter(entry, tuner.draft(settings))
        if entry.outlook is None:
            break
        tried[predicted] = entry.outlook
        error, seconds = _next_error(tried), time.monotonic() - began
        if len(tried) > 2 and _NEAR_ENOUGH[0] <= entry.outlook <= _NEAR_ENOUGH[1]:
            break
