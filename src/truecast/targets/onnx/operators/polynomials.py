"""Orthogonal polynomials, by their three-term recurrences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truecast.targets.onnx.operators.elementwise import as_float
from truecast.targets.onnx.operators.repetition import State, repeat
from truecast.targets.onnx.operators.table import aten, lowers

Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From x, the degree k, and the values of degrees k and k - 1, to the value of degree k + 1."""


def _chebyshev(slope: int, offset: int) -> Recurrence:
    """The four kinds differ only in their polynomial of degree 1."""
    return lambda x, k, now, before: torch.where(k == 0, slope * x + offset, 2 * x * now - before)


def _shifted(recurrence: Recurrence) -> Recurrence:
    return lambda x, k, now, before: recurrence(2 * x - 1, k, now, before)


_RECURRENCES: dict[str, Recurrence] = {
    "hermite_polynomial_h": lambda x, k, now, before: 2 * (x * now - k * before),
    "hermite_polynomial_he": lambda x, k, now, before: x * now - k * before,
    "laguerre_polynomial_l": lambda x, k, now, before: (
        ((2 * k + 1 - x) * now - k * before) / (k + 1)
    ),
    "legendre_polynomial_p": lambda x, k, now, before: (
        ((2 * k + 1) * x * now - k * before) / (k + 1)
    ),
}
for _kind, _line in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    _RECURRENCES[f"chebyshev_polynomial_{_kind}"] = _chebyshev(*_line)
    _RECURRENCES[f"shifted_chebyshev_polynomial_{_kind}"] = _shifted(_chebyshev(*_line))


def _polynomial(x: Tensor, degree: Any, *, recurrence: Recurrence) -> Tensor:
    """The three-term recurrence, run up to the highest degree."""
    degree = degree if isinstance(degree, Tensor) else torch.scalar_tensor(degree)
    x, degree = torch.broadcast_tensors(as_float(x), degree.long())

    def step(index: Tensor, now: Tensor, before: Tensor) -> State:
        k = index[0].to(x.dtype)
        return torch.where(k < degree, recurrence(x, k, now, before), now), now

    highest = torch.cat([degree.flatten(), degree.new_zeros(1)]).amax()
    return repeat(highest, step, (degree >= 0).to(x.dtype), torch.zeros_like(x))[0]


for _name, _recurrence in _RECURRENCES.items():
    _packet = getattr(aten, f"special_{_name}")
    lowers(_packet.default, _packet.n_scalar, recurrence=_recurrence)(_polynomial)
