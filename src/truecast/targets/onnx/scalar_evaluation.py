"""The ONNX operators of Python's float arithmetic on sizes, evaluated with NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": np.divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Identity": np.asarray,
    "IsInf": np.isinf,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.fmod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Round": np.round,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Squeeze": np.asarray,
    "Sub": np.subtract,
    "Where": np.where,
}
"""For float operands: `Div` and `Mod` of integers follow other rules."""
