"""What Python does with a free size without asking it, at sizes that the probes do not try."""

import functools
import itertools
import numbers
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from patterns import Host
from support import assert_gives_answers

import truecast

GAINS = {310: 2.0}
SETTINGS = SimpleNamespace(tables={"gains": [MappingProxyType(GAINS)]})


def local(self, x):
    gains, length = dict(GAINS), x.shape[1]
    return x * 2 if length in gains else x


def enclosed(gains):
    return lambda self, x: x * gains.get(x.shape[1], 1.0)


def nested(self, x):
    return x * SETTINGS.tables["gains"][0].get(x.shape[1], 1.0)


def of_a_layer(self, x):
    return x * self.experts[2].gains.get(x.shape[1], 1.0)


def bound_method(self, x):
    gain_of = GAINS.get
    return x * gain_of(x.shape[1], 1.0)


def literal_over_lines(self, x):
    return x * {
        7: 3.0,
        310: 2.0,
    }.get(x.shape[1], 1.0)


def set_of_sizes(self, x):
    sizes = set(x.shape[:2])
    return x * 2 if 310 in sizes else x


def distinct_sizes(self, x):
    return x * len({x.shape[0] + 308, x.shape[1]})


@dataclass(frozen=True)
class Key:
    length: int


@functools.cache
def ramp(key):
    return torch.arange(key.length)[:, None]


def cached_by_a_record(self, x):
    return x + ramp(Key(x.shape[1]))


def keyed_by_a_record(self, x):
    gains = {Key(310): 2.0}
    return x * gains.get(Key(x.shape[1]), 1.0)


def sizes_that_must_agree(self, x):
    assert len({each.shape[1] for each in (x, x + 1)}) == 1
    return x


def keyed_by_text(self, x):
    key = f"{x.shape[0]}x{x.shape[1]:04d}"
    return x * {"2x0310": 2.0}.get(key, 1.0)


def keyed_by_the_text_of_a_shape(self, x):
    return x * 2 if str(tuple(x.shape)) == "(2, 310, 8)" else x


def layer_for_a_size(self, x):
    name = str(x.shape[1])
    return self.heads[name](x) if name in self.heads else x


def attribute_for_a_size(self, x):
    return x * getattr(self, f"gain_{x.shape[1]}", 1.0)


def keyed_by_a_float(self, x):
    return x * {310.0: 2.0}.get(x.shape[1], 1.0)


def keyed_by_a_truth(self, x):
    return x * {True: 2.0, False: 1.0}[x.shape[1] > 300] * (1.0, 3.0)[x.shape[1] > 309]


def is_long(x):
    return x.shape[1] > 300


def doubled(x, flag):
    return x if flag is not True else x * 2


def truth_as_an_argument(self, x):
    return doubled(x, is_long(x))


def truth_as_a_result(self, x):
    return x * 2 if is_long(x) is True else x


def truth_in_a_match(self, x):
    match x.shape[1] > 300:
        case True:
            return x * 2
    return x


def truth_of_a_value(self, x):
    if (x.abs().max() > 20).item() is True:
        x = x / 2
    return x


def exact_type(self, x):
    length, limit = x.shape[1], 300
    return x * 2 if type(length) is int and type(limit) is int and length > limit else x


def abstract_type(self, x):
    return x * 2 if isinstance(x.shape[1], numbers.Integral) and x.shape[1] > 300 else x


@functools.singledispatch
def get_gain(_):
    return 1.0


@get_gain.register
def _(length: int):
    return 2.0 if length > 300 else 1.0


def dispatched_on_type(self, x):
    return x * get_gain(x.shape[1])


def has_int_attribute(self, x):
    return x * 2 if hasattr(x.shape[1], "denominator") and x.shape[1] == 310 else x


def caught_division_by_zero(self, x):
    try:
        gain = 1 / (x.shape[1] - 310)
    except ZeroDivisionError:
        gain = 2.0
    return x * gain


def format_length(x):
    return f"length {x.shape[1]}"


def text_from_another_function(self, x):
    return x * 2 if format_length(x) == "length 310" else x


def length_of_a_growing_list(self, x):
    rows = []
    for row in x.unbind(1):
        rows.append(row * (len(rows) // 300 + 1))
    return torch.stack(rows, 1)


def zip_lists_of_loops(self, x):
    rows = []
    for row in x.unbind(1):
        rows.append(row.tanh())
        rows[-1].mul_(2)
    pairs = enumerate(zip(rows, x.unbind(1), itertools.repeat(3)))
    return torch.stack([a * b * gain + step for step, (a, b, gain) in pairs], 1)


def computed(self, x):
    return x * (lambda: GAINS)().get(x.shape[1], 1.0)


def export(step, folder):
    model = Host(step, lambda self, x: self.a(x)).eval()
    model.experts[2].gains = GAINS
    model.heads, model.gain_310 = torch.nn.ModuleDict({"310": model.b}), 2.0
    free = {"x": {0: "batch", 1: "time"}}
    return model, truecast.export(model, (torch.randn(1, 6, 8),), out=folder, dynamic=free)


@pytest.mark.parametrize(
    "step",
    [
        local,
        enclosed(GAINS),
        nested,
        of_a_layer,
        bound_method,
        literal_over_lines,
        set_of_sizes,
        distinct_sizes,
        sizes_that_must_agree,
        cached_by_a_record,
        keyed_by_a_record,
        keyed_by_text,
        keyed_by_the_text_of_a_shape,
        layer_for_a_size,
        attribute_for_a_size,
        keyed_by_a_float,
        keyed_by_a_truth,
        truth_as_an_argument,
        truth_as_a_result,
        truth_in_a_match,
        truth_of_a_value,
        exact_type,
        abstract_type,
        dispatched_on_type,
        has_int_attribute,
        caught_division_by_zero,
        text_from_another_function,
        length_of_a_growing_list,
        zip_lists_of_loops,
    ],
)
def test_the_file_goes_the_way_that_python_does(step, tmp_path):
    model, bundle = export(step, tmp_path)
    ramp.cache_clear()
    probes = [(torch.randn(*sizes, 8),) for sizes in [(2, 310), (1, 310), (2, 309), (1, 7)]]
    assert_gives_answers(bundle, model, [*probes, (torch.randn(1, 7, 8) * 50,)])


@pytest.mark.parametrize(
    "test",
    [
        lambda n: str(n).endswith("77"),
        lambda n: f"1x{n}".startswith("1x77"),
        lambda n: str(n)[-2:] == "77",
        lambda n: len(f"{n}") > 4,
        lambda n: "77" in str(n),
    ],
)
def test_reading_the_digits_of_a_size_is_refused(test, tmp_path):
    with pytest.raises(truecast.TruecastError, match="digits of a free size"):
        export(lambda _, x: x * 2 if test(x.shape[1]) else x, tmp_path)


def test_a_table_that_cannot_be_seen_is_refused(tmp_path):
    with pytest.raises(truecast.TruecastError, match="keys cannot be seen"):
        export(computed, tmp_path)


def advance_a_cycle(self, x):
    gains = itertools.cycle([1.0] * 5000 + [2.0])
    return torch.stack([row * next(gains) for row in x.unbind(1)], 1)


def zip_with_a_cycle(self, x):
    pairs = zip(x.unbind(1), itertools.cycle([1.0] * 5000 + [2.0]))
    return torch.stack([row * gain for row, gain in pairs], 1)


def read_an_earlier_item(self, x):
    history = [x[:, 0], x[:, 0]]
    for step, row in enumerate(x.unbind(1)):
        history.append(row + history[-2] * (step // 50_000))
    return torch.stack(history, 1)


@pytest.mark.parametrize("step", [advance_a_cycle, zip_with_a_cycle, read_an_earlier_item])
def test_loop_state_that_a_file_cannot_keep_is_refused(step, tmp_path):
    with pytest.raises(truecast.ExportError, match="a loop of no fixed length"):
        export(step, tmp_path)
