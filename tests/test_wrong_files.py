"""A wrong file is never called right, and the message says where it goes wrong."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import truecast
from truecast.search import proof

BATCH = {"x": {0: "batch"}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 12)
        self.middle = nn.Sequential(nn.ReLU(), nn.Linear(12, 16), nn.Tanh())
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.middle(self.stem(x)))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)

    def forward(self, x):
        return self.function(self, x)


def refusal(model, folder, error=truecast.TruecastError, dynamic=BATCH, **settings):
    with pytest.raises(error) as caught:
        truecast.export(
            model, (torch.randn(1, 8),), out=folder / "out", dynamic=dynamic, **settings
        )
    assert not list(folder.iterdir())
    assert "Traceback" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def damage(monkeypatch):
    """Damages each ONNX graph just before it is saved."""

    def install(change):
        save = proof.save
        monkeypatch.setattr(proof, "save", lambda model, path: (change(model), save(model, path)))

    return install


def set_weight(model, number):
    for value in model.graph.initializers.values():
        if sorted(value.shape) == [12, 16]:
            weight = value.const_value.numpy().copy()
            weight[3, 3] = number
            value.const_value = ir.tensor(weight, name=value.name)


def test_a_corrupted_weight_fails_and_its_module_is_named(damage, tmp_path):
    damage(lambda model: set_weight(model, 0.9))
    message = refusal(Net(), tmp_path, truecast.CheckError)
    assert "is off by" in message
    assert "departs is 'middle.1'" in message
    assert "test_wrong_files.py:" in message


def test_no_module_is_blamed_where_none_can_be_compared(damage, tmp_path):
    class RowByRow(Net):
        def forward(self, x):
            return torch.stack([Net.forward(self, row) for row in x])

    damage(lambda model: set_weight(model, 0.9))
    message = refusal(RowByRow(), tmp_path, truecast.CheckError, dynamic=BATCH)
    assert "run in a loop or a branch" in message and "departs" not in message


def test_a_nan_fails(damage, tmp_path):
    damage(lambda model: set_weight(model, np.nan))
    assert "NaN" in refusal(Net(), tmp_path, truecast.CheckError)


def test_a_frozen_batch_size_fails(damage, tmp_path):
    def freeze(model):
        model.graph.inputs[0].shape = ir.Shape([1, 8])

    damage(freeze)
    assert "batch=2" in refusal(Net(), tmp_path, truecast.CheckError)


def test_a_file_that_silently_keeps_only_the_first_sample_fails(damage, tmp_path):
    def keep_first(model):
        graph, result = model.graph, model.graph.outputs[0]
        ends = [ir.node("Constant", [], {"value_ints": [number]}) for number in (0, 1)]
        first = ir.node("Slice", [result, *(end.outputs[0] for end in ends)])
        graph.extend([*ends, first])
        first.outputs[0].type = result.type
        graph.outputs[0] = first.outputs[0]

    damage(keep_first)
    assert "has shape [1, 4] where PyTorch gives [2, 4]" in refusal(Net(), tmp_path)


def test_a_check_that_cannot_fail_proves_nothing(tmp_path):
    model = Net()
    nn.init.zeros_(model.head.weight)
    assert "same answer to every probe" in refusal(model, tmp_path, truecast.CheckError)
    bundle = truecast.export(model, (torch.randn(1, 8),), out=tmp_path, allow_unverified=True)
    assert bundle.manifest.artifact().status == "unverified"


def test_better_probes_are_found_for_an_output_that_seldom_changes(tmp_path):
    model = Calls(lambda self, x: (self.linear(x) - 2000).relu())
    manifest = truecast.export(model, (torch.randn(1, 8),), out=tmp_path).manifest
    assert (manifest.artifact().status, manifest.notes) == ("verified", [])


def test_a_random_model_is_refused(tmp_path):
    assert "different answers" in refusal(Calls(lambda self, x: x + torch.randn_like(x)), tmp_path)


def test_a_model_with_memory_is_refused_and_left_as_it_was(tmp_path):
    model = Calls(lambda self, x: x + self.total.add_(x.sum(0)))
    model.total = nn.Buffer(torch.zeros(8))
    assert "earlier calls" in refusal(model, tmp_path)
    assert not model.total.any()


def test_an_axis_that_the_model_does_not_free_is_an_error(tmp_path):
    message = refusal(Net(), tmp_path, truecast.ExportError, {"x": {1: "features"}})
    assert "'features' was asked to be free" in message
    assert "in module 'Net'" in message


def test_a_frozen_axis_names_its_line(tmp_path):
    model = Calls(lambda self, x: x * len("-" * x.shape[1]))
    message = refusal(model, tmp_path, truecast.ExportError, {"x": {1: "features"}})
    assert "features would be frozen at test_wrong_files.py:" in message
    assert 'len("-" * x.shape[1])' in message


def test_a_short_range_is_covered_size_by_size(tmp_path):
    model = Calls(lambda self, x: x * len("-" * x.shape[1]))
    bundle = truecast.export(
        model, (torch.randn(1, 3),), out=tmp_path, dynamic={"x": {1: ("n", 1, 4)}}
    )
    for size in (1, 2, 3, 4):
        assert truecast.load(bundle)(np.ones((1, size), np.float32)).tolist() == [[size] * size]


def test_a_detour_through_another_library_is_explained(tmp_path):
    def forward(self, x):
        return torch.from_numpy(np.frombuffer(x.numpy().tobytes(), np.float32).copy())

    message = refusal(Calls(forward), tmp_path, truecast.ExportError)
    assert "test_wrong_files.py:" in message and "in module 'Calls'" in message
    assert "To fix it" in message


def test_a_miss_is_excused_only_where_pytorch_moves_as_far(tmp_path):
    # On values of 0..255 a sine of this argument is rounding noise; on small ones it is not.
    model = Calls(lambda self, x: (self.linear(x) * x.square().mean()).sin())
    checks = truecast.export(model, (torch.randn(4, 8),), out=tmp_path).manifest.artifact().checks
    grades = {check.values: check.grade for check in checks}
    assert grades["values in 0..255"] == "excused"
    assert grades["typical values"] == "match"
