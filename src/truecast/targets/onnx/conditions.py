"""A condition on the free sizes, as ONNX operations."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir
import sympy

from truecast.errors import ExportError
from truecast.targets.onnx.division import emit_float_floor_division, emit_float_remainder
from truecast.targets.onnx.terms import Pool, Ref

_OPERATORS = {
    "Add": "Add",
    "Mul": "Mul",
    "Max": "Max",
    "Min": "Min",
    "And": "And",
    "Or": "Or",
    "Not": "Not",
    "BitwiseFn_bitwise_and": "BitwiseAnd",
    "Abs": "Abs",
    "Pow": "Pow",
    "PowByNatural": "Pow",
    "FloatPow": "Pow",
    "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div",
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
    "FloorToInt": "Floor",
    "CeilToInt": "Ceil",
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "ToFloat": "Identity",
    "Identity": "Identity",
}
_UNARY = {"Not", "Abs", "Floor", "Ceil", "Round", "Sqrt", "Identity"}


def lower_condition(condition: sympy.Basic, pool: Pool, size_of: Callable[[str], Ref]) -> Ref:
    """In integers where that is all it needs; otherwise in float64, as Python computes it."""
    kinds = {type(each).__name__ for each in sympy.preorder_traversal(condition)}
    is_whole = not any(word in kind for kind in kinds for word in ("Float", "ToInt", "True", "Pow"))
    is_whole &= all(number.is_Integer for number in condition.atoms(sympy.Number))
    dtype = np.dtype(np.int64 if is_whole else np.float64)
    apply = pool.apply

    def floor_divide(a: Ref, b: Ref) -> Ref:
        if is_whole:  # Div truncates, but Mod takes the divisor's sign, as in Python
            return apply("Div", apply("Sub", a, apply("Mod", a, b)), b)
        return emit_float_floor_division(apply, a, b)

    def lower(part: sympy.Basic) -> Ref:
        if part.is_Symbol:
            return apply("Cast", size_of(part.name), to=int(ir.DataType.from_numpy(dtype)))
        if part.is_Number:
            return pool.constant(int(part) if is_whole else float(part), dtype)
        name, args = type(part).__name__, [lower(each) for each in part.args]
        if name in ("FloorDiv", "CleanDiv"):
            return floor_divide(*args)
        if name in ("Mod", "PythonMod"):
            return apply("Mod", *args) if is_whole else emit_float_remainder(apply, *args)
        if name == "Unequality":
            return apply("Not", apply("Equal", *args))
        if name == "TruncToInt":
            return apply("Mul", apply("Sign", *args), apply("Floor", apply("Abs", *args)))
        if name not in _OPERATORS:
            raise ExportError(f"the size condition `{condition}` uses {name}, which ONNX lacks")
        op = _OPERATORS[name]
        return apply(op, *args) if op in _UNARY else reduce(lambda a, b: apply(op, a, b), args)

    return lower(condition)
