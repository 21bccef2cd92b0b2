"""The probes that go into a bundle. Their values are not derived from the example or the data."""

import math
import time
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from truecast.capture.probing import Probe, Prober
from truecast.checks.values import SYNTHETIC, TYPICAL
from truecast.spec import Sizes

_MOST = 2
_MOST_BYTES = 4e6  # beyond the first
_MAX_ACCEPTED_ATTEMPT_COUNT = 4
_MAX_SEARCH_SECONDS = 20.0


def _count_bytes(probe: Probe) -> int:
    return probe.inputs_file.stat().st_size + probe.outputs_file.stat().st_size


def _is_informative(probe: Probe) -> bool:
    return all(output.size and np.isfinite(output).all() for output in probe.outputs)


def add_synthetic_probe(prober: Prober, sizes: Sizes, deadline: float = math.inf) -> Probe | None:
    """Add one probe at `sizes`, preferably with outputs that are finite and not empty."""
    variants = prober.values.generate_synthetic_inputs(sizes)
    attempts = takewhile(lambda _: time.monotonic() < deadline, variants)
    accepted: list[Probe] = []
    for probe in filter(None, (prober.add_probe(inputs, SYNTHETIC) for inputs in attempts)):
        accepted.append(probe)
        if _is_informative(probe) or not _is_informative(prober.example):
            break
        if len(accepted) == _MAX_ACCEPTED_ATTEMPT_COUNT:
            break
    selected = max(accepted, key=_is_informative, default=None)
    prober.probes[:] = [p for p in prober.probes if p is selected or p not in accepted]
    return selected


def _select_size_templates(probes: Sequence[Probe]) -> list[Probe]:
    """Return one probe for each set of sizes, nearest the example in bytes first."""
    target_bytes = min(_count_bytes(probes[0]), _MOST_BYTES / 2)
    typical = [probe for probe in probes if probe.style == TYPICAL.name] or probes[:1]
    return sorted(typical, key=lambda probe: abs(_count_bytes(probe) - target_bytes))


def add_regression_probes(prober: Prober) -> list[Probe]:
    """Add and return the probes that `verify BUNDLE` replays."""
    selected: list[Probe] = []
    deadline = time.monotonic() + _MAX_SEARCH_SECONDS
    for template in _select_size_templates(prober.probes):
        if selected and (len(selected) == _MOST or not prober.has_time()):
            break
        has_room = not selected or sum(map(_count_bytes, (template, *selected))) < _MOST_BYTES
        if has_room and (probe := add_synthetic_probe(prober, template.sizes, deadline)):
            selected.append(probe)
    return selected
