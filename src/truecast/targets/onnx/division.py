"""Python's `%` and `//` on floats, as ONNX operators.

`apply(op_type, *inputs, **attributes)` adds a node and returns its output.
"""

from collections.abc import Callable


def _split_remainder[Value](
    apply: Callable[..., Value], left: Value, right: Value
) -> tuple[Value, Value]:
    """Return the exact `fmod`, and whether its sign is opposite to that of `right`."""
    remainder = apply("Mod", left, right, fmod=1)
    sign = apply("Mul", apply("Sign", remainder), apply("Sign", right))
    return remainder, apply("Less", sign, apply("Abs", sign))


def emit_float_remainder[Value](apply: Callable[..., Value], left: Value, right: Value) -> Value:
    remainder, is_opposed = _split_remainder(apply, left, right)
    return apply("Where", is_opposed, apply("Add", remainder, right), remainder)


def emit_float_floor_division[Value](
    apply: Callable[..., Value], left: Value, right: Value
) -> Value:
    """Divide without the remainder, since `left / right` may be rounded up to an integer."""
    remainder, is_opposed = _split_remainder(apply, left, right)
    quotient = apply("Round", apply("Div", apply("Sub", left, remainder), right))
    one = apply("Abs", apply("Sign", right))
    return apply("Where", is_opposed, apply("Sub", quotient, one), quotient)
