"""Behaviour that shows only at sizes or values far from the example's."""

import enum
import itertools
import statistics

import numpy as np
import pytest
import torch
from patterns import Host
from support import assert_gives_answers

import truecast


class Height(enum.IntEnum):
    HD = 720


def doubled_if(test):
    return lambda _, x: x * 2 if test(*x.shape) else x


def caught_by_a_caller(self, x):
    def check():
        assert x.shape[0] < 700

    try:
        check()
    except AssertionError:
        return x * 2
    return x


def written_through_a_view(self, x):
    x = x.clone()
    x[:, :1200].contiguous().mul_(2)
    return x


def no_iteration_at_the_example(self, x):
    for k in range(x.shape[0] // 256):
        x = x + x[k * 256]
    return x


def one_iteration_at_the_example(self, x):
    total, is_first = x[0] * 0, True
    for start in range(0, x.shape[0], 256):
        total, is_first = total + x[start] * (1 if is_first else 2), False
    return total


RIGHT = {
    "two sizes": doubled_if(lambda h, w: h == 720 and w == 1280),
    "area": doubled_if(lambda h, w: h * w == 921_600),
    "aspect": doubled_if(lambda h, w: w * 9 == h * 16 and h > 700),
    "after a stride": doubled_if(lambda h, w: (w - 1) // 2 == 639),
    "an enum": doubled_if(lambda h, w: h == Height.HD),
    "asked by NumPy": doubled_if(lambda *shape: np.array_equal(shape, (720, 1280))),
    "asked by statistics": lambda _, x: x * statistics.median([1200, x.shape[1], 1500]),
    "max of a ratio": lambda _, x: x / max(1.0, x.shape[1] / 1200),
    "max of a value": lambda _, x: x / max(1.0, x.max().item() / 3000),
    "max of three": lambda _, x: x / max(1, 2, int(x.max()) // 1000),
    "type of a tensor": lambda _, x: x * 2 if type(x) is torch.Tensor and len(x) > 700 else x,
    "caught": caught_by_a_caller,
    "a view": written_through_a_view,
    "no iteration": no_iteration_at_the_example,
    "one iteration": one_iteration_at_the_example,
}


def state_in_an_iterator(self, x):
    total, gains = x[0] * 0, itertools.cycle([1, 2, 3])
    for start in range(0, x.shape[0], 256):
        total = total + x[start] * gains.__next__()
    return total


def export(step, folder):
    model, free = Host(step, lambda _, x: x + 1).eval(), {"x": {0: "height", 1: "width"}}
    return model, truecast.export(model, (torch.randn(32, 32),), out=folder, dynamic=free)


@pytest.mark.parametrize("name", RIGHT)
def test_the_file_has_it(name, tmp_path):
    model, bundle = export(RIGHT[name], tmp_path)
    shapes = [(720, 1280), (720, 640), (40, 1280), (1, 1280), (37, 45)]
    probes = [(torch.randn(shape),) for shape in shapes]
    assert_gives_answers(bundle, model, [*probes, (torch.randn(32, 32) * 5000,)])


def test_a_probe_finds_what_no_trace_sees(tmp_path):
    with pytest.raises(truecast.CheckError, match=r"not the model.*height=1\d\d\d"):
        export(state_in_an_iterator, tmp_path)


def test_a_model_taken_by_row_is_probed_at_the_batch_sizes_that_it_names(tmp_path):
    def step(self, x):
        x = torch.stack([x[k] for k in sorted(range(len(x)), key=hash)])
        return x * 2 if len(x) == 48 else x

    with pytest.raises(truecast.TruecastError, match="batch=48"):
        truecast.export(
            Host(step).eval(), (torch.randn(1, 8),), out=tmp_path, dynamic={"x": {0: "batch"}}
        )
