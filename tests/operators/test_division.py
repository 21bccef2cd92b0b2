"""Float `//` and `%` equal those of Python and PyTorch."""

import itertools
import math

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import sympy
import torch
from networks import Function
from operators.harness import export
from support import assert_gives_answers
from torch.utils._sympy.functions import FloorDiv, PythonMod

import truecast
from truecast.targets.onnx.conditions import lower_condition

VALUES = [0.0, -0.0, 0.1, -0.1, 1.0, -1.0, 1.1, 11.0, -11.0, 3e7, 1e-30, math.inf, -math.inf]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tensor_division_with_zeros_and_infinities(dtype):
    def divide(x, y):
        return x // y, x % y, x // math.inf, x.div(-math.inf, rounding_mode="floor")

    inputs = tuple(torch.tensor(list(itertools.product(VALUES, VALUES)), dtype=dtype).T.clone())
    for actual, expected in zip(export(divide, inputs)(*inputs), divide(*inputs), strict=True):
        np.testing.assert_array_equal(actual, expected.numpy())


class EagerPool:
    """Runs each operator in ONNX Runtime as it is added."""

    constant = staticmethod(np.array)

    @staticmethod
    def apply(op_type, *arrays, **attributes):
        constants = [ir.node("Constant", [], {"value": ir.tensor(array)}) for array in arrays]
        node = ir.node(op_type, [constant.outputs[0] for constant in constants], attributes)
        graph = ir.Graph([], node.outputs, nodes=[*constants, node], opset_imports={"": 20})
        proto = ir.to_proto(ir.Model(graph, ir_version=9))
        return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {})[0]


@pytest.mark.parametrize(("size", "divisor"), [(11, 1.1), (1, 0.1), (7, -0.7), (3, -math.inf)])
def test_float_division_in_a_size_condition(size, divisor):
    for function, expected in zip((FloorDiv, PythonMod), divmod(size, divisor), strict=True):
        expression = sympy.Basic.__new__(function, sympy.Symbol("n"), sympy.Float(divisor))
        assert lower_condition(expression, EagerPool, lambda _: np.array(size)) == expected


def test_float_division_of_sizes(tmp_path):
    def forward(_, x):
        size = x.shape[0]
        quotients = size // 1.1, 11 // (size / 10), size // (size / 10), -size // math.inf
        result = torch.stack([x * number for number in (*quotients, size % 1.1)])
        return result * 2 if size % 1.1 > 1 else result

    model = Function(forward)
    bundle = truecast.export(model, torch.rand(5), out=tmp_path, dynamic={"x": {0: "size"}})
    assert_gives_answers(bundle, model, [(torch.rand(size),) for size in (1, 11, 22, 33, 77, 143)])
