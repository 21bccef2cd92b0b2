"""Selecting the function that computes a plugin, and checking that it is no placeholder."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from truecast.errors import UsageError
from truecast.ops.placeholders import Behavior, classify_function, create_placeholder_error
from truecast.parameters import signature_of

Function = Callable[..., Any]
Arguments = tuple[Sequence[Any], Mapping[str, Any]]
SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNKNOWN_SIZE = 2


class TensorFunction(nn.Module):
    """`function` with its other arguments fixed, from a list of tensors to a list of tensors."""

    def __init__(self, function: Function, leaves: list[Any], layout: Any) -> None:
        super().__init__()
        self.function = function
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._layout = layout

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        leaves = [next(given) if leaf is Tensor else leaf for leaf in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._layout)
        return [e for e in tree_leaves(self.function(*args, **kwargs)) if isinstance(e, Tensor)]


@dataclass(frozen=True)
class _Registry:
    functions: Mapping[str, Function] = field(default_factory=dict)
    called_names: set[str] = field(default_factory=set)
    checked_calls: set[Hashable] = field(default_factory=set)
    deferred_checks: dict[Hashable, Callable[[], None]] = field(default_factory=dict)
    is_checking: bool = False


_registry: ContextVar[_Registry | None] = ContextVar("implementations", default=None)


@contextmanager
def register_implementations(functions: Mapping[str, Function]) -> Iterator[None]:
    """Within the block plugins are checked, and `functions` replace them by operator name."""
    with _registry.set(_Registry(functions)):
        yield


def require_called_implementations() -> None:
    registry = _registry.get() or _Registry()
    for name in sorted(registry.functions.keys() - registry.called_names):
        raise UsageError(f"--plugin-implementation {name}: the model calls no plugin of that name")


def has_implementation(op_names: Sequence[str]) -> bool:
    return not (_registry.get() or _Registry()).functions.keys().isdisjoint(op_names)


def get_example_value(number: Any) -> Any:
    """Return the value that a symbolic `number` has for the traced input."""
    if not isinstance(number, SYMBOLIC_NUMBERS):
        return number
    return _UNKNOWN_SIZE if number.node.hint is None else number.node.hint


@contextmanager
def defer_placeholder_checks() -> Iterator[None]:
    """Check the calls that a trace made when it has ended, since its tensors have no values."""
    registry = replace(_registry.get() or _Registry(), deferred_checks={})
    with _registry.set(registry):
        try:
            yield
        finally:  # a placeholder is also the likely cause of a failed trace
            for check in registry.deferred_checks.values():
                check()


def _bind_implementation(
    op_name: str, implementation: Function, candidates: Sequence[Arguments]
) -> Arguments:
    """Return the first of `candidates` that the signature of `implementation` accepts."""
    try:
        signature = signature_of(implementation)
    except ValueError:  # a function of PyTorch's C++ API
        return candidates[0]
    for args, kwargs in candidates:
        with suppress(TypeError):
            signature.bind(*args, **kwargs)
            return args, kwargs
    args, kwargs = candidates[0]
    raise UsageError(
        f"--plugin-implementation {op_name}: the signature {signature} does not accept "
        f"{len(args)} positional arguments and the keywords {list(kwargs)}"
    )


@dataclass(frozen=True)
class PluginCall:
    op_names: Sequence[str]
    owner: Hashable
    """The class, module or function that defines the plugin."""
    function: Function
    arguments: Arguments
    list_argument_forms: Callable[[], Sequence[Arguments]]
    """The arguments that a supplied implementation may take, in order of preference."""
    is_explicit: bool = False
    """`function` was given to truecast as the implementation."""
    allows_identity: bool = False
    allows_constant: bool = False


def _schedule_check(registry: _Registry, call: PluginCall) -> None:
    leaves, layout = tree_flatten(tree_map_only(torch.Size, tuple, call.arguments))
    options = [leaf for leaf in leaves if isinstance(leaf, bool | str | None)]
    key = call.owner, call.function if call.is_explicit else None, call.allows_identity, *options
    if key in registry.checked_calls or registry.is_checking or call.allows_constant:
        return
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    leaves = [Tensor if isinstance(x, Tensor) else get_example_value(x) for x in leaves]

    def classify(arguments: list[Any], inputs: Sequence[Tensor]) -> Behavior:
        function = TensorFunction(call.function, arguments, layout).forward
        with _registry.set(replace(registry, is_checking=True)):
            return classify_function(function, inputs, call.is_explicit)

    def check(inputs: Sequence[Tensor]) -> None:
        behavior = classify(leaves, inputs)
        # A shift of 0 or a gain of 1 makes a real implementation an identity.
        shifted = [x + 1 if type(x) in (int, float) and x in (0, 1) else x for x in leaves]
        if behavior is Behavior.CONSTANT or (
            behavior is Behavior.IDENTITY
            and not call.allows_identity
            and classify(shifted, inputs) is not Behavior.COMPUTED
        ):
            raise create_placeholder_error(call.op_names[0], behavior)
        registry.checked_calls.add(key)

    def check_with_random_values(types: Sequence[tuple[list[int], torch.dtype]]) -> None:
        generator = torch.Generator().manual_seed(0)
        check([torch.rand(shape, generator=generator).to(dtype) for shape, dtype in types])

    if torch._guards.active_fake_mode() or any(isinstance(x, FakeTensor) for x in tensors):
        types = [(list(map(get_example_value, x.shape)), x.dtype) for x in tensors]
        registry.deferred_checks.setdefault(key, partial(check_with_random_values, types))
    else:
        check(tensors)


def run_plugin(call: PluginCall) -> Any:
    """Return the result of the supplied implementation, or else that of `call.function`."""
    if (registry := _registry.get()) is None:
        return call.function(*call.arguments[0], **call.arguments[1])
    if name := next((name for name in call.op_names if name in registry.functions), None):
        registry.called_names.add(name)
        functions = dict(registry.functions)
        function = functions.pop(name)  # it may itself be declared as this plugin
        arguments = _bind_implementation(name, function, call.list_argument_forms())
        call = replace(call, function=function, arguments=arguments, is_explicit=True)
        registry = replace(registry, functions=functions)
    _schedule_check(registry, call)
    with _registry.set(registry):
        return call.function(*call.arguments[0], **call.arguments[1])


def list_argument_forms(
    inputs: Sequence[Tensor], attributes: Mapping[str, Any], function: Function, call: Arguments
) -> list[Arguments]:
    """Return the node's `inputs` and `attributes`, then the forms of `call` to `function`."""
    forms: list[Arguments] = [(inputs, attributes)] if attributes else []
    named = signature_of(function).bind(*call[0], **call[1]).arguments
    tensors = [value for value in named.values() if isinstance(value, Tensor)]
    if tensors:  # otherwise they are in `*args`
        forms.append((tensors, {k: v for k, v in named.items() if not isinstance(v, Tensor)}))
    return [*forms, call, (inputs or tensors, {})]
