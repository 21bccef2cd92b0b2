import onnx_ir as ir
import pytest
import torch
from operators.harness import assert_matches, export, normal, trace
from torch import nn

from truecast.errors import ExportError
from truecast.targets.onnx.operators.table import LOWERINGS, Lowering
from truecast.targets.onnx.translate import translate


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


LINE = f"test_translate.py:{Applying.forward.__code__.co_firstlineno + 1}"
INPUTS = [(x,) for x in normal((2, 5), (3, 7))]


def test_a_repair_names_the_line():
    (repair,) = export(Applying(torch.median), *INPUTS).repairs
    assert (repair.kind, repair.where) == ("operator", LINE)
    assert repair.detail.startswith("median: ")


def test_a_missing_operator_is_explained():
    with pytest.raises(ExportError) as raised:
        export(nn.Sequential(Applying(torch.special.airy_ai)), *INPUTS)
    assert f"special_airy_ai at {LINE} in module 'function.0' has no ONNX form" in str(raised.value)
    assert raised.value.__cause__ is not None


def test_a_lowering_may_not_freeze_a_free_size(monkeypatch):
    freezing = Lowering(lambda x: x * int(x.shape[0]), "", None)
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, [freezing])
    with pytest.raises(ExportError, match=f"{LINE}.* only for a fixed size"):
        export(Applying(torch.sin), *INPUTS)


def test_translation_is_repeatable_and_silent(capfd):
    program = trace(lambda x: x.cummax(1), *INPUTS)
    first, second = (ir.to_proto(translate(program, 17)[0]) for _ in range(2))
    assert [node.op_type for node in first.graph.node] == [n.op_type for n in second.graph.node]
    assert capfd.readouterr() == ("", "")


def test_weights_are_not_copied():
    layer = nn.Linear(5, 3)
    model, _ = translate(trace(layer, INPUTS[0]), 20)
    stored = model.graph.initializers["function.weight"].const_value.raw
    assert stored.data_ptr() == layer.weight.data_ptr()


def test_lowerings_and_opsets_reach_into_branches():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x.cumprod(1), lambda x: x - x.amax(), (x,))

    inputs = normal((2, 5), (3, 7))
    assert_matches(branch, *inputs, *(-x for x in inputs), opset=17)
