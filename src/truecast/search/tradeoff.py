"""Spending a budget of error where it buys the most time."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

_BISECTIONS = 40
_DEAREST = 1e9


class Setting(NamedTuple):
    saving: float
    """As a share of the time."""
    error: float
    """As a share of the budget."""


def settings_within[Knob: Hashable](
    knobs: Mapping[Knob, Sequence[Setting]], error: float, least_price: float
) -> tuple[dict[Knob, int], float]:
    """The setting of each knob that is turned at all, and their total error.

    Each is turned for as long as a whole budget would buy, at that rate, one and the same saving:
    the lowest that keeps the total within `error`, and never under `least_price`.
    """

    def at(price: float) -> tuple[dict[Knob, int], float]:
        chosen = {}
        for knob, settings in knobs.items():
            worth = [each.saving - price * each.error for each in settings]
            if gainful := [k for k, each in enumerate(worth) if each > 0]:
                chosen[knob] = max(gainful, key=worth.__getitem__)
        return chosen, sum(knobs[knob][k].error for knob, k in chosen.items())

    low, high = least_price, _DEAREST
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if at(middle)[1] > error else (low, middle)
    return at(high)
