"""The points at which Python asks PyTorch for a plain value, turned over to the trace."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from numbers import Integral, Real
from traceback import StackSummary
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.proxy import TracerBase
from torch.nn import functional

from truecast.capture import signature
from truecast.capture.conditions import SizeExpression
from truecast.capture.frames import MIN_AND_MAX, is_model_file, model_frames, works_for_model
from truecast.capture.functions import KEPT_SYMBOLIC, NumberList, TracedFunctions
from truecast.capture.identities import settled
from truecast.capture.lookups import chosen_member, hash_of_size, spelled_number
from truecast.capture.rewrites import patched_functions
from truecast.capture.rewrites.sizes import is_free
from truecast.capture.syntax import goes_on_after_errors
from truecast.capture.text_formats import Alteration
from truecast.capture.trace import Trace
from truecast.capture.variables import as_tensor
from truecast.ops.implementations import SYMBOLIC_NUMBERS

_TYPICAL_COUNT = 5
_COMPARISONS = ("__lt__", "__le__", "__eq__", "__ne__", "__ge__", "__gt__")
_INT_MEMBERS: dict[str, Any] = {
    "real": property(lambda size: size),
    "imag": 0,
    "numerator": property(lambda size: size),
    "denominator": 1,
    "is_integer": lambda _: True,
    "bit_count": lambda size: int(size).bit_count(),
    "to_bytes": lambda size, *args, **kwargs: int(size).to_bytes(*args, **kwargs),
    "from_bytes": int.from_bytes,
}
"""The public members of `int` that `SymInt` lacks, which `hasattr` would show."""


def _asker() -> str:
    """The file that called the hook which calls this."""
    return sys._getframe(2).f_code.co_filename


def _plain(value: Any) -> Any:
    """A symbol is silently unequal to an `IntEnum`, a NumPy scalar or a `Fraction`."""
    if type(value) in (bool, int, float) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def _bit_length(size: torch.SymInt) -> Any:
    bits = (as_tensor(size).abs() >= 2 ** torch.arange(63)).sum().item()
    torch._check(bits >= 0)
    return bits


def _is_symbolically_exact(name: str, left: Any, right: Any) -> bool:
    """PyTorch floors the rounded quotient (10 for `11 // 1.1`), and bounds `%` as for integers."""
    if name == "mod":
        return all(isinstance(x, int | torch.SymInt) for x in (left, right))
    is_inexact = isinstance(right, float) and not (right * 1024).is_integer()
    return name == "truediv" or not (is_inexact or isinstance(right, torch.SymFloat))


def _create_division_hook(trace: Trace, kind: type, name: str, prefix: str) -> Callable[..., Any]:
    """Return the method for the operator `name`, reflected if `prefix` is "r"."""
    original = getattr(kind, f"__{prefix}{name}__")

    def hook(symbol: Any, other: Any) -> Any:
        left, right = (_plain(other), symbol) if prefix else (symbol, _plain(other))
        if not isinstance(other, (Real, *SYMBOLIC_NUMBERS)):
            return original(symbol, other)
        may_be_caught = is_model_file(_asker()) and goes_on_after_errors(model_frames())
        if may_be_caught and trace.decide_on(right == 0):
            raise ZeroDivisionError("division by zero")
        if _is_symbolically_exact(name, left, right):
            return original(symbol, other)
        return getattr(operator, name)(as_tensor(left).double(), as_tensor(right)).item()

    return hook


def _create_ordered_hook(kind: type, name: str) -> Callable[[Any, Any], Any]:
    """Return the arithmetic method `name`, with operands that SymPy cannot regroup.

    It would fold `n * 0.1 * 3` into `0.30000000000000004 * n`, which rounds differently.
    """
    original = getattr(kind, name)

    def hook(left: Any, right: Any) -> Any:
        if is_model_file(_asker()):
            left, right = map(_isolate_float, (left, right))
        return original(left, right)

    return hook


def _isolate_float(value: Any) -> Any:
    """A division by 1 is exact, and is opaque to SymPy."""
    is_compound = isinstance(value, torch.SymFloat) and (
        value.node.expr.is_Add or value.node.expr.is_Mul
    )
    return value / 1.0 if is_compound else value


def _get_size_attribute(size: torch.SymInt, name: str) -> Any:
    """`isinstance`, `match` and `singledispatch` read `__class__`, which is `int` in eager mode."""
    if name == "__class__":
        frame = sys._getframe(1)
        if is_model_file(frame.f_code.co_filename) or frame.f_globals is vars(functools):
            return int
    return object.__getattribute__(size, name)


def _patches(trace: Trace) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    def truth(kind: Any) -> Callable[[Any], bool]:
        original = kind.__bool__

        def hook(value: Any) -> bool:
            if not works_for_model(asker := sys._getframe(1)):
                return bool(original(value))
            if asker.f_globals.get("__name__") == MIN_AND_MAX:
                trace.need_shadows(KEPT_SYMBOLIC)
            return trace.decide_on(value if kind is torch.SymBool else value != 0)

        return hook

    def as_key(name: str) -> Callable[[Any], int]:
        original = getattr(torch.SymBool, name, torch.SymBool.__int__)
        return lambda v: int(trace.decide_on(v)) if is_model_file(_asker()) else original(v)

    def comparison(kind: type, name: str) -> Callable[[Any, Any], Any]:
        original = getattr(kind, name)

        def hook(left: Any, right: Any) -> Any:
            if left is right and kind is torch.SymFloat and is_model_file(_asker()):
                return bool(getattr(as_tensor(left), name)(as_tensor(left)))  # a test for NaN
            return settled(trace, original(left, _plain(right)), sys._getframe(1))

        return hook

    def conversion(kind: type, name: str) -> Callable[[Any], Any]:
        original = getattr(kind, name)

        def hook(value: Any) -> Any:
            asker = _asker()
            if (is_model_file(asker) or "/numpy/" in asker) and not value.node.expr.is_number:
                trace.need_shadows(KEPT_SYMBOLIC)
                if name == "__hash__":
                    return hash_of_size(trace, value)
            if name == "__hash__" and value.node.expr.is_number:  # it was found equal to a key
                return hash(int(value.node.expr))
            return original(value)

        return hook

    def text(size: torch.SymInt, specification: str = "") -> str:
        if not works_for_model(sys._getframe(1)):
            return str(size.node)
        number = spelled_number(trace, size) if is_free(size) else int(size.node.expr)
        if number is None:
            return trace.text_tracker.create_text(str(size.node))
        return format(number, specification)

    def format_float(value: torch.SymFloat, specification: str = "") -> str:
        if not works_for_model(sys._getframe(1)):
            return str(value.node)
        if value.node.expr.is_number:
            return format(float(value.node.expr), specification)
        # A comparison can be decided for whole numbers only.
        return trace.text_tracker.create_text(str(value.node), Alteration.DIGITS)

    def pinning(name: str) -> Callable[..., Any]:
        original = getattr(SymNode, name)

        def hook(node: SymNode, *where: Any) -> Any:
            size = trace.in_axes(node.expr)
            if size and is_model_file(_asker()):
                trace.need_shadows(KEPT_SYMBOLIC)
            number = original(node, *where)
            if size:
                equal = SizeExpression(sympy.Eq(size.expression, number, evaluate=False))
                trace.record(True, condition=equal, pins=size)
            return number

        return hook

    guard_bool, iterate, tolist = SymNode.guard_bool, Tensor.__iter__, FakeTensor.tolist

    attend = functional.scaled_dot_product_attention

    def assume_typical(node: SymNode, *where: Any) -> bool:
        """PyTorch asks if a selection is empty and the like. Probes test the usual answer."""
        try:
            return guard_bool(node, *where)
        except GuardOnDataDependentSymNode:
            if not all(each.is_integer for each in node.expr.free_symbols):  # it is no count
                return trace.decide_on(torch.SymBool(node))
            known = node.shape_env.backed_var_to_val  # type: ignore[union-attr]
            known = known | trace.hints
            typical = {each: known.get(each, _TYPICAL_COUNT) for each in node.expr.free_symbols}
            answer = bool(node.expr.xreplace(typical))
            if node.expr.free_symbols <= known.keys():  # later stages must not have to ask again
                torch._check(torch.SymBool(node if answer else node.sym_not()))
            return answer

    def rows(tensor: Tensor) -> Any:
        return (
            iter(trace.rows(tensor))
            if tensor.ndim and is_free(tensor.shape[0])
            else iterate(tensor)  # type: ignore[no-untyped-call]
        )

    def listed(tensor: FakeTensor) -> Any:
        return (
            NumberList(trace, tensor)
            if tensor.ndim and is_free(tensor.shape[0])
            else tolist(tensor)
        )

    def member(kind: Any) -> Callable[[Any, Any], Any]:
        original = kind.__getitem__

        def hook(modules: Any, index: Any) -> Any:
            is_value = isinstance(index, Tensor | torch.SymInt) and not trace.running
            return (
                chosen_member(trace, list(modules), index) if is_value else original(modules, index)
            )

        return hook

    def attention(*args: Any, is_causal: Any = False, **kwargs: Any) -> Any:
        """`length > 1 and causal` can give the symbolic answer itself, which PyTorch rejects."""
        if trace.decide_on(is_causal):
            kwargs["is_causal"] = True
        return attend(*args, **kwargs)

    def model_frames_only(_: Any, stack: StackSummary) -> StackSummary:
        """PyTorch keeps only frames named `forward`, which hides the line that matters."""
        callers = [k for k, frame in enumerate(stack) if frame.filename == signature.__file__]
        return StackSummary.from_list(
            [f for f in stack[max(callers, default=0) :] if is_model_file(f.filename)]
        )

    for kind in (torch.SymBool, torch.SymInt, torch.SymFloat):
        yield kind, "__bool__", truth(kind)
    for name in ("__index__", "__hash__"):
        yield torch.SymBool, name, as_key(name)
    for ordered, name in product((torch.SymInt, torch.SymFloat), _COMPARISONS):
        yield ordered, name, comparison(ordered, name)
    for name in ("__int__", "__index__", "__hash__"):
        yield torch.SymInt, name, conversion(torch.SymInt, name)
    for name in ("__int__", "__float__"):
        yield torch.SymFloat, name, conversion(torch.SymFloat, name)
    for name in ("guard_int", "guard_float"):
        yield SymNode, name, pinning(name)
    for container in (nn.ModuleList, nn.ParameterList):
        yield container, "__getitem__", member(container)
    for number in (torch.SymInt, torch.SymFloat):
        yield number, "__divmod__", lambda a, b: (a // b, a % b)
        yield number, "__rdivmod__", lambda b, a: (a // b, a % b)
        for name, prefix in product(("floordiv", "mod", "truediv"), ("", "r")):
            yield number, f"__{prefix}{name}__", _create_division_hook(trace, number, name, prefix)
        for name in (
            f"__{prefix}{name}__" for name in ("add", "sub", "mul") for prefix in ("", "r")
        ):
            yield number, name, _create_ordered_hook(number, name)
    yield torch.SymInt, "__rshift__", lambda size, bits: size // 2**bits
    yield torch.SymInt, "__lshift__", lambda size, bits: size * 2**bits
    yield torch.SymInt, "__rlshift__", lambda bits, number: number * 2**bits
    yield torch.SymInt, "bit_length", _bit_length
    yield torch.SymInt, "__getattribute__", _get_size_attribute
    for name, member in _INT_MEMBERS.items():
        yield torch.SymInt, name, member
    for name in ("__format__", "__repr__"):
        yield torch.SymFloat, name, format_float
    for name in ("__format__", "__repr__"):
        yield torch.SymInt, name, text
    yield functional, "scaled_dot_product_attention", attention
    yield SymNode, "guard_bool", assume_typical
    yield Tensor, "__iter__", rows
    yield FakeTensor, "tolist", listed
    yield TracerBase, "_filter_traceback_frames", model_frames_only


@contextmanager
def hooked(trace: Trace) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, hook in list(_patches(trace)):
            stack.enter_context(patch.object(owner, name, hook, create=True))
        stack.enter_context(patched_functions(lambda detail: trace.report("operator", detail)))
        stack.enter_context(TracedFunctions(trace))
        trace.is_active = True
        stack.callback(setattr, trace, "is_active", False)
        yield
