"""A model that is traced one sample at a time is probed where its batch size matters."""

import pytest
import torch
from networks import Function

import truecast
from truecast.capture.batch_conditions import probe_batch_conditions
from truecast.capture.eager import Eager
from truecast.capture.probing import Prober
from truecast.settings import Interface


def list_probed_batches(condition, directory, axis="batch"):
    model = Function(lambda model, x: x * 2 if condition(model, x) else x)
    model.limit, model.gains = 1234, {77: 2.0}
    eager = Eager(model, (torch.ones(2, 3),), {"x": {0: axis}}, Interface())
    prober = Prober(eager, directory, 0)
    probe_batch_conditions(eager, prober)
    return [probe.sizes["batch"] for probe in prober.probes[1:]]


@pytest.mark.parametrize(
    ("condition", "expected_batches"),
    [
        (lambda _, x: len(list(x)) > 5000, [5001, 5002]),
        (lambda _, x: x.shape[0] % 7 == 0, [7, 14]),
        (lambda _, x: not x.size(0) % 7, [7, 14]),
        (lambda model, x: x.size()[0] == model.limit, [1234]),
        (lambda model, x: x.numel() / 3 > model.limit, [1235, 1236]),
        (lambda model, x: len(x) // model.limit, [1234, 1235]),
        (lambda model, x: min(len(x), model.limit) < 0, [1235, 1236]),
        (lambda model, x: any(k == model.limit for k, _ in enumerate(x)), [1235]),
        (lambda model, x: int(len(x) / model.limit), [1234, 1235]),
        (lambda model, x: model.gains.get(len(x)), [77]),
        (lambda model, x: x.shape[1] > model.limit or len(x) == 0, []),
    ],
)
def test_the_other_outcome_is_probed(condition, expected_batches, tmp_path):
    assert list_probed_batches(condition, tmp_path) == expected_batches


def test_a_condition_outside_the_range_is_not_probed(tmp_path):
    assert not list_probed_batches(lambda _, x: len(x) > 64, tmp_path, ("batch", 1, 64))


@pytest.mark.parametrize("limit", [1500, 4_000_000])
def test_a_threshold_in_an_attribute_is_never_missed(limit, tmp_path):
    def forward(model, x):
        x = torch.stack([x[k] for k in sorted(range(len(x)), key=hash)])
        return x * 2 if len(x) > model.limit else x

    model = Function(forward)
    model.limit = limit
    with pytest.raises(truecast.TruecastError, match=f"batch={limit + 1}"):
        truecast.export(model, torch.randn(1, 64), out=tmp_path, dynamic={"x": {0: "batch"}})
