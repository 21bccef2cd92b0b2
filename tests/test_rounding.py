"""Arithmetic on sizes and values where the last bit decides an index, a count or a side."""

import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from patterns import Host
from support import assert_gives_answers

import truecast

OF_THE_LENGTH = {
    "frames by NumPy": lambda n: (
        torch.from_numpy(np.linspace(0, n - 1, 23).astype(int)),
        torch.from_numpy(np.linspace(-n, n, 23, dtype=int)),
        torch.from_numpy(np.arange(0, n, n / 30).astype(int)),
    ),
    "ranges of fractions": lambda n: (
        torch.arange(0, 1, 1 / n),
        torch.arange(0, end=n, step=0.7),
        torch.arange(0, n, n / 30).long(),
    ),
    "whole numbers and a fraction": lambda n: (
        (torch.arange(30) * (n / 30)).long(),
        torch.arange(n) - (n - 1) / 2,
        torch.arange(n) // (n / 4),
    ),
    "division by a fraction": lambda n: (
        torch.arange(int(n // 1.1)),
        (torch.arange(n) // 0.1).long(),
        torch.arange(n) % 0.1,
    ),
    "division of large integers": lambda n: tuple(
        torch.div(2**30 - torch.arange(n), divisor, rounding_mode=mode)
        for mode in ("floor", "trunc")
        for divisor in (91, -91)
    ),
    "quantiles": lambda n: (
        torch.arange(1.0 * n).quantile(0.7, interpolation="lower").long(),
        torch.arange(1.0 * n).quantile(0.35, interpolation="nearest").long(),
    ),
    "bits": lambda n: (
        torch.arange(n >> 1),
        torch.arange(1 << (n - 1).bit_length()),
        torch.arange(2 if n & (n - 1) == 0 else 3),
    ),
    "sizes through NumPy": lambda n: (
        torch.arange(np.prod(torch.empty(n, 2).shape)),
        torch.arange(int(np.clip(n, 200, 300))),
        torch.arange(int(np.round(n / 2))),
        torch.zeros(tuple(np.array([n, 3]) // 2)),
    ),
    "logarithms": lambda n: (
        torch.arange(math.ceil(math.log(n, 2))),
        torch.arange(int(math.log(n, 3))),
        torch.log2(2.0 ** (torch.arange(n) % 60)).floor(),
        torch.log10(10.0 ** (torch.arange(n) % 10)).floor(),
    ),
}


@pytest.mark.parametrize("name", OF_THE_LENGTH)
def test_every_length_rounds_as_in_pytorch(name, tmp_path):
    model = Host(lambda _, x: (x * 2, *OF_THE_LENGTH[name](x.shape[0]))).eval()
    bundle = truecast.export(model, (torch.randn(64),), out=tmp_path, dynamic={"x": {0: "n"}})
    assert_gives_answers(bundle, model, [(torch.randn(n),) for n in range(1, 400)])


def unequal_to_itself(self, x):
    total = x.sum().item()
    return torch.zeros_like(x) if total != total else x


def asked_of_math(self, x):
    return x if math.isfinite(x.sum()) else torch.zeros_like(x)


def neither_above_nor_below(self, x):
    total = x.sum().item()
    if total >= 0:
        return x + 1
    if total < 0:
        return x - 1
    return torch.zeros_like(x)


@pytest.mark.parametrize("step", [unequal_to_itself, asked_of_math, neither_above_nor_below])
def test_a_test_for_nan_is_in_the_file(step, tmp_path):
    model = Host(step).eval()
    bundle = truecast.export(model, (torch.randn(3),), out=tmp_path)
    assert_gives_answers(bundle, model, [(torch.tensor([1, each, 2]),) for each in (math.nan, 0.5)])


@pytest.mark.parametrize(("then", "is_spelled_out"), [(torch.neg, False), (torch.sin, True)])
def test_a_resize_rounds_as_in_pytorch_where_that_matters(then, is_spelled_out, tmp_path):
    model = Host(lambda _, x: then(3e3 * F.interpolate(x, (70, 320), mode="bilinear"))).eval()
    x = torch.rand(1, 1, 50, 259) / 10
    bundle = truecast.export(model, (x,), out=tmp_path)
    assert_gives_answers(bundle, model, [(torch.rand_like(x) / 10,)])
    operators = {node.op_type for node in onnx.load(bundle.best_path).graph.node}
    assert ("Resize" not in operators) == is_spelled_out
