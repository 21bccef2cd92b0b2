import math

import pytest
import torch
from operators.harness import assert_matches, normal, tied

SHAPES = [(2, 6), (1, 1), (3, 2), (4, 33)]


def with_nans(inputs):
    return [x.masked_fill(x == 3, math.nan) for x in inputs]


@pytest.mark.parametrize("shapes", [SHAPES, [(3, 9)], [(2, 100)]])
def test_scans(shapes):
    def scans(x):
        return (
            x.cummax(1),
            x.cummin(0),
            (1 + x / 8).cumprod(-1),
            (x * 100).logcumsumexp(1),
            x.long().cummax(1),
        )

    assert_matches(scans, *tied(*shapes))


def test_scans_carry_nan():
    assert_matches(lambda x: (x.cummax(1), x.cummin(1)), *with_nans(tied(*SHAPES)))


def test_order_statistics():
    def statistics(x):
        return (
            x.median(1),
            x.median(),
            x.nanmedian(1, keepdim=True),
            x.nanmedian(),
            x.kthvalue((x.shape[1] + 1) // 2, 1).values,
            x.nanquantile(torch.tensor([0.0, 0.3, 1.0]), 1),
            x.quantile(0.5, 0, keepdim=True, interpolation="nearest"),
        )

    assert_matches(statistics, *tied(*SHAPES), *with_nans(tied(*SHAPES)))


def test_mode_and_stable_sort():
    assert_matches(lambda x: (x.mode(1)[0], x.sort(stable=True, descending=True)), *tied(*SHAPES))


def test_selections_of_any_count():
    def select(x):
        kept = x.masked_select(x > 1)
        return kept.logcumsumexp(0), kept.sort(stable=True), kept.median(), kept.cumprod(0)

    assert_matches(select, *tied(*SHAPES), torch.zeros(2, 3))


@pytest.mark.parametrize("right", [False, True])
def test_searching(right):
    def search(edges, values):
        ordered = edges.sort(1).values
        return (
            torch.searchsorted(ordered, values, right=right),
            torch.searchsorted(edges, values, right=right),
            torch.bucketize(values, ordered[0], right=right),
            torch.isin(values, edges, invert=right),
        )

    shapes = [((2, 6), (2, 5)), ((1, 1), (1, 9)), ((3, 64), (3, 1)), ((2, 0), (2, 3))]
    assert_matches(search, *(tuple(tied(*pair)) for pair in shapes))


def test_membership_among_nans():
    def search(x):
        return torch.isin(torch.cat([x.sqrt(), 1 / x]), x.sqrt())

    assert_matches(search, *tied((4, 5), (3, 7), (1, 1), (5, 11)))


def test_histograms():
    assert_matches(lambda x: (x.histc(5), x.histc(4, -1, 1)), *normal(*SHAPES))
    assert_matches(lambda x: torch.histogram(x, 3, range=(-2.0, 1.0)), *normal((4, 9)))


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize("include_self", [False, True])
def test_reducing_scatters(include_self, opset):
    def scatter(x):
        index, base = x.abs().long() % 5, x[:, :1].expand(-1, 5) + 1
        reductions = ("mean", "amax", "amin", "sum")
        return (
            [base.scatter_reduce(1, index, x, r, include_self=include_self) for r in reductions],
            base.index_reduce(1, index[0], x, "mean", include_self=include_self),
            base.scatter_add(1, index[:, :1], x),
        )

    assert_matches(scatter, *tied(*SHAPES), opset=opset)
