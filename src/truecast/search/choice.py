"""The winner among the timed candidates, and the reason why each other one lost."""

import math
from collections.abc import Sequence

from truecast.bundle.manifest import Timing
from truecast.checks.statistics import is_clearly_faster
from truecast.search.bench import Bench
from truecast.search.candidates import Entry
from truecast.settings import Objective

_MOST_FINALISTS = 3
_DOUBTFUL, _LAST_RESORT, _SAFE = 1.0, 0.45, 0.25  # outlooks
_MORE_ROOM = 0.8
_CLEARLY_SMALLER = 0.95


def _get_timing(entry: Entry) -> Timing:
    assert entry.timing is not None
    return entry.timing


def _ranked(entries: Sequence[Entry], objective: Objective) -> list[Entry]:
    ranked = sorted(entries, key=lambda entry: _get_timing(entry).p50_ms)
    return sorted(ranked, key=lambda entry: entry.size_bytes) if objective == "size" else ranked


def _no_gain(entry: Entry, exact: Entry, objective: Objective) -> str | None:
    if objective == "size":
        is_better, word = entry.size_bytes < _CLEARLY_SMALLER * exact.size_bytes, "smaller"
    else:
        own, baseline, word = _get_timing(entry), _get_timing(exact), "faster"
        speedup = baseline.p50_ms / own.p50_ms
        is_better = is_clearly_faster(own.round_medians_ms, baseline.round_medians_ms, speedup)
    return None if is_better else f"not clearly {word} than the exact {exact.id}"


def _finalists(ranked: Sequence[Entry]) -> list[Entry]:
    """Each has clearly more room than the last, since close ones would fail together."""
    finalists: list[Entry] = []
    limit = _DOUBTFUL if any(_outlook(each) < _DOUBTFUL for each in ranked) else math.inf
    for entry in ranked:
        if _outlook(entry) <= limit and len(finalists) < _MOST_FINALISTS:
            finalists.append(entry)
            limit = max(_MORE_ROOM * min(_outlook(entry), 1), _SAFE)
            limit = min(limit, _LAST_RESORT) if len(finalists) == _MOST_FINALISTS - 1 else limit
    return finalists


def _outlook(entry: Entry) -> float:
    return entry.outlook or 0.0


def _select_finalists(bench: Bench, ranked: Sequence[Entry]) -> list[Entry]:
    """Return finalists that hold over the declared ranges, and then some that must be narrowed."""
    while True:
        usable = [entry for entry in ranked if not entry.rejection]
        finalists = _finalists([entry for entry in usable if not entry.range_failure])
        if not (unjudged := [entry for entry in finalists if entry.inputs is None]):
            break
        bench.judge_ranges(unjudged[0])
    narrowed = _finalists([entry for entry in usable if entry.range_failure])
    return [*finalists[: _MOST_FINALISTS - bool(narrowed)], *narrowed][:_MOST_FINALISTS]


def first_to_pass(bench: Bench, ranked: Sequence[Entry]) -> Entry | None:
    finalists = _select_finalists(bench, ranked)
    for entry in finalists:
        bench.give_verdict(entry, len(finalists))
        if not entry.rejection:
            return entry
    return None


def choose(bench: Bench, objective: Objective) -> Entry | None:
    ranked = _ranked(bench.passing, objective)
    comparative = "larger" if objective == "size" else "slower"
    exact = [entry for entry in ranked if entry.is_exact]
    for entry in exact:
        if (twin := next(other for other in exact if other.target is entry.target)) is not entry:
            entry.deselect(f"{comparative} than {twin.id}")
    lossy = [entry for entry in ranked if not entry.is_exact]
    for entry in lossy if exact else ():
        if reason := _no_gain(entry, exact[0], objective):
            entry.deselect(reason)
    best = first_to_pass(bench, [entry for entry in lossy if not entry.rejection])
    for entry in (entry for entry in lossy if not entry.rejection and entry is not best):
        if best and lossy.index(best) < lossy.index(entry):
            entry.deselect(f"{comparative} than {best.id}")
        else:
            entry.deselect("too near its budget on the validation split to be tested")
    return best or next(iter(exact), None)
