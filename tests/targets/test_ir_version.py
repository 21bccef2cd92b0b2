"""A file has the lowest IR version that its opset and its contents allow."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from truecast.targets.onnx.files import save


@pytest.mark.parametrize(
    ("opset", "dtype", "has_function", "expected_version"),
    [
        (13, np.float32, False, 7),
        (13, np.float32, True, 8),
        (18, np.float32, False, 8),
        (19, np.float32, False, 9),
        (20, np.float32, True, 9),
        (20, ml_dtypes.int4, False, 10),
        (21, np.float32, False, 10),
        (23, np.float32, False, 11),
    ],
)
def test_ir_version(tmp_path, opset, dtype, has_function, expected_version):
    constant = ir.node("Constant", [], {"value": ir.tensor(np.ones(2, dtype))})
    graph = ir.Graph([], constant.outputs, nodes=[constant], opset_imports={"": opset})
    functions = [ir.Function("own", "Body", graph=graph.clone(), attributes=[])] * has_function
    save(ir.Model(graph, ir_version=10, functions=functions), tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").ir_version == expected_version
