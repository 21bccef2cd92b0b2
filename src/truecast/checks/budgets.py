"""What a lossy file's output may lose, in the unit of its kind."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from truecast.checks.exact import ordinary
from truecast.errors import UsageError
from truecast.settings import Kind
from truecast.spec import Array, Record

CLASSIFIER_KINDS: tuple[Kind, ...] = ("logits", "probabilities", "multilabel")


class Budget(Record):
    """What one output may lose."""

    output: str
    kind: Kind
    limit: float
    """In the kind's own unit: nats, a cosine, decibels or a share."""
    class_axis: int | None = None
    """For logits and probabilities; None where each is its own yes-or-no answer."""
    peak: float = 1.0

    @property
    def allowed_loss(self) -> float:
        return MEASURES[self.kind].to_loss(self.limit)

    def as_share(self, loss: float) -> float:
        """Of the budget, in a unit in which independent errors add up."""
        return float((loss / self.allowed_loss) ** (2 if self.kind == "tensor" else 1))

    def show(self, loss: float) -> str:
        measure = MEASURES[self.kind]
        extra_digits = round(math.log10(measure.to_loss(measure.default_limit) / self.allowed_loss))
        return measure.template.format(
            measure.from_loss(loss), digits=measure.digit_count + max(extra_digits, 0)
        )

    def show_against_limit(self, loss: float) -> str:
        measure = MEASURES[self.kind]
        return f"{measure.name} {self.show(loss)} (budget {self.show(self.allowed_loss)})"


@dataclass(frozen=True)
class Measure:
    name: str
    default_limit: float
    template: str
    max_baseline_fraction: float
    """The fraction of a constant or shuffled output's loss that the default budget may allow."""
    digit_count: int = 0
    to_loss: Callable[[float], float] = float
    from_loss: Callable[[float], float] = float


def _complement(value: float) -> float:
    return 1 - value


MEASURES: dict[Kind, Measure] = {
    **dict.fromkeys(CLASSIFIER_KINDS, Measure("KL", 0.03, "{:.3g}", 0.05)),
    "embedding": Measure("cosine", 0.99, "{:.{digits}f}", 0.1, 4, _complement, _complement),
    "image": Measure(
        "PSNR",
        40.0,
        "{:.1f} dB",
        0.1,
        to_loss=lambda decibels: 10 ** (-decibels / 10),
        from_loss=lambda loss: -10 * math.log10(loss) if loss else math.inf,
    ),
    # The others are quadratic in the error, so this fraction is the square root of theirs.
    "tensor": Measure("relative error", 0.01, "{:.{digits}%}", 0.3, 2),
}


def peak_of(references: Iterable[Array]) -> float:
    """Their range, or 1 for an image in 0..1."""
    ends = [(v.min(), v.max()) for each in references if (v := each[ordinary(each)]).size]
    low, high = float(np.min(ends or [(0, 0)])), float(np.max(ends or [(0, 0)]))
    return 1.0 if (low >= 0 and high <= 1) or low == high else high - low


def check_limits(limits: Mapping[Kind, float]) -> None:
    for kind, limit in limits.items():
        if MEASURES[kind].to_loss(limit) <= 0:
            raise UsageError(f"no lossy file can meet a budget of {limit} for {kind}")


def get_limit(kind: Kind, limits: Mapping[Kind, float], default: float | None = None) -> float:
    """Return the limit for `kind`. One stated for logits also holds for probabilities."""
    kinds = (kind, *CLASSIFIER_KINDS) if kind == "probabilities" else (kind,)
    stated = (limits[name] for name in kinds if name in limits)
    return next(stated, default or MEASURES[kind].default_limit)


def class_axis(shape: tuple[int | None, ...]) -> int | None:
    """Axis 1 of a map or of a sequence with time last; otherwise the last. None for one logit."""
    if not shape:
        return None
    axis = 1 if len(shape) > 3 or (len(shape) == 3 and shape[-1] is None) else -1
    is_over_positions = len(shape) == 2 and shape[axis] is None  # as an answer's start is
    return axis if is_over_positions or (shape[axis] or 1) > 1 else None
