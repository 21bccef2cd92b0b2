"""What TensorRT's ONNX parser takes, by the table of operators that it publishes (10.15)."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from truecast.targets.onnx.editing import constant_of

HIGHEST_OPSET = 24

_SUPPORTED = """
Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization
BlackmanWindow Cast CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos
Cosh CumSum DeformConv DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand
EyeLike Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool
GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow
HardSigmoid HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LSTM
LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul Max
MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or
PRelu Pad Pow QuantizeLinear RMSNormalization RNN Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape
Resize ReverseSequence RoiAlign RotaryEmbedding Round STFT Scan ScatterElements ScatterND Selu Shape
Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze
Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where Xor
"""
SUPPORTED = frozenset(_SUPPORTED.split())
_LARGEST_K = 3839
_LACKING_TYPES = {ir.DataType[name] for name in ("INT16", "UINT16", "UINT32", "UINT64", "STRING")}


def _restriction(node: ir.Node) -> str | None:
    kind, attribute = node.op_type, node.attributes
    second, third = (*node.inputs, None, None, None)[1:3]
    if kind in ("QuantizeLinear", "DequantizeLinear"):
        zero = ir.convenience.get_const_tensor(third) if third else None
        if zero is None or zero.dtype != ir.DataType.INT8 or np.any(zero.numpy()):
            return "with another zero point than an int8 0"
    if kind.endswith("Pool") and set(attribute.get_ints("dilations", [1])) != {1}:
        return "with dilations"
    if kind in ("MaxPool", "LayerNormalization") and any(v.uses() for v in node.outputs[1:]):
        return "with a second output"
    if kind == "Resize" and attribute.get_int("antialias", 0) == 1:
        return "with antialiasing"
    if kind == "ScatterND" and attribute.get_string("reduction", "none") != "none":
        return "with a reduction"
    if kind == "GridSample" and (shape := node.outputs[0].shape) and len(shape) != 4:
        return "in other than 2 dimensions"
    if kind == "TopK" and (
        not attribute.get_int("sorted", 1) or np.max(constant_of(second) or 0) > _LARGEST_K
    ):
        return f"unsorted, or of over {_LARGEST_K} items"
    if (kind == "CumSum" or kind.startswith("Reduce")) and second and constant_of(second) is None:
        return "over axes that are computed"
    if lacking := _LACKING_TYPES.intersection(each.dtype for each in node.outputs):
        return f"in {min(lacking).name.lower()}"
    if kind not in ("Cast", "Identity") and any(
        v and v.dtype == ir.DataType.UINT8 for v in node.inputs
    ):
        return "in uint8"
    return None


def violations(model: ir.Model, has_plugins: bool) -> Iterator[str]:
    """With plugins loaded, it does not read their nodes' functions."""
    if (opset := model.opset_imports[""]) > HIGHEST_OPSET:
        yield f"opset {opset}, above {HIGHEST_OPSET}"
    for name in (function.name for function in model.functions.values()):
        if onnx.defs.has(name):
            yield (
                f"a plugin named {name}: its parser ignores the domain and would run the standard "
                "operator, so rename the plugin"
            )
    functions = [] if has_plugins else list(model.functions.values())
    for name, count in Counter(each.name for each in functions).items():
        if count > 1:  # it finds a function by its name alone
            yield f"nodes of {name} with different maths, unless --plugin-library provides it"
    for node in (
        n for graph in (model.graph, *(f.graph for f in functions)) for n in graph.all_nodes()
    ):
        if node.op_identifier() in model.functions:
            continue
        if node.domain or node.op_type not in SUPPORTED:
            yield node.op_type
        elif restriction := _restriction(node):
            yield f"{node.op_type} {restriction}"
