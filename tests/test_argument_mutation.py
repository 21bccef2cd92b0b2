"""Arguments that `forward` mutates, and tensors inside object arguments."""

import copy
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import truecast
from truecast.capture.eager import Eager
from truecast.errors import ExportError, UsageError
from truecast.settings import Interface


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class SlottedHolder:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@dataclass
class Batch:
    x: torch.Tensor


def create_tensor(*shape):
    return torch.randn(shape or (2, 3), generator=torch.Generator().manual_seed(len(shape)))


def create_eager(function, *example, **settings):
    return Eager(Model(function), example, None, Interface(**settings))


def store_item(container, key, value):
    container[key] = value
    return value * 2


def store_attribute(holder, name, value):
    setattr(holder, name, value)
    return value * 2


def write_through_numpy(x, state):
    state.numpy()[:] = x.numpy()
    return x * 2


X, ZEROS = create_tensor(), torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("function", "example", "name"),
    [
        (lambda x, state: state.add_(x).tanh(), (X, ZEROS), "state"),
        (lambda state, x: state.add_(x).tanh(), (ZEROS, X), "state"),
        (lambda x, state: state.add_(x).sum(), (ZEROS, ZEROS), "state"),
        (lambda x, state: state.mul_(0.5) + x, (X, X), "state"),
        (lambda x, state: state[0].copy_(x[0]) * 2, (X, ZEROS), "state"),
        (lambda x, state: state.data.add_(x) * 2, (X, ZEROS), "state"),
        (lambda x, state: torch.add(x, 1, out=state) * 2, (X, ZEROS), "state"),
        (lambda x, state: x.relu_() + state.add_(x), (X, ZEROS), "state"),
        (lambda step, x: x * step.add_(1), (torch.zeros(1), X), "step"),
        (lambda state: state.copy_(state.tanh()).sum(), (X,), "state"),
        (lambda state: (state.sum(), state.add_(1))[0], (X,), "state"),
        (write_through_numpy, (X, ZEROS), "state"),
        (lambda x, cache: cache.append(x + 1) or x * 2, (X, []), "cache_0"),
        (lambda x, cache: cache.append(x) or x * 2, (X, []), "cache_0"),
        (lambda x, cache: cache.append(cache.pop(0) + x) or x * 2, (X, [X + 1, X]), "cache_"),
        (lambda x, cache: store_item(cache, "key", x + 1), (X, {}), "cache_key"),
        (lambda x, cache: store_item(cache, "key", x + 1), (X, {"key": None}), "cache_key"),
        (lambda x, cache: store_item(cache, 0, cache[0] + x), (X, [X]), "cache_0"),
        (lambda x, cache: x * store_item(cache, "n", cache["n"] + 1), (X, {"n": 0}), "cache_n"),
        (lambda batch: store_attribute(batch, "memory", batch.x + 1), (Batch(X),), "batch_memory"),
    ],
)
def test_unreturned_state_is_refused(function, example, name):
    original = copy.deepcopy(example)
    with pytest.raises(ExportError, match=f"mutates its argument '{name}"):
        create_eager(function, *example)
    assert repr(example) == repr(original)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x: x.relu_() * 2, (X,)),
        (lambda x, y: x.div_(255) + y, (X, X)),
        (lambda left, right: left.div_(255) - right.div_(255), (X, X + 1)),
        (lambda x, mask: x.masked_fill_(mask, 0).sum(), (X, X > 0)),
        (lambda x, y: x + y.unsqueeze_(0), (X, X)),
        (lambda x, state: (x * 2, state.add_(x)), (X, ZEROS)),
        (lambda x, state: (x * 2, state.add_(x).clone()), (X, ZEROS)),
        (lambda x, cache: cache.append(x + 1) or (x * 2, *cache), (X, [])),
        (lambda features: features.pop(0) + features.pop(0), ([X, X + 1, X + 2],)),
        (lambda batch: store_item(batch, "x", batch["x"] / 255), ({"x": X},)),
        (lambda batch: batch.update(y=batch["x"] + 1, stride=8) or batch, ({"x": X},)),
        (lambda x: torch.cond(x.relu_().sum() > 0, torch.sin, torch.cos, (x,)), (X,)),
        (lambda x, options: x * options.gain, (X, SimpleNamespace(gain=2, activation=nn.ReLU()))),
    ],
)
def test_input_transforms_and_returned_state_are_accepted(function, example):
    original = copy.deepcopy(example)
    eager = create_eager(function, *example)
    assert repr(example) == repr(original)
    expected = torch.utils._pytree.tree_leaves(function(*(copy.deepcopy(a) for a in original)))
    for actual, value in zip(eager(eager.example), expected, strict=True):
        np.testing.assert_array_equal(actual, value)


def test_an_output_that_equals_the_state_only_on_the_example_does_not_count():
    eager = create_eager(lambda x, state: state.add_(x).tanh(), ZEROS, ZEROS)
    with pytest.raises(ExportError, match="mutates its argument 'state'"):
        eager([X.numpy(), ZEROS.numpy()])


def test_state_may_be_left_out_with_keep_outputs():
    eager = create_eager(lambda x, state: (x * 2, state.add_(x)), X, ZEROS, keep_outputs=("0",))
    assert eager.output_names == ["output_0"]


def test_a_mutation_that_the_example_does_not_reach_is_refused(tmp_path):
    def forward(x, state):
        if x.max() > 50:
            state += x
        return x + state

    with pytest.raises(ExportError, match="mutates its argument 'state'"):
        truecast.export(Model(forward), (X, ZEROS), out=tmp_path / "bundle")


@pytest.mark.parametrize(
    ("argument", "path"),
    [
        (SimpleNamespace(layers=[SimpleNamespace(keys=X)]), r"holder\.layers\[0\]\.keys"),
        ({"graph": SimpleNamespace(_edges=(X,))}, r"holder_graph\._edges\[0\]"),
        (SlottedHolder(X), r"holder\.value"),
        (deque([X]), r"holder\[0\]"),
        (nn.Linear(3, 3), "weight"),
        (partial(torch.add, X), r"holder\.args\[0\]"),
        ((lambda bias: lambda x: x + bias)(X), r"holder\.bias"),
        (lambda x, bias=X: x + bias, r"holder\.__defaults__\[0\]"),
        (lambda x, *, bias=X: x + bias, r"holder\.__kwdefaults__\['bias'\]"),
    ],
)
def test_tensors_inside_an_object_are_refused(argument, path):
    with pytest.raises(UsageError, match=f"holds the tensor .*{path}"):
        create_eager(lambda x, holder: x * 2, X, argument)


def test_a_dataclass_attribute_that_is_not_a_field_is_an_input():
    batch = Batch(X)
    batch.weights = X + 1
    eager = create_eager(lambda batch: batch.x * batch.weights, batch)
    assert eager.signature.names == ["batch_x", "batch_weights"]
    np.testing.assert_array_equal(eager([X.numpy(), ZEROS.numpy()])[0], ZEROS)


@pytest.mark.parametrize(
    ("holder", "mutate", "get_state"),
    [
        (SimpleNamespace(), lambda holder: setattr(holder, "keys", X), vars),
        (SimpleNamespace(layers=[]), lambda holder: holder.layers.append(X), vars),
        (SlottedHolder(0), lambda holder: setattr(holder, "value", 1), lambda h: h.value),
        (deque(maxlen=2), lambda holder: holder.append(X), list),
        (np.zeros(2), lambda holder: holder.fill(1), list),
    ],
)
def test_a_mutated_object_is_refused_and_restored(holder, mutate, get_state):
    expected = copy.deepcopy(get_state(holder))
    with pytest.raises(ExportError, match="mutates its argument 'holder'"):
        create_eager(lambda x, holder: mutate(holder) or x * 2, X, holder)
    assert get_state(holder) == expected


def test_the_example_and_the_samples_are_unchanged_by_an_export(tmp_path):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2))
    rows = create_tensor(9, 1, 3)
    samples = [(row,) for row in rows[1:5]] + [(row.numpy(),) for row in rows[5:]]
    bundle = truecast.export(model, (rows[0],), out=tmp_path / "bundle", data=samples)
    assert torch.equal(rows, create_tensor(9, 1, 3))
    torch.testing.assert_close(truecast.load(bundle)(rows[0]), model(rows[0].clone()))


class ReadOnlyMapping(Mapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class MirroredDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


def create_container(base, **attributes):
    items = [X] if base in (list, tuple) else {0: X}
    container = type("Container", (base,), {})(items)
    vars(container).update(attributes)
    return container


@pytest.mark.parametrize("base", [dict, OrderedDict, UserDict, list, tuple, ReadOnlyMapping])
def test_a_tensor_attribute_of_a_container_is_refused(base):
    def forward(x, batch):
        return x * getattr(batch, "mask", 1) + batch[0]

    assert create_eager(forward, X, create_container(base)).signature.names == ["x", "batch_0"]
    with pytest.raises(UsageError, match=r"holds the tensor batch\.mask"):
        create_eager(forward, X, create_container(base, mask=ZEROS))


@pytest.mark.parametrize("base", [dict, OrderedDict, UserDict, list, tuple])
def test_a_container_keeps_its_other_attributes(base):
    container = create_container(base, gain=3)
    eager = create_eager(lambda batch: batch[0] * getattr(batch, "gain", 1), container)
    np.testing.assert_array_equal(eager([X.numpy() + 1])[0], (X + 1) * 3)
    with pytest.raises(ExportError, match=r"mutates its argument 'batch\.gain'"):
        create_eager(lambda batch: batch[0] * store_attribute(batch, "gain", 4), container)
    assert container.gain == 3


@pytest.mark.parametrize("container_type", [AttributeDict, MirroredDict])
def test_an_item_that_is_also_an_attribute_is_one_input(container_type):
    eager = create_eager(lambda batch: batch.x + batch["x"], container_type(x=ZEROS))
    np.testing.assert_array_equal(eager([X.numpy()])[0], X * 2)


def test_library_containers_are_rebuilt():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    def forward(maxima, encoding, encoded, config):
        return maxima.values[:, None] + encoding.x + encoded[0] * config["gain"]

    config = OmegaConf.create({"gain": 2.0})
    example = (ZEROS.max(1), BatchEncoding({"x": ZEROS}), BaseModelOutput(ZEROS), config)
    eager = create_eager(forward, *example)
    inputs = [np.ones_like(array) for array in eager.example]
    np.testing.assert_array_equal(eager(inputs)[0], np.full((2, 3), 4))


def shift_buffer(buffer, x):
    buffer[:, :-1] = buffer[:, 1:].clone()
    return buffer.sum(1, keepdim=True) + x


def normalize_channels(x):
    for index in range(x.shape[1]):
        x[:, index] = (x[:, index] - index) / 2
    x[x < 0] *= 0.1
    return x.sum(1)


POSITIONS = torch.tensor([3, 5])


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda state, x: (x + state[:, None]) * state.add_(1)[:, None], (POSITIONS, X)),
        (lambda state, x: x * state.add_(1)[:, None], (POSITIONS, X)),
        (lambda state, x: (x + state) * state.mul_(0.9), (X, X)),
        (shift_buffer, (X, X)),
        (lambda state: state.cumsum_(1) * 2, (X,)),
        (lambda x, state: x.relu_() + state.mul_(0.9), (X, X)),
        (lambda x, state: x.mul_(2) + state.mul_(0.9), (X, X)),
        (lambda x, state: x.mul_(torch.tensor(2)) + state.mul_(torch.tensor(0.9)), (X, X)),
        (lambda state: store_item(state, 0, state[0] + 1), ([POSITIONS],)),
        (lambda state: store_item(state, 0, state[0].roll(1, 1)), ([X],)),
        (lambda state: state[0] + store_item(state, 0, state[0] * 0.9), ([X],)),
    ],
)
def test_state_that_resembles_an_input_transform_is_refused(function, example):
    with pytest.raises(ExportError, match=r"mutates its argument '(state|buffer)"):
        create_eager(function, *example)


class LazyOptions:
    def __init__(self):
        self._offset = None

    @cached_property
    def gain(self):
        return 2.0

    @cached_property
    def weights(self):
        return torch.arange(3.0)

    def get_offset(self):
        if self._offset is None:
            self._offset = 5
        return self._offset


def store_features(batch):
    batch["features"] = batch["points"].relu()
    batch["stride"] = 8
    return batch["features"].sum(1)


def store_input_shape(x, metadata):
    metadata[0]["input_shape"] = tuple(x.shape)
    return x * metadata[0]["input_shape"][0]


ACTIVATION_TYPES = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.ELU, nn.Hardswish, nn.Mish)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        *((lambda x, cls=cls: cls(inplace=True)(x) * 2, (X,)) for cls in ACTIVATION_TYPES),
        (lambda x: x.sub_(x.mean()).div_(x.std()).clamp_(-1, 1).nan_to_num_() * 2, (X,)),
        (lambda x: (x.div_(255) if x.max() > 0 else x) * 2, (X,)),
        (lambda x: torch.ones_like(x) + x.div_(255), (X,)),
        (lambda x: x.transpose_(0, 1) * 2, (X,)),
        (normalize_channels, (X,)),
        (lambda ids: ids.clamp_(max=4) * 2, (POSITIONS,)),
        (lambda batch: store_item(batch, "x", batch["x"].repeat(2, 1)), ({"x": X},)),
        (lambda x, path: x * len(path.suffix), (X, Path("a.png"))),
        (lambda x, o: x * o.gain * o.weights + o.get_offset(), (X, LazyOptions())),
        (lambda x, o: x * o.cfg.gain, (X, SimpleNamespace(cfg=OmegaConf.create({"gain": 2.0})))),
        (store_features, ({"points": X},)),
        (store_input_shape, (X, [{"scale": 1.0}])),
        (store_input_shape, (X, [{"input_shape": (640, 640)}])),
        (lambda x, options: x * options.setdefault("gain", 2.0), (X, {})),
        (lambda x, options: x + options["offset"], (X, defaultdict(int))),
    ],
)
def test_transforms_lazy_caches_and_scratch_entries_are_accepted(function, example):
    original = copy.deepcopy(example)
    eager = create_eager(function, *example)
    np.testing.assert_array_equal(eager(eager.example)[0], function(*original))


def test_a_lazy_cache_is_removed_after_the_call():
    options = LazyOptions()
    create_eager(lambda x, options: x * options.gain + options.get_offset(), X, options)
    assert vars(options) == {"_offset": None}


def count_calls(x, state):
    state["count"] = state.get("count", 0) + 1
    return x * (state["count"] < 100)


def read_previous_input(x, state):
    previous, state["previous"] = state.get("previous", x), x
    return x * 2 + 0 * previous


def detect_first_call(x, state):
    gain = 2 if "is_started" in state else 1
    state["is_started"] = True
    return x * gain


@pytest.mark.parametrize(
    "create_state", [lambda: {"input": X}, dict, lambda: SimpleNamespace(cache={})]
)
@pytest.mark.parametrize(
    "function",
    [
        count_calls,
        read_previous_input,
        detect_first_call,
        lambda x, state: x + state.setdefault("keys", x * 2),
        lambda x, state: x / state.setdefault("scale", float(x.max())),
        lambda x, state: x / state.setdefault("row_count", x.shape[0]),
        lambda x, state: store_item(state, len(state), 1) * x,
    ],
)
def test_an_entry_that_a_later_call_reads_is_refused(function, create_state):
    model = Model(lambda x, state: function(x, getattr(state, "cache", state)))
    state = create_state()
    with pytest.raises(ExportError, match=r"mutates its argument .state"):
        Eager(model, (X, state), {"x": {0: "rows"}}, Interface())
    assert repr(state) == repr(create_state())


def test_scratch_entries_and_lazy_caches_are_exported(tmp_path):
    def forward(batch, metadata, options):
        return store_input_shape(store_features(batch), metadata) * options.gain

    example = ({"points": X}, [{"scale": 1.0}], LazyOptions())
    bundle = truecast.export(Model(forward), example, out=tmp_path / "bundle")
    torch.testing.assert_close(truecast.load(bundle)(X + 1), (X + 1).relu().sum(1) * 4)
