"""The slower forms that order NaN are used only where a model may meet one."""

import math

import torch
from networks import Function
from operators.harness import export, normal
from support import assert_gives_answers

import truecast


def test_an_ordinary_classifier_keeps_the_plain_argmax():
    x, weight = normal((2, 4), (4, 3))
    assert "IsNaN" not in export(lambda x: (x @ weight).argmax(1), (x,)).op_types


def test_nan_that_a_model_produces_is_ordered(tmp_path):
    x, weight = normal((5, 4), (4, 6))
    model = Function(lambda model, x: (x @ model.weight).log().argmax(1), weight=weight)
    truecast.export(model, x, out=tmp_path)
    assert_gives_answers(tmp_path, model, [(x,), (-x,), (torch.full_like(x, math.nan),)])
