"""Timing that holds on a noisy machine."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import median

import psutil

from truecast.bundle.manifest import Timing
from truecast.checks.statistics import estimate_latencies
from truecast.workers.tasks import PAUSE_SECONDS

Timer = Callable[[float], list[float]]
"""Calls something for about this many seconds, and gives each call's time; none if it failed."""

ROUNDS = 12
_TURN_SECONDS = 0.12
_LONGEST_SECONDS = 60
_FEWEST_ROUNDS = 3
_LISTENING_SECONDS = 0.2
_BUSY_CORES = 0.6


def crowding(threads: int) -> list[str]:
    """A note if other programs leave too few cores. Call it while nothing of ours runs."""
    time.sleep(PAUSE_SECONDS)
    busy = sum(loads := psutil.cpu_percent(_LISTENING_SECONDS, percpu=True)) / 100
    if busy < _BUSY_CORES or len(loads) - busy >= threads:
        return []
    return [
        f"Other programs kept {busy:.1f} of {len(loads)} cores busy. That slows PyTorch most of "
        "all, so the speed-ups are too high; time again on an idle machine."
    ]


def build_timings[Key: Hashable](
    rounds: Mapping[Key, Sequence[float]], baseline: Key
) -> dict[Key, Timing]:
    """Return p50 and the speed-up from one estimate, so that they and the ranking agree."""
    latencies = estimate_latencies(rounds)
    return {
        key: Timing(
            p50_ms=1e3 * latency,
            round_medians_ms=[1e3 * seconds for seconds in rounds[key]],
            speedup=latencies[baseline] / latency,
        )
        for key, latency in latencies.items()
    }


def interleaved[Key: Hashable](
    timers: Mapping[Key, Timer], rounds: int = ROUNDS
) -> dict[Key, list[float]]:
    """Each one's median in each round. They take turns, so that noise falls on all alike."""
    medians: dict[Key, list[float]] = {key: [] for key in timers}
    deadline = time.monotonic() + _LONGEST_SECONDS * rounds / ROUNDS
    for number in range(-1, rounds):  # the first is a warm-up
        if not (order := list(medians)):
            break
        for key in order[number % len(order) :] + order[: number % len(order)]:
            time.sleep(PAUSE_SECONDS)
            if not (times := timers[key](_TURN_SECONDS)):
                del medians[key]
            elif number >= 0:
                medians[key].append(median(times))
        if number + 1 >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
    return medians
