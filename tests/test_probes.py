"""Probes from the user's samples and from extreme integers, and the probes stored in a bundle."""

import numpy as np
import pytest
import torch
from support import assert_gives_answers
from torch import nn

import truecast
from truecast.capture.eager import Eager
from truecast.capture.probing import Prober
from truecast.checks.store import save_arrays
from truecast.search import probes, sample_probes
from truecast.search.evidence import Stored
from truecast.search.integer_probes import probe_integer_ranges
from truecast.search.judge import Judge, summarize_sample_checks
from truecast.search.keeping import add_regression_probes
from truecast.search.reach import Reach
from truecast.settings import Interface

PAST_FLOAT32, PAST_INT32 = "integers past 2^24", "integers past 2^32"
NEGATIVE, NEGATIVE_PAST_INT32 = "negative integers", "integers below -2^32"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Embedding(1000, 8)

    def forward(self, *inputs):
        return self.function(self.table, *inputs)


def embed_hashed(table, ids):
    return table(ids % 1000).mean(1)


def create_prober(directory, function, *example, dynamic=None):
    eager = Eager(Function(function), example, dynamic, Interface())
    return eager, Prober(eager, directory, 0)


def store_samples(directory, arrays):
    return [
        Stored(
            f"row {k}", save_arrays(directory / f"row{k}", [values]), (values.shape,), (), "", ()
        )
        for k, values in enumerate(arrays)
    ]


def draw_rows(count):
    return list(np.random.default_rng(0).random((count, 1, 4), np.float32))


def test_one_wrong_sample_in_a_thousand_is_named(tmp_path):
    eager, prober = create_prober(tmp_path, lambda _, x: x * 2, torch.rand(1, 4))
    rows = draw_rows(1000)
    probes.probe_samples(prober, store_samples(tmp_path, rows))
    results = [
        [x * (3 if np.array_equal(x, rows[617]) else 2) for x in probe.inputs]
        for probe in prober.probes
    ]
    assert len(prober.probes) == 1001
    assert "on the sample 'row 617'" in str(Judge(eager, prober.probes).exact(results, []))


def test_a_slow_model_gets_the_extreme_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_probes, "_MAX_TOTAL_SECONDS", 0)
    rows = draw_rows(300)
    rows[7][0, 0], rows[150][0, 1], rows[299][0, 2] = 90, -90, np.nan
    rows[40] = np.tile(rows[40], (2, 1))
    dynamic = {"inputs": {0: "batch"}}
    _, prober = create_prober(tmp_path, lambda _, x: x * 2, torch.rand(1, 4), dynamic=dynamic)
    probes.probe_samples(prober, store_samples(tmp_path, rows))
    expected = {f"the sample 'row {index}'" for index in (7, 40, 150, 299)}
    assert {probe.style for probe in prober.probes[1:]} == expected


def test_a_sample_that_the_model_rejects_is_an_error(tmp_path):
    _, prober = create_prober(tmp_path, lambda table, ids: table(ids), torch.tensor([[1, 2]]))
    samples = store_samples(tmp_path, [np.array([[3, 4]]), np.array([[3, 1000]])])
    with pytest.raises(truecast.UsageError, match="fails on the sample 'row 1': IndexError"):
        probes.probe_samples(prober, samples)


def test_sample_checks_are_aggregated(tmp_path):
    eager, prober = create_prober(tmp_path, lambda _, x: x * 2, torch.rand(1, 4))
    probes.probe_samples(prober, store_samples(tmp_path, draw_rows(50)))
    results, checks = [probe.outputs for probe in prober.probes], []
    results[9][0] *= 1.0005
    assert Judge(eager, prober.probes).exact(results, checks) is None
    summary = summarize_sample_checks(prober.probes, checks)
    assert [(check.values, check.grade) for check in summary] == [
        ("the example", "match"),
        ("49 data samples", "match"),
        ("1 data sample", "close"),
    ]
    assert summary[-1].error == pytest.approx(5e-4, rel=0.01)


def test_a_runtime_error_does_not_quote_an_input_value(tmp_path):
    eager, prober = create_prober(tmp_path, embed_hashed, torch.tensor([[31337, 5]]))
    miss = Judge(eager, prober.probes).exact(["node_5: idx=31337 is not in [-1000,999]"], [])
    assert miss.problem == "the runtime fails: node_5: idx=<input value> is not in [-1000,999]"


def select_positive(_, x):
    return x[x > 1e9], x * 2


def test_an_output_that_is_always_empty_is_not_verified(tmp_path):
    model, example = Function(select_positive), (torch.rand(1, 4),)
    with pytest.raises(truecast.CheckError, match="is empty on every probe"):
        truecast.export(model, example, out=tmp_path)
    data = [(torch.rand(1, 4) * scale,) for scale in (1, 1, 1e12)]
    artifact = truecast.export(model, example, out=tmp_path, data=data).manifest.artifact()
    assert artifact.status == "verified"
    assert "3 data samples" in {check.values for check in artifact.checks}


def test_an_output_that_cannot_have_elements_is_verified(tmp_path):
    model = Function(lambda _, x: (x[:, :0], x * 2))
    bundle = truecast.export(model, (torch.rand(1, 4),), out=tmp_path)
    assert bundle.manifest.artifact().status == "verified"


def test_empty_outputs_do_not_outweigh_excused_ones(tmp_path):
    def detect(_, x):
        return (x[x > 2] * 1e6).sin(), x * 2

    eager, prober = create_prober(tmp_path, detect, torch.rand(1, 4))
    probes.probe_samples(prober, store_samples(tmp_path, [*draw_rows(20), draw_rows(1)[0] + 3]))
    results = [[boxes + 0.05, doubled] for boxes, doubled in (p.outputs for p in prober.probes)]
    judge = Judge(eager, prober.probes)
    assert "unsteady" in judge.exact(results, checks := []).problem
    assert [check.error > 0.04 for check in checks if check.grade == "excused"] == [True]
    empty = judge.checks(prober.example, results[0])[0]
    assert (empty.grade, empty.error) == ("same form", None)


def test_matching_samples_do_not_outweigh_excused_probes(tmp_path):
    eager, prober = create_prober(tmp_path, lambda _, x: x.sin(), torch.rand(1, 4) * 1e6)
    probes.probe_samples(prober, store_samples(tmp_path, draw_rows(20)))
    results = [probe.outputs for probe in prober.probes]
    results[0][0] += 0.05
    assert "unsteady" in Judge(eager, prober.probes).exact(results, []).problem


def test_samples_that_add_no_branch_are_dropped_for_coverage(tmp_path):
    eager, prober = create_prober(tmp_path, lambda _, x: x * 2, torch.rand(1, 4))
    probes.probe_samples(prober, store_samples(tmp_path, draw_rows(50)))
    assert len(Reach(eager, None).drop_redundant_samples(prober.probes)) == 5


def pool_by_length(_, x, lengths):
    mask = torch.arange(x.shape[1]) < lengths[:, None]
    return (x * mask).sum(1) / lengths[:, None], (lengths + 1) // 2


def repeat_step(_, x, counts):
    for _ in range(counts.tolist()[0][0]):
        x = x.cos()
    return x


IDS, FLOATS = torch.tensor([[17, 900, 4, 256]]), torch.linspace(0, 1, 12).reshape(2, 6)
ALL_RANGES = {PAST_FLOAT32, PAST_INT32, NEGATIVE, NEGATIVE_PAST_INT32}
INTEGER_MODELS = {
    "hash": (embed_hashed, [IDS], ALL_RANGES),
    "hash of int32": (embed_hashed, [IDS.int()], {PAST_FLOAT32, NEGATIVE}),
    "hash of zeros": (embed_hashed, [IDS * 0], ALL_RANGES),
    "hash of one row": (
        lambda t, x, i: x.sum() + t(i % 7),
        [FLOATS, torch.tensor([3, 5])],
        ALL_RANGES,
    ),
    "hash and tokens": (lambda t, a, b: t(a) + t(b % 1000), [IDS, IDS], ALL_RANGES),
    "counts": (lambda _, n: n.float().log1p(), [IDS], {PAST_FLOAT32, PAST_INT32}),
    "tokens": (lambda table, ids: table(ids), [IDS], set()),
    "mask": (lambda t, i, m: (t(i) * m[..., None]).sum(1) / m.sum(), [IDS, IDS * 0 + 1], set()),
    "lengths": (pool_by_length, [FLOATS, torch.tensor([6, 3])], set()),
    "size": (lambda _, n: torch.arange(n.max()), [IDS], set()),
    "repeats": (lambda _, n: n[0].repeat_interleave(n[0]), [IDS], set()),
    "loop count": (repeat_step, [FLOATS, IDS], {NEGATIVE}),
    "timestep": (lambda _, t: (t * 0.37).sin(), [IDS], {NEGATIVE}),
}


@pytest.mark.parametrize("name", INTEGER_MODELS)
def test_integer_ranges_are_probed_where_they_are_meaningful(tmp_path, monkeypatch, name):
    monkeypatch.setattr("truecast.search.integer_probes._BASE_TIMEOUT_SECONDS", 0.5)
    function, example, expected = INTEGER_MODELS[name]
    eager, prober = create_prober(tmp_path, function, *example)
    probe_integer_ranges(eager, prober, prober.example)
    assert {probe.style for probe in prober.probes[1:]} == expected
    assert not prober.rejections


ONES, ROW_VALUES = torch.ones(2, 6, dtype=torch.int64), torch.tensor([5, 3])
SMALL_EXAMPLES = {
    "integer hash": (lambda _, a: a % 1000, [torch.arange(8)]),
    "integer product": (lambda _, a: a * 2, [torch.arange(8)]),
    "hash of ones": (lambda _, x, a: (x * 2, a % 1000), [FLOATS, ONES]),
    "wide hash": (lambda _, x, a: (x * 2, a * 1_000_003), [FLOATS, ONES]),
    "31-bit hash": (lambda _, x, a: (x * 2, a % (2**31 - 1)), [FLOATS, ONES]),
    "boolean hash": (lambda _, x, a: (x * 2, a % 5 == 0), [FLOATS, ONES]),
    "sum of ones": (lambda _, a, b: a + b, [ONES, ONES.clone()]),
    "count": (lambda _, x, n: n.abs().log1p()[:, None] * x, [FLOATS, ROW_VALUES]),
    "threshold": (lambda _, t: t > 1.7e12, [ONES]),
    "threshold with a large example": (lambda _, t: t > 1.7e12, [IDS]),
    "low threshold": (lambda _, x, n: x * (n > 1000), [FLOATS, ONES]),
    "selection": (lambda _, x, t: x.where(t > 1.7e12, -x), [FLOATS, ONES]),
    "window": (lambda _, x, t: x * ((t > 1.7e12) & (t < 1.8e12)), [FLOATS, ONES]),
    "seconds": (lambda _, x, t: x * (t // 1000 >= 1_700_000_000), [FLOATS, ONES]),
    "nanoseconds": (lambda _, x, t: x * (t - 17 * 10**17 > 0), [FLOATS, ONES]),
}


@pytest.mark.parametrize("name", SMALL_EXAMPLES)
def test_a_probe_shows_truncation_to_32_bits(tmp_path, name):
    function, example = SMALL_EXAMPLES[name]
    eager, prober = create_prober(tmp_path, function, *example)
    probe_integer_ranges(eager, prober, prober.example)
    results = [
        eager([x.astype(np.int32).astype(x.dtype) if x.dtype == int else x for x in probe.inputs])
        for probe in prober.probes
    ]
    assert "integers" in str(Judge(eager, prober.probes).exact(results, []))


MASKS_AND_LENGTHS = {
    "returned mask": (lambda _, x, m: (x * m, m[:, ::2], m.sum(1), m.bool()), ONES),
    "additive mask": (lambda _, x, m: (x + (1.0 - m) * -1e4).softmax(-1), ONES),
    "filled mask": (lambda _, x, m: x.masked_fill(m == 0, -1e9).softmax(-1).argmax(-1), ONES),
    "normalized mask": (lambda _, x, m: nn.functional.layer_norm(x * m, [6]), ONES),
    "returned length": (lambda _, x, n: (x.argmax(-1), (n - 1) // 4 + 1), ROW_VALUES),
    "int32 length": (lambda _, x, n: (x * 2, ((n - 1) // 4 + 1).int()), ROW_VALUES),
    "rounded length": (lambda _, x, n: (x * 2, (n.float() / 2 + 1).floor().int()), ROW_VALUES),
    "biased mean": (lambda _, x, n: x / n[:, None].sqrt() + 1, ROW_VALUES),
    "clamped length": (lambda _, x, n: x / n.clamp(1, 512)[:, None].sqrt(), ROW_VALUES),
    "padding": (lambda _, x, n: (x * 2, torch.arange(600) >= n[:, None] * 100), ROW_VALUES),
}


@pytest.mark.parametrize("name", MASKS_AND_LENGTHS)
def test_masks_and_lengths_are_not_varied(tmp_path, name):
    function, values = MASKS_AND_LENGTHS[name]
    eager, prober = create_prober(tmp_path, function, FLOATS, values)
    probe_integer_ranges(eager, prober, prober.example)
    assert prober.probes == [prober.example]


@pytest.mark.parametrize("name", ["hash", "loop count", "timestep"])
def test_only_identifiers_are_varied_in_a_reference_file(tmp_path, name):
    function, example, _ = INTEGER_MODELS[name]
    eager, prober = create_prober(tmp_path, function, *example)
    probe_integer_ranges(eager, prober, prober.example, is_opaque=True)
    assert {probe.style for probe in prober.probes[1:]} == (ALL_RANGES if name == "hash" else set())


def test_a_hash_falls_back_to_onnx_runtime(tmp_path):
    model = Function(lambda t, ids: embed_hashed(t, ids) @ t.weight[:64].T).eval()
    data = [(torch.randint(0, 1000, (1, 4)),) for _ in range(64)]
    bundle = truecast.optimize(model, (IDS,), out=tmp_path / "exact", precision="fp32")
    assert {artifact.runtime for artifact in bundle.manifest.artifacts} == {"onnxruntime"}
    assert_gives_answers(bundle, model, [(IDS + 2**45,), (-IDS - 2**33,)])
    with pytest.raises(truecast.CheckError, match=r"on integers past 2\^\d+, output .* unrelated"):
        truecast.export(
            model, (IDS,), out=tmp_path / "lossy", data=data, target="openvino", precision="fp16"
        )


def require_boxes(_, boxes):
    assert (boxes[:, :2] < boxes[:, 2:]).all()
    return boxes * 2


def require_probabilities(_, x):
    assert torch.allclose(x.sum(-1), torch.ones(1)) and (x >= 0).all()
    return x.sqrt()


def draw_boxes():
    corners = 64 + torch.rand(9, 2) * 64
    return torch.cat([corners, corners + 50], 1)


def draw_additive_mask():
    return torch.zeros(4, 16).masked_fill(torch.rand(4, 16) < 0.3, -torch.inf)


def draw_ids():
    return torch.randint(520, 1000, (2, 16))


PRIVATE_EXAMPLES = {
    "multi-hot": (lambda _, x: x * 2, lambda: [(torch.rand(1, 256) < 0.2).float()]),
    "mask": (lambda t, i, m: t(i) * m[..., None], lambda: [draw_ids(), torch.rand(2, 16) < 0.5]),
    "scalar": (lambda _, x, n: x * n, lambda: [torch.rand(()) + 40, torch.randint(70, 99, ())]),
    "additive mask": (lambda _, mask: mask.softmax(-1), lambda: [draw_additive_mask()]),
    "boxes": (require_boxes, lambda: [draw_boxes()]),
    "probabilities": (require_probabilities, lambda: [(torch.rand(3, 6) / 9).softmax(-1)]),
}


@pytest.mark.parametrize("name", PRIVATE_EXAMPLES)
def test_stored_probes_are_the_same_for_different_examples(tmp_path, name):
    function, draw_example = PRIVATE_EXAMPLES[name]
    stored = []
    for _ in range(2):
        _, prober = create_prober(tmp_path, function, *draw_example())
        probes.probe_sizes(prober, ())
        (probe,) = add_regression_probes(prober)
        stored.append(probe.inputs)
    np.testing.assert_equal(*stored)


def test_guards_of_a_shared_axis_are_not_searched(tmp_path, monkeypatch):
    monkeypatch.setattr(Prober, "search", lambda *_: pytest.fail("a constant guard was searched"))
    model, example = Function(lambda _, *xs: sum(xs)), tuple(torch.rand(5, 2, 4))
    bundle = truecast.export(model, example, out=tmp_path, dynamic={"inputs": {0: "batch"}})
    assert bundle.manifest.artifact().status == "verified"
