"""NumPy's arrays and functions on top of tensors, so that a trace sees their steps."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch._numpy
from torch import Tensor
from torch._numpy._dtypes import DType
from torch.utils._pytree import tree_map_only

from truecast.capture.rewrites.sizes import is_free
from truecast.capture.variables import as_tensor

traced_numpy: Any = torch._numpy
TracedArray: Any = traced_numpy.ndarray
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OF_NUMBERS = ("array", "asarray", "round", "around", "clip", "sum", "mean", "max", "min")


def without_arrays(tree: Any) -> Any:
    return tree_map_only(TracedArray, operator.attrgetter("tensor"), tree)


def _are_numbers(items: Any) -> bool:
    return isinstance(items, list | tuple) and all(
        isinstance(each, (int, float, *SYMBOLS)) for each in items
    )


def _as_array(value: Any) -> Any:
    """Sizes become arrays here, since traced NumPy would turn them into plain numbers."""
    if isinstance(value, SYMBOLS):
        return TracedArray(as_tensor(value))
    if _are_numbers(value) and is_free(value):
        return TracedArray(torch.stack([as_tensor(each) for each in value]))
    return value


def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, **rest: Any) -> Any:
    """Its count stays symbolic, and each value is rounded as NumPy rounds it."""
    first, last = (as_tensor(without_arrays(each)).double() for each in (start, stop))
    steps = as_tensor(num - endpoint).clamp(min=1).double()
    places = torch.arange(num, dtype=torch.float64)
    values = torch.where(places == steps, last, places * ((last - first) / steps) + first)
    is_whole = np.issubdtype(np.dtype(rest.get("dtype")), np.integer)
    return traced_numpy.asarray(values.floor() if is_whole else values, **rest)


def _prod(a: Any, *args: Any, **kwargs: Any) -> Any:
    """That of sizes is a size again."""
    if _are_numbers(a) and not (args or kwargs):
        return math.prod(a)
    return traced_numpy.prod(_as_array(a), *args, **kwargs)


def numpy_function(name: str) -> Callable[..., Any] | None:
    function = getattr(traced_numpy, name, None)
    if own := {"linspace": _linspace, "prod": _prod}.get(name):
        return own  # type: ignore[return-value]
    if function and (name in _OF_NUMBERS or isinstance(getattr(np, name), np.ufunc)):
        return lambda *args, **kwargs: function(*map(_as_array, args), **kwargs)
    return function if callable(function) and not isinstance(function, type) else None


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    """A tensor combined with an array gives a tensor."""
    original, operation = getattr(TracedArray, f"__r{name}__"), getattr(operator, name)
    return lambda array, other: (
        operation(other, array.tensor) if isinstance(other, Tensor) else original(array, other)
    )


def _from_numpy_type(initialise: Callable[..., None]) -> Callable[..., None]:
    def by_name(self: Any, kind: Any) -> None:
        is_real = isinstance(kind, np.dtype) or (
            isinstance(kind, type) and hasattr(kind, "dtype")  # NumPy's scalars, and the shadows
        )
        initialise(self, np.dtype(kind).name if is_real else kind)

    return by_name


def _items(array: Any) -> Iterator[Any]:
    """Those of a row of integers may be used as sizes."""
    is_sizes = array.ndim == 1 and array.tensor.dtype == torch.int64
    return (row.item() if is_sizes else TracedArray(row) for row in array.tensor)


@contextmanager
def arrays_mixing_with_tensors() -> Iterator[None]:
    changes = {
        f"__r{name}__": _reflected(name)
        for name in ("add", "sub", "mul", "truediv", "pow", "matmul")
    }
    with ExitStack() as stack:
        for name, value in {**changes, "__array_ufunc__": None, "__iter__": _items}.items():
            stack.enter_context(patch.object(TracedArray, name, value, create=True))
        stack.enter_context(patch.object(DType, "__init__", _from_numpy_type(DType.__init__)))
        yield
