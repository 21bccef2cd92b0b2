"""The lossy passes: what each gains over the plain way, and what each must not touch."""

from dataclasses import replace

import pytest
import torch
from networks import Function, Residual, Transformer, rewritten, surveyed
from torch import nn

from truecast.capture import markers
from truecast.checks.budgets import Budget
from truecast.checks.losses import OutputMetric
from truecast.passes.attention import ATTENTION
from truecast.passes.layers import layers
from truecast.passes.lossy.channels import removable_channels
from truecast.passes.lossy.merging import merge_points, merge_tokens
from truecast.passes.lossy.pruning import cuts, narrow, pruned
from truecast.passes.lossy.quantize import Grid, choose_grid, quantize
from truecast.passes.lossy.sensitivity import visits
from truecast.passes.lossy.streams import levelled, residual_streams
from truecast.passes.lossy.survey import survey_ranges
from truecast.passes.network import shape
from truecast.search.tradeoff import Setting, settings_within


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("kind", "limit", "axis"),
    [
        ("logits", 0.03, -1),
        ("probabilities", 0.03, -1),
        ("probabilities", 0.03, None),
        ("multilabel", 0.03, None),
        ("embedding", 0.99, None),
        ("image", 40, None),
        ("tensor", 0.01, None),
    ],
)
def test_gradients_predict_the_share_of_the_budget_that_an_error_costs(kind, limit, axis):
    budget = Budget(output="y", kind=kind, limit=limit, class_axis=axis)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 40)), torch.randn(3, 8)
    if kind == "probabilities":
        model.append(nn.Softmax(axis) if axis else nn.Sigmoid())
    network, error, generator = rewritten(model, x), 0.01 * torch.randn(3, 8), torch.Generator()
    effects = [
        (visits(network, [x], [OutputMetric(budget)], generator)[0].input_gradient * error).sum()
        ** 2
        for _ in range(400)
    ]
    loss = OutputMetric(budget).compute_loss(model(x).numpy(), model(x + error).numpy())
    real = budget.as_share(loss.mean)
    assert float(sum(effects)) / 400 == pytest.approx(real, rel=0.25)


def test_ranges_are_surveyed_past_a_shortened_size():
    model = Function(lambda m, x: m.f(markers.same_values(x, x.shape, [])), f=nn.Linear(8, 4))
    x = torch.randn(3, 8)
    assert survey_ranges([(rewritten(model, x), [x])], torch.Generator())


def int8_error(layer, quantized, x):
    rounded = x + quantized.grid.error_in(x) - quantized.grid.origin
    actual = replace(layer, weight=quantized.as_floats(layer), bias=quantized.bias)(rounded)
    return float((actual - layer(x)).square().mean())


def one_layer(make, model):
    ((layer, seen),) = surveyed(rewritten(model, make()), [make() for _ in range(16)]).values()
    return layer, seen


def test_a_step_for_each_channel_tames_an_outlier():
    sizes = torch.tensor([300.0] + [1.0] * 31)
    model = nn.Linear(32, 32)
    model.weight /= sizes
    layer, seen = one_layer(lambda: torch.randn(64, 32) * sizes, model)
    plain = Grid((seen.high.max() / 127).expand(32), torch.zeros(32), 128)
    grids = (choose_grid(layer, seen, 127, scales_freely=True), plain)
    x = torch.randn(500, 32) * sizes
    ours, theirs = (int8_error(layer, quantize(layer, seen, each, 127), x) for each in grids)
    assert ours < theirs / 100


def test_even_channels_share_one_step_where_scaling_takes_time():
    layer, seen = one_layer(lambda: torch.rand(64, 32), nn.Linear(32, 32))
    assert len(choose_grid(layer, seen, 127, scales_freely=False).step.unique()) == 1


def test_a_padded_layer_keeps_zero_on_its_grid():
    layer, seen = one_layer(lambda: torch.randn(1, 4, 8, 8) + 2, nn.Conv2d(4, 4, 3, padding=1))
    assert not choose_grid(layer, seen, 127, scales_freely=True).error_in(torch.zeros(1, 4)).any()


def test_compensated_rounding_beats_the_nearest_and_stays_in_range():
    mixing = torch.randn(8, 128)

    def make():
        return torch.randn(256, 8) @ mixing + 0.1 * torch.randn(256, 128)

    layer, seen = one_layer(make, nn.Linear(128, 32))
    grid, x = choose_grid(layer, seen, 7, scales_freely=True), make()
    ours, nearest = (
        quantize(layer, each, grid, 7) for each in (seen, replace(seen, covariance=None))
    )
    assert int8_error(layer, ours, x) < int8_error(layer, nearest, x) / 4
    assert ours.integers.abs().max() == 7


def inverted_residual():
    def forward(m, x):
        wide = m.filter(m.expand(x).relu()).relu()
        return x + m.project(wide * m.gate(wide.mean((2, 3), keepdim=True)).sigmoid())

    model = Function(
        forward,
        expand=nn.Conv2d(8, 32, 1),
        filter=nn.Conv2d(32, 32, 3, padding=1, groups=32),
        gate=nn.Sequential(nn.Conv2d(32, 4, 1), nn.ReLU(), nn.Conv2d(4, 32, 1)),
        project=nn.Conv2d(32, 8, 1),
    )
    for layer in (model.expand, model.filter, model.gate[2]):  # each channel has a twin
        layer.weight[16:], layer.bias[16:] = layer.weight[:16], layer.bias[:16]
    return model


def test_pruning_removes_the_channels_that_others_predict():
    model, samples = inverted_residual(), [torch.randn(1, 8, 12, 12) for _ in range(60)]
    network = rewritten(model, samples[0])
    found = surveyed(network, samples, OutputMetric(Budget(output="y", kind="tensor", limit=0.05)))
    (channels,) = (each for each in removable_channels([network]) if each.filters)
    assert (len(channels.writers), len(channels.readers)) == (2, 2)
    (cut,) = cuts([found[key] for key in channels.readers])
    narrow(network, pruned(found, {channels: cut.kept}))
    assert [len(each.weight) for each in layers(network)] == [16, 16, 4, 16, 8]
    x = torch.randn(1, 8, 12, 12)
    assert (network.run([x])[0] - model(x)).norm() < 0.1 * (model(x) - x).norm()


def test_new_weights_leave_each_use_of_a_layer_its_own_stride():
    def forward(m, x):
        return nn.functional.conv2d(m.f(x), m.f.weight, m.f.bias, stride=2)

    model, x = Function(forward, f=nn.Conv2d(4, 4, 3)), torch.randn(1, 4, 9, 9)
    network = rewritten(model, x)
    ((key, (layer, seen)),) = surveyed(network, [x]).items()
    narrow(network, {key: (replace(layer, weight=2 * layer.weight), seen)})
    model.f.weight *= 2
    torch.testing.assert_close(network.run([x])[0], model(x))


@pytest.mark.parametrize(
    "between",
    [
        nn.LayerNorm(32),
        nn.Softmax(-1),
        nn.AvgPool1d(3, 1, 1),
        Function(lambda _, x: x.flip(-1)),
        Function(lambda m, x: (x.relu() * m.gain).tanh(), gain=torch.rand(32)),
    ],
)
def test_channels_that_something_else_depends_on_are_not_removable(between):
    model = nn.Sequential(nn.Linear(8, 32), between, nn.Linear(32, 8))
    assert not removable_channels([rewritten(model, torch.randn(2, 8))])


def test_nor_are_those_of_a_layer_that_is_also_used_elsewhere():
    parts = {"a": nn.Linear(8, 32), "b": nn.Linear(32, 8)}
    model = Function(lambda m, x: m.b(m.a(x).relu()) + m.a(x.sin()).sum(-1, True), **parts)
    assert not removable_channels([rewritten(model, torch.randn(2, 8))])


@pytest.mark.parametrize("pool", [lambda x: x[:, 0], lambda x: x.mean(1), lambda x: x])
def test_merging_tokens_that_are_equal_changes_nothing(pool):
    model = Transformer(4, pool)
    network = rewritten(model, torch.randn(2, 65, 32), free=[0])
    merge_tokens(network, {0: 0.2, 1: 0.15})
    assert [shape(each.args[1])[1] for each in network.calls(ATTENTION)] == [65, 52, 44, 44]
    x = torch.cat([torch.randn(3, 1, 32), torch.randn(3, 8, 32).repeat_interleave(8, 1)], 1)
    torch.testing.assert_close(network.run([x])[0], model(x), rtol=1e-3, atol=1e-4)


def test_a_free_number_of_tokens_is_not_merged():
    assert not merge_points(rewritten(Transformer(), torch.randn(2, 65, 32), free=[1]))


def test_the_budget_goes_to_the_best_bargains():
    knobs = {
        "cheap": [Setting(0.2, 0.1), Setting(0.25, 0.6)],
        "fair": [Setting(0.1, 0.3)],
        "dear": [Setting(0.001, 0.2)],
    }
    assert settings_within(knobs, 0.5, 0.04) == ({"cheap": 0, "fair": 0}, pytest.approx(0.4))
    assert settings_within(knobs, 9.0, 0.04)[0] == {"cheap": 1, "fair": 0}
    assert settings_within(knobs, 0.01, 0.04) == ({}, 0)


def streams_of(model):
    samples = [torch.randn(1, 3, 8, 8) for _ in range(8)]
    network = rewritten(model, samples[0])
    found = surveyed(network, samples)
    return network, found, residual_streams([network], found)


def test_levelling_a_residual_stream_keeps_the_answer_and_evens_its_channels():
    model, x = Residual().eval(), torch.randn(1, 3, 8, 8)
    network, found, (stream,) = streams_of(model)
    assert (len(stream.summands), len(stream.readers)) == (2, 3)
    level = levelled(found, [stream], 127)
    narrow(network, level)
    torch.testing.assert_close(network.run([x])[0], model(x), rtol=1e-3, atol=1e-4)
    for key in stream.readers:
        before, after = (e[key][1].high.max() / e[key][1].high.median() for e in (found, level))
        assert after < before / 10


@pytest.mark.parametrize(
    "activation", [nn.SiLU(), nn.ReLU6(), nn.Identity(), lambda x: x.relu() + 1]
)
def test_a_stream_that_is_signed_or_minds_its_scale_is_left_alone(activation):
    assert not streams_of(Residual(activation).eval())[2]
