import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from operators.harness import assert_matches, normal, tied
from torch import special

CORNERS = [0.0, -0.0, 1.0, -2.0, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("function", [torch.atan2, torch.fmax, torch.fmin, torch.logaddexp])
def test_zeros_and_infinities(function):
    assert_matches(function, tuple(torch.tensor(list(itertools.product(CORNERS, CORNERS))).T))


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (torch.log1p, -1e-6, 1e-6),
        (torch.expm1, -1e-6, 1e-6),
        (F.logsigmoid, -200, 20),
        (torch.erfc, 4, 6),
        (torch.erfinv, -1, 1),
        (torch.lgamma, -5, 30),
        (torch.digamma, -5.1, 30),
        (torch.i0, -14, 14),
        (special.i1e, -40, 40),
        (special.erfcx, -1, 30),
        (special.log_ndtr, -20, 5),
        (lambda x: special.legendre_polynomial_p(x, 5), -1, 1),
        (lambda x: special.shifted_chebyshev_polynomial_v(x, 8 * x - 1), 0, 1),
        (special.ndtri, 0, 1),
        (lambda x: torch.polygamma(2, x), -7.3, 9),
    ],
)
def test_special_functions(function, low, high):
    assert_matches(function, torch.linspace(low, high, 71))


def test_reductions_without_axes():
    def reduce(x):
        return x.amax(), x.amin(keepdim=True), x.norm(keepdim=True), x.var(1), x.sum().prod(0)

    assert_matches(reduce, *normal((2, 5), (1, 1), (3, 2)))


def test_padding():
    def pad(x):
        modes = ("circular", "reflect", "replicate")
        return [F.pad(x, pads, mode) for mode in modes for pads in ((2, 1, 0, 3), (-1, 2, 1, 0))]

    assert_matches(pad, *normal((2, 3, 6, 8), (1, 3, 4, 5)))


def test_arithmetic_on_sizes_is_pythons():
    def sizes(x):
        n = x.shape[0]
        counts = torch.sym_int(n * 0.7), -(-n // 4), math.ceil(n / 3 * 0.3), round(n / 2)
        return [torch.arange(count) for count in counts], x * (n / 3)

    assert_matches(sizes, *normal(*[(n,) for n in (6, 1, 5, 10, 30, 90, 170)]))


def test_the_optimizer_keeps_what_matters():
    def fragile(x):
        added = x.index_put((torch.arange(4),), x, accumulate=True)
        return x / (x.abs() + 1e-9), x.clamp(0, 1).clamp(2, 3), added

    assert_matches(fragile, *tied((4, 9)))
