"""The comparison, the budgets and the statistics, on arrays alone."""

import math

import numpy as np
import pytest

from truecast.checks import statistics
from truecast.checks.budgets import Budget, class_axis
from truecast.checks.exact import channel_sizes, compare
from truecast.checks.losses import OutputMetric
from truecast.checks.values import nudged

RNG = np.random.default_rng(0)


def compute_loss(budget, reference, actual):
    return OutputMetric(budget).compute_loss(reference, actual).mean


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(
    ("error", "grade"), [(0, "match"), (5e-6, "match"), (5e-4, "close"), (2e-3, "miss")]
)
def test_grades(error, grade):
    reference = np.array([1.0, -0.5, 0.0], np.float32)
    assert compare(reference, reference + np.float32(error)).grade == grade


@pytest.mark.parametrize(
    ("reference", "actual", "word"),
    [
        (np.zeros((1, 5)), np.zeros(5), "shape"),
        (np.zeros(2), np.zeros(2, np.float32), "float32"),
        (np.array([1.0, 2.0]), np.array([1.0, np.nan]), "NaN"),
        (np.array([1.0, np.inf]), np.array([1.0, -np.inf]), "infinity"),
        (np.array([10**6, 1]), np.array([10**6 + 1, 1]), "integers"),
    ],
)
def test_what_must_be_equal(reference, actual, word):
    assert word in compare(reference, actual).problem


def test_non_finite_values_in_the_same_places_match():
    reference = np.array([np.nan, -np.inf, 1.0])
    assert compare(reference, reference.copy()).grade == "match"


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_mask_does_not_hide_errors(mask):
    reference = np.where(np.tri(8) > 0, floats(8, 8), mask).astype(np.float32)
    assert (
        compare(reference, np.where(reference > -1e3, reference + 0.05, reference)).grade == "miss"
    )
    assert (
        compute_loss(
            Budget(output="y", kind="tensor", limit=0.01), reference, reference + np.float32(0.1)
        )
        > 0.05
    )


def test_boxes_do_not_hide_errors_in_scores():
    reference = (RNG.random((20, 5)) * [640, 640, 640, 640, 1]).astype(np.float32)
    channels = channel_sizes([reference])
    shift = np.float32(0.02)
    assert (
        compare(reference, reference + shift * np.float32([0, 0, 0, 0, 1]), channels).grade
        == "miss"
    )
    assert (
        compare(reference, reference + shift * np.float32([1, 1, 1, 1, 0]), channels).grade
        == "close"
    )


def test_a_nudge_keeps_ties_and_whole_numbers():
    values = np.float32([0, 3, 0.3, 0.3, *RNG.random(50)])
    moved = nudged(values, seed=1)
    assert list(moved[:2]) == [0, 3] and moved[2] == moved[3]
    assert 0 < np.abs(moved - values).max() < 3e-6


def test_logits_are_judged_by_kl():
    budget = Budget(output="y", kind="logits", limit=0.03, class_axis=-1)
    reference, actual = np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]])
    expected = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    assert compute_loss(budget, reference, actual) == pytest.approx(expected)
    assert compute_loss(budget, reference, reference + 7) == pytest.approx(0)
    one_logit = Budget(output="y", kind="logits", limit=0.03, class_axis=class_axis((None, 1)))
    assert compute_loss(one_logit, np.zeros((1, 1)), np.log([[9.0]])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((None, 10), -1),
        ((None, None, 9), -1),
        ((None, 29, None), 1),
        ((1, 21, 8, 8), 1),
        ((None,), None),
    ],
)
def test_class_axis(shape, axis):
    assert class_axis(shape) == axis


def test_the_other_kinds():
    embedding = Budget(output="y", kind="embedding", limit=0.99)
    assert (
        compute_loss(embedding, np.array([[1.0, 0], [0, 2]]), np.array([[5.0, 0], [1, 0]])) == 0.5
    )
    assert embedding.allowed_loss == pytest.approx(0.01)
    image = Budget(output="y", kind="image", limit=40, peak=255)
    assert compute_loss(image, np.zeros(4), np.full(4, 2.55)) == pytest.approx(image.allowed_loss)
    tensor = Budget(output="y", kind="tensor", limit=0.01)
    assert compute_loss(tensor, np.array([3.0, 4.0]), np.array([3.0, 4.5])) == pytest.approx(0.1)
    assert compute_loss(tensor, np.ones(2), np.array([1, np.nan])) == math.inf


def test_the_bound_is_one_sided_and_tightens():
    losses, names = RNG.normal(1, 0.5, 400), list(map(str, range(400)))
    bound = statistics.upper_bound(losses, names)
    assert bound == pytest.approx(losses.mean() + 1.645 * losses.std() / 20, abs=0.004)
    assert statistics.upper_bound(losses, names, risk=0.05 / 3) > bound


def test_crops_of_one_photo_are_not_independent_evidence():
    losses = np.repeat(RNG.random(8), 12)
    by_photo = statistics.upper_bound(losses, [str(k // 12) for k in range(96)])
    assert by_photo > statistics.upper_bound(losses, list(map(str, range(96)))) + 0.04


@pytest.mark.parametrize(
    ("lost", "gained", "real"), [(12, 1, True), (4, 1, False), (25, 20, False)]
)
def test_top1_drop(lost, gained, real):
    before = np.array([True] * lost + [False] * gained + [True] * 200)
    after = np.array([False] * lost + [True] * gained + [True] * 200)
    assert statistics.top1_drop_is_real(before, after) is real


def test_clearly_faster_needs_a_margin_and_most_rounds():
    assert statistics.is_clearly_faster([8, 16, 8, 9], [10, 20, 10, 10], 1.25)
    assert not statistics.is_clearly_faster([9.9] * 4, [10] * 4, 1.01)
    assert not statistics.is_clearly_faster([5, 11, 5, 11], [10] * 4, 1.25)
