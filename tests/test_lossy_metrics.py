"""Each lossy metric rejects the wrong outputs that a plain mean would pass. Arrays only."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, softmax

from truecast.checks.budgets import get_limit
from truecast.checks.probabilities import recognize_probabilities
from truecast.checks.statistics import estimate_latencies, summarize_losses
from truecast.search.evidence import Stored
from truecast.search.output_metrics import fit_output_metrics
from truecast.search.stratification import stratify_splits
from truecast.search.timing import build_timings
from truecast.spec import Axis, InputSpec, OutputSpec

LENGTH = Axis(name="length")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def judge(kind, expected, actual, inputs=None, shape=None, limits=None):
    """Return the worse of the two mean losses as a fraction of the budget, and the metrics."""
    spec = OutputSpec(
        name="y", dtype=str(expected.dtype), shape=shape or expected.shape[1:], kind=kind
    )
    spec = recognize_probabilities(spec, list(expected), is_kind_stated=False)
    inputs = inputs or {}
    rows = [[values[index] for values in inputs.values()] for index in range(len(expected))]
    samples = [(row, [output]) for row, output in zip(rows, expected, strict=True)]
    limit = get_limit(spec.kind, limits or {})
    metrics = fit_output_metrics(list(inputs), [spec], samples, {"y": limit})
    losses = [
        metrics.compute_losses(row, outputs, [output.astype(expected.dtype)])[0]
        for (row, outputs), output in zip(samples, actual, strict=True)
    ]
    return summarize_losses(losses).worst_mean / metrics.metrics[0].budget.allowed_loss, metrics


FLAT_OUTPUTS = {
    "logits": lambda noise: 0.05 * noise,
    "multilabel": lambda noise: noise - 12,
    "probabilities": lambda noise: softmax(0.05 * noise, -1),
    "embedding": lambda noise: 5 + 0.1 * noise,
    "image": lambda noise: 0.5 + 0.003 * noise,
    "tensor": lambda noise: 300 + noise,
}


@pytest.mark.parametrize("kind", FLAT_OUTPUTS)
@pytest.mark.parametrize("is_limit_stated", [False, True])
def test_shuffled_and_constant_outputs_fail_and_a_near_one_passes(kind, is_limit_stated, rng):
    noise, transform = rng.standard_normal((64, 1, 20)), FLAT_OUTPUTS[kind]
    expected = transform(noise)
    limits = {kind: 0.5} if is_limit_stated else {}
    constant = np.broadcast_to(expected.mean(0), expected.shape)
    assert judge(kind, expected, rng.permutation(expected), limits=limits)[0] > 1.9
    assert judge(kind, expected, constant, limits=limits)[0] > 1.9
    near = transform(noise + 0.05 * rng.standard_normal(noise.shape))
    fraction, metrics = judge(kind, expected, near, limits=limits)
    assert fraction < 1 and "tightened" in metrics.notes[0]


def test_an_informative_output_keeps_its_budget(rng):
    expected = 4 * rng.standard_normal((64, 1, 20))
    _, metrics = judge("logits", expected, expected)
    assert (metrics.metrics[0].budget.limit, metrics.notes) == (0.03, [])


@pytest.mark.parametrize("shape", [(1, 4), (0, 4)])
def test_a_constant_or_empty_output_cannot_fail(shape):
    expected = np.full((64, *shape), 3.0)
    assert not judge("tensor", expected, expected)[1].can_fail


@pytest.mark.parametrize("kind", ["logits", "multilabel", "tensor", "probabilities"])
def test_probabilities_have_the_loss_of_their_logits(kind, rng):
    logits = 3 * rng.standard_normal((64, 1, 10, 4, 4))
    noisy = logits + 0.3 * rng.standard_normal(logits.shape)
    fraction, metrics = judge(kind, softmax(logits, 2), softmax(noisy, 2))
    assert metrics.output_specs[0].kind == "probabilities"
    assert fraction == pytest.approx(judge("logits", logits, noisy)[0], rel=1e-3)


def test_sigmoid_outputs_have_the_loss_of_their_logits(rng):
    logits = 3 * rng.standard_normal((64, 1, 10))
    noisy = logits + 0.3 * rng.standard_normal(logits.shape)
    expected = judge("multilabel", logits, noisy)[0]
    assert judge("multilabel", expit(logits), expit(noisy))[0] == pytest.approx(expected, rel=1e-2)
    assert judge("tensor", expit(logits), expit(noisy))[1].output_specs[0].kind == "tensor"


def test_probabilities_must_sum_to_one(rng):
    expected = softmax(3 * rng.standard_normal((64, 1, 10)), -1)
    assert judge("probabilities", expected, 2 * expected)[0] == pytest.approx(
        (1 - math.log(2)) / 0.03
    )


@pytest.mark.parametrize("kind", ["tensor", "image"])
def test_boxes_do_not_hide_sparse_scores(kind, rng):
    expected = 640 * rng.random((32, 1, 7, 500))
    expected[:, :, 4:] = 0.9 * (rng.random((32, 1, 3, 500)) < 0.005)
    erased = expected * np.array([1, 1, 1, 1, 0, 0, 0])[:, None]
    assert judge(kind, expected, erased)[0] > 10
    assert judge(kind, expected, expected * 1.001)[0] < 1


@pytest.mark.parametrize("kind", ["embedding", "logits", "multilabel", "image", "tensor"])
@pytest.mark.parametrize(
    "marker", ["zeros", "attention_mask", "mask", "key_padding_mask", "input_ids", "lengths"]
)
def test_padding_does_not_dilute_the_loss(kind, marker, rng):
    expected = 3 * rng.standard_normal((32, 1, 200, 16))
    is_real = np.broadcast_to(np.arange(200) < 8, (32, 1, 200))
    actual = expected + is_real[..., None] * rng.standard_normal(expected.shape)
    values = {
        "key_padding_mask": ~is_real,
        "input_ids": is_real * rng.integers(5, 1000, is_real.shape),
        "lengths": np.full((32, 1), 8),
    }.get(marker, 1 * is_real)
    shape = (1,) if marker == "lengths" else (1, LENGTH)
    inputs = {InputSpec(name=marker, dtype=str(values.dtype), shape=shape): values}
    if marker == "zeros":
        expected, actual, inputs = expected * is_real[..., None], actual * is_real[..., None], {}

    def compute_mean_loss(expected, actual, inputs):
        _, metrics = judge(kind, expected, actual, inputs, (1, None, 16))
        row = [values[0] for values in inputs.values()]
        loss = metrics.compute_losses(row, [expected[0]], [actual[0]])[0].mean
        return loss * metrics.metrics[0].budget.peak ** 2

    unpadded = compute_mean_loss(expected[:, :, :8], actual[:, :, :8], {})
    assert compute_mean_loss(expected, actual, inputs) == pytest.approx(unpadded)


def test_errors_in_masked_padding_do_not_count(rng):
    expected = rng.standard_normal((32, 1, 20, 16))
    mask = np.broadcast_to(1 * (np.arange(20) >= 12), (32, 1, 20))
    inputs = {InputSpec(name="attention_mask", dtype="int64", shape=(1, LENGTH)): mask}
    actual = np.where(mask[..., None], expected, -expected)
    assert judge("embedding", expected, actual, inputs, (1, None, 16))[0] == 0


@pytest.mark.parametrize("name", ["mask", "observed_mask", "global_attention_mask"])
def test_another_mask_hides_no_position(name, rng):
    expected = rng.standard_normal((32, 1, 20, 16))
    mask = np.broadcast_to(1 * (np.arange(20) < 12), (32, 1, 20))
    inputs = {InputSpec(name=name, dtype="int64", shape=(1, LENGTH)): mask}
    assert judge("tensor", expected, expected * mask[..., None], inputs, (1, None, 16))[0] == 100


def test_an_encoder_mask_hides_no_decoder_position(rng):
    expected = rng.standard_normal((32, 1, 20, 16))
    mask = np.broadcast_to(1 * (np.arange(20) < 12), (32, 1, 20))
    inputs = {
        InputSpec(name="attention_mask", dtype="int64", shape=(1, LENGTH)): mask,
        InputSpec(name="ids", dtype="int64", shape=(1, Axis(name="steps"))): mask.cumsum(1),
    }
    assert judge("tensor", expected, expected * mask[..., None], inputs, (1, None, 16))[0] == 100


def test_one_empty_box_does_not_let_boxes_hide_scores(rng):
    expected = rng.random((300, 1, 5)) * [640, 640, 640, 640, 1]
    expected[7, :, :4] = 0
    assert judge("tensor", expected, expected * [1, 1, 1, 1, 0])[0] > 90


def test_the_order_of_the_samples_does_not_tighten_the_budget():
    expected = 2 + np.sin(np.arange(2000)[:, None, None] / 300 + np.arange(4))
    assert judge("tensor", expected, expected * 1.003)[0] == pytest.approx(0.3)


def test_a_mask_as_long_as_a_pooled_vector_hides_none_of_it(rng):
    expected = rng.standard_normal((32, 1, 16))
    mask = np.broadcast_to(1 * (np.arange(16) < 4), (32, 1, 16))
    inputs = {InputSpec(name="attention_mask", dtype="int64", shape=(1, 16)): mask}
    assert judge("tensor", expected, expected * mask, inputs)[0] > 50


@pytest.mark.parametrize("kind", ["logits", "multilabel", "tensor", "integers"])
def test_a_rare_class_counts(kind, rng):
    common = rng.standard_normal((1000, 1, 3)) * 0.1 + [5, -5, -5]
    common[::2] = common[::2, :, [1, 0, 2]]
    expected = common.copy()
    expected[::500, :, 2] = 12
    if kind == "integers":
        kind, expected, common = "tensor", expected.argmax(-1), common.argmax(-1)
    assert judge(kind, expected, common)[0] > 10


def test_rare_classes_are_calibrated_on_and_tested():
    samples = [Stored(str(index), Path(), (), (), str(index), ()) for index in range(200)]
    classes = {sample: {0} for sample in samples}
    classes |= {samples[index]: {class_id} for index, class_id in ((150, 1), (160, 1), (170, 2))}
    classes |= {samples[index]: {3} for index in (40, 41)}
    splits = SimpleNamespace(
        calibration=samples[:50],
        choice=samples[50:100],
        verdict=samples[100:],
        unused=[],
        is_verdict_held_out=False,
    )
    stratify_splits(splits, classes)
    assert set().union(*(classes[sample] for sample in splits.calibration[:4])) == {0, 1, 2, 3}
    assert set().union(*(classes[sample] for sample in splits.verdict)) == {0, 1, 3}
    assert len({*splits.calibration, *splits.choice, *splits.verdict}) == 200
    assert len(splits.verdict) == 100


def test_latencies_cancel_the_drift_of_rounds_that_some_files_left():
    drift = np.array([2.0] * 3 + [1.0] * 9)  # the machine was busy during the first three rounds
    rounds = {"pytorch": 0.1 * drift[:3], "slow": 0.06 * drift[:3], "fast": 0.05 * drift}
    assert estimate_latencies(rounds) == pytest.approx({"pytorch": 0.1, "slow": 0.06, "fast": 0.05})
    timings = build_timings(rounds, "pytorch")
    assert [timing.p50_ms * timing.speedup for timing in timings.values()] == pytest.approx(
        [100] * 3
    )
