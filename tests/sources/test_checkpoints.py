"""Checkpoints as training runs really leave them."""

import argparse
import collections
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from truecast.errors import UsageError
from truecast.settings import Loading
from truecast.sources.weights import choose, load_weights, matches


def net(depth=2, width=4, bias=True):
    blocks = nn.Sequential(*(nn.Linear(width, width, bias) for _ in range(depth)))
    return nn.ModuleDict({"blocks": blocks, "norm": nn.BatchNorm1d(width)})


def under(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def loaded(path, model=None, part="", **flags):
    model = net() if model is None else model
    return model, load_weights(model, Loading(checkpoint=path, **flags), part)


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.ckpt"


class Attributes(dict):
    pass


@pytest.mark.parametrize(
    "how", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]
)
def test_weights_beside_all_that_training_saves(path, how):
    trained = net()
    optimiser = torch.optim.Adam(trained.parameters())
    trained["blocks"](torch.rand(2, 4)).sum().backward()
    optimiser.step()
    extras = {
        "optimizer": optimiser.state_dict(),
        "args": argparse.Namespace(lr=0.1, out=Path("runs"), kind=torch.float16),
        "cfg": OmegaConf.create({"a": [1, {"b": 2}]}),
        "best": np.float64(0.5),
        "history": collections.defaultdict(list, loss=[np.float32(1), np.arange(3)]),
        "hyper_parameters": Attributes(a={1, 2}, b=collections.deque([1]), c=b"\xff"),
        "rng": (np.random.get_state(), torch.get_rng_state(), torch.device("cpu")),
    }
    others = under("module.predictor.", nn.Linear(3, 3))
    weights = under("module._orig_mod.x_encoder.", trained) | others
    torch.save({"model_state_dict": weights, **extras}, path, **how)
    model, notes = loaded(path)
    assert_same(model, trained)
    assert notes == ["The weights were found under 'model_state_dict.module._orig_mod.x_encoder.'."]


def test_half_precision_saved_from_cuda(path, monkeypatch):
    trained = net().half()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(trained.state_dict(), path)
    assert b"cuda:0" in path.read_bytes()
    assert_same(loaded(path)[0], trained.float())


@pytest.mark.parametrize("name", [".", "model.safetensors.index.json", "m-002-of-002.safetensors"])
def test_shards(tmp_path, name):
    trained, places = net(), {}
    for number, start in enumerate(("blocks", "norm"), 1):
        shard = {key: each for key, each in trained.state_dict().items() if key.startswith(start)}
        places |= dict.fromkeys(shard, file := f"m-00{number}-of-002.safetensors")
        safetensors.torch.save_file(shard, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(loaded(tmp_path / name)[0], trained)
    (tmp_path / "m-001-of-002.safetensors").unlink()
    with pytest.raises(UsageError, match=r"m-001-of-002.safetensors does not exist"):
        loaded(tmp_path / name)


def test_a_student_and_its_ema_copy_need_a_choice(path):
    student, ema = net(), net()
    only_parameters = {key: value.data for key, value in ema.named_parameters()}
    torch.save({"model": student.state_dict(), "ema": only_parameters}, path)
    with pytest.raises(UsageError, match="ema, model; choose one with --checkpoint-prefix"):
        loaded(path)
    torch.save({"state_dict": under("student.", student) | under("ema.module.", ema)}, path)
    assert_same(loaded(path, checkpoint_prefix="ema")[0], ema)
    assert_same(loaded(path, checkpoint_prefix="state_dict.student.")[0], student)
    assert_same(loaded(path, part="student")[0], student)
    with pytest.raises(UsageError, match="no weights under 'teacher'"):
        loaded(path, checkpoint_prefix="teacher")


def test_equal_copies_and_other_shapes_need_none(path):
    trained = net()
    copies = {"model": trained.state_dict(), "best": trained.state_dict()}
    torch.save(copies | {"teacher": net(width=8).state_dict()}, path)
    assert_same(loaded(path)[0], trained)


def test_the_model_may_have_the_prefix(path):
    trained = net()
    torch.save(trained.state_dict(), path)
    assert_same(loaded(path, nn.ModuleDict({"net": net()}))[0]["net"], trained)


def test_tied_weights_that_are_stored_once(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(trained := tied(), tmp_path / "m.safetensors")
    assert_same(loaded(tmp_path / "m.safetensors", tied())[0], trained)


def test_the_weights_of_a_pickled_module_are_read_without_its_code(path):
    torch.save({"model": (trained := net())}, path)
    assert_same(loaded(path)[0], trained)


def test_keys_that_a_module_renames_itself(path):
    def normed(how):
        return nn.Sequential(how(nn.Linear(4, 4)))

    with pytest.warns(FutureWarning):
        old = normed(nn.utils.weight_norm)
    torch.save(old.state_dict(), path)
    model, _ = loaded(path, normed(nn.utils.parametrizations.weight_norm))
    torch.testing.assert_close(model(x := torch.rand(4)), old(x))


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (
            lambda: net(depth=1),
            r"lacks weights of the model: blocks.1.weight \(nearest: blocks.0.w",
        ),
        (lambda: net(width=8), r"blocks.0.weight is \[8, 8\], not \[4, 4\]"),
        (lambda: net(depth=3), "built without: blocks.2.weight.*--ignore-unused-weights"),
        (lambda: nn.ModuleDict({"block": nn.Linear(4, 4)}), "none of the model's weights.*nearest"),
    ],
)
def test_a_misfit_is_an_error(path, stored, message):
    torch.save(stored().state_dict(), path)
    with pytest.raises(UsageError, match=message):
        loaded(path)


def test_a_training_head_is_reported_and_left(path):
    torch.save(net().state_dict() | under("aux_head.", nn.Linear(2, 2)), path)
    assert loaded(path)[1] == ["Unused in the checkpoint: aux_head.weight, aux_head.bias."]
    with pytest.raises(UsageError, match=r"built without: blocks\.0\.bias"):
        loaded(path, net(bias=False))


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_nothing_in_a_checkpoint_runs(path, tmp_path):
    marker, trained = tmp_path / "ran", net()
    torch.save({"model": trained.state_dict(), "x": Calls(os.mkdir, str(marker))}, path)
    with pytest.raises(UsageError, match=r"would run posix\.mkdir"):
        loaded(path)
    nested = Calls(pickle.loads, pickle.dumps(Calls(os.mkdir, str(marker))))
    torch.save({"model": trained.state_dict(), "x": Calls(Path.touch, marker), "y": nested}, path)
    assert_same(loaded(path)[0], trained)
    assert not marker.exists()


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    path = tmp_path / f"w{suffix}"
    (torch.save if suffix == ".pt" else safetensors.torch.save_file)(net().state_dict(), path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UsageError, match=f"w{suffix}: it is cut short"):
        loaded(path)


WORDS = st.sampled_from(["module", "_orig_mod", "model", "blocks", "0", "norm", "x_encoder"])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(WORDS, max_size=2), st.lists(WORDS, max_size=3), st.integers(1, 3))
def test_any_nesting_and_prefix_is_found(dicts, prefixes, depth):
    outer, prefix = ("".join(f"{word}." for word in words) for words in (dicts, prefixes))
    trained, own = net(depth).state_dict(), net(depth).state_dict(keep_vars=True)
    stored = {(outer, prefix + key): each for key, each in trained.items()}
    stored |= {(outer, f"other.{key}"): each for key, each in net(width=5).state_dict().items()}
    match = choose(matches(stored, own), own, None, "")
    assert all(match.tensors[key] is trained[key] for key in own)


def create_holder(tensor):
    module = nn.Module()
    module.register_buffer("values", tensor)
    return module


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.float8_e5m2),
        lambda x: (x * 9000).to(torch.uint16),
        lambda x: x.to(torch.uint32),
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_sparse_bsc((1, 2)),
        lambda x: (x * 1j).conj(),
        lambda x: (x * 1j).conj().imag,
    ],
    ids=["e4m3", "e5m2", "uint16", "uint32", "coo", "csr", "bsc", "conjugate", "negative"],
)
def test_tensors_keep_their_dtype_layout_and_values(path, convert, is_zip):
    expected = convert(torch.tensor([[0.0, 2], [4, 6]]))
    state = {"values": expected}
    copies = {"model": state, "backup": {"values": expected.clone()}}
    torch.save(copies, path, _use_new_zipfile_serialization=is_zip)
    actual = loaded(path, create_holder(convert(torch.eye(2))))[0].values
    assert (actual.dtype, actual.layout) == (expected.dtype, expected.layout)
    assert actual.to_dense().tolist() == expected.to_dense().tolist()


def test_float8_and_sparse_weights_load_into_dense_parameters(path):
    weight, bias = torch.tensor([[0.5, -2.0]]), torch.tensor([3.0])
    torch.save({"weight": weight.to(torch.float8_e4m3fn), "bias": bias.to_sparse()}, path)
    model, _ = loaded(path, nn.Linear(2, 1))
    assert torch.equal(model.weight, weight) and torch.equal(model.bias, bias)


def test_complex_weights_are_not_cast_to_real(path):
    torch.save({"values": torch.tensor([1j])}, path)
    with pytest.raises(UsageError, match=r"holds values as torch\.complex64"):
        loaded(path, create_holder(torch.zeros(1)))


def test_a_sparse_index_out_of_bounds_is_refused(path):
    tensor = torch.sparse_coo_tensor([[7]], [1.0], (2,), check_invariants=False)
    torch.save({"values": tensor}, path)
    with pytest.raises(UsageError, match="cannot read the checkpoint"):
        loaded(path, create_holder(torch.zeros(2)))
