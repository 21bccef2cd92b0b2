"""onnxscript's optimizer, less the rules that can change a result.

Left out: `x + c` and `x * c` for a `c` merely near 0 or 1 (which drops an epsilon of 1e-8), the
merging of clips (wrong for disjoint ranges), of slices into a split (wrong for odd sizes) and of
reshapes into a matrix product, and the removal of a scatter that accumulates.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common as stock

from truecast.errors import ExportError, summarize
from truecast.targets.onnx.editing import constant_of

# The folder runs ONNX's reference code, which for these is slow or is not what runtimes compute.
_NOT_FOLDED = {"Resize", "GridSample", "AveragePool", "MaxPool", "Conv", "ConvTranspose", "DFT"}


def simplify(model: ir.Model) -> None:
    for _ in range(2):
        _fold_constants(model)
        rewriter.RewritePass(_rules())(model)
        common.RemoveUnusedNodesPass()(model)
    tidy(model)


def _fold_constants(model: ir.Model) -> None:
    try:
        optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            should_fold=lambda node: False if node.op_type in _NOT_FOLDED else None,
        )
    except RuntimeError as error:
        raise ExportError(f"the ONNX graph could not be optimised: {summarize(error)}") from error


def tidy(model: ir.Model) -> None:
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


def _neutral_rule(combine: Callable[[Any, Any], Any], neutral: int) -> pattern.RewriteRule:
    return pattern.RewriteRule(
        lambda op, x: combine(x, pattern.Constant(neutral, rel_tol=0, abs_tol=0)),
        lambda op, x: op.Identity(x),
    )


def _sizes_but_one_known(context: Any, shape: ir.Value, **_: Any) -> bool:
    sizes = context.output_values[0].shape
    if sizes is None or constant_of(shape) is not None:
        return False
    known = [size for size in sizes if isinstance(size, int)]
    return len(known) >= len(sizes) - 1 and 0 not in known


def _constant_reshape(op: Any, x: ir.Value, result: Any, **_: Any) -> Any:
    sizes = [size if isinstance(size, int) else -1 for size in result.shape]
    return op.Reshape(x, op.Constant(value=ir.tensor(sizes, dtype=ir.DataType.INT64)))


@functools.cache
def _rules() -> list[pattern.RewriteRule]:
    return [
        *_neutral_rule(operator.add, 0).commute(),
        *_neutral_rule(operator.mul, 1).commute(),
        _neutral_rule(operator.sub, 0),
        _neutral_rule(operator.truediv, 1),
        pattern.RewriteRule(
            lambda op, x, shape: op.Reshape(x, shape, _outputs=["result"]),
            _constant_reshape,
            _sizes_but_one_known,
        ),
        stock.cast_constant_of_shape_rule,
        stock.cast_constant_of_shape_without_value_rule,
        stock.collapse_slice_rule,
        stock.collapse_slice2_rule,
        stock.cast_cast_rule,
        stock.no_op_cast_rule,
        stock.no_op_expand_rule,
        stock.reshape_reshape_rule,
        stock.no_op_transpose_rule,
        stock.transpose_transpose_rule,
        stock.unsqueeze_unsqueeze_rule,
        stock.squeeze_reshape_1d_rule,
        stock.no_op_dynamic_scatter_nd_rule,
        stock.fuse_pad_into_conv_rule,
        stock.fuse_batchnorm_into_conv_rule,
        stock.fuse_batchnorm_into_conv_transpose_rule,
        stock.fuse_batchnorm_into_gemm_rule,
        stock.remove_optional_bias_from_conv_rule,
        stock.remove_optional_bias_from_conv_transpose_rule,
        stock.remove_optional_bias_from_gemm_rule,
    ]
