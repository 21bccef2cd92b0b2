"""The less usual ways to write calls that a trace handles itself."""

import pytest
import torch
from networks import Function
from support import assert_gives_answers

import truecast


def other_names(_, x):
    squeezed = x[:, None, None].squeeze(1, 2) + x[None].squeeze(axis=0)
    return squeezed, x.tensor_split(2, axis=1), x.unbind(axis=1)


def sliced_rows(_, x):
    last, falling = x.new_zeros(4), x.new_zeros(4)
    for row in x.unbind()[-3:]:
        last = last * 2 + row
    for row in x.unbind()[-2::-1]:
        falling = falling * 2 + row
    return last, falling


@pytest.mark.parametrize("forward", [other_names, sliced_rows])
def test_it_is_right_at_every_length(forward, tmp_path):
    model = Function(forward).eval()
    bundle = truecast.export(model, (torch.randn(5, 4),), out=tmp_path, dynamic={"x": {0: "rows"}})
    assert_gives_answers(bundle, model, [(torch.randn(rows, 4),) for rows in (1, 2, 3, 7)])
