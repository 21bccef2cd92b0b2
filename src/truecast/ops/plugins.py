"""Declaring that a call becomes one named node. Outside a trace it is only the call."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from truecast.errors import ExportError
from truecast.ops.implementations import (
    SYMBOLIC_NUMBERS,
    PluginCall,
    TensorFunction,
    get_example_value,
    has_implementation,
    list_argument_forms,
    run_plugin,
)
from truecast.parameters import signature_of
from truecast.settings import Plugin


@torch.library.custom_op("truecast::plugin", mutates_args=())
def _marker(inputs: Sequence[Tensor], results: Sequence[Tensor], number: int) -> list[Tensor]:
    return [each.clone() for each in results]


@_marker.register_fake
def _(inputs: Sequence[Tensor], results: Sequence[Tensor], number: int) -> list[Tensor]:
    return [each.clone() for each in results]


PLUGIN = torch.ops.truecast.plugin.default
"""Gives `results`. A file that can hold the node writes it in their place, from `inputs`."""


@dataclass(frozen=True)
class Call:
    node: Plugin
    maths: nn.Module
    """From the node's inputs to its outputs."""
    inputs: Sequence[tuple[torch.dtype, Sequence[int], Sequence[int]]]
    """Each one's type, its sizes in the trace, and which of them are free."""
    is_explicit: bool
    """`maths` was given to truecast as the implementation, so it may read only shapes."""


@dataclass
class _Recording:
    calls: list[Call] = field(default_factory=list)
    depth: int = 0


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording_calls() -> Iterator[list[Call]]:
    token = _recording.set(recording := _Recording())
    try:
        yield recording.calls
    finally:
        _recording.reset(token)


def has_symbolic_number(tree: Any) -> bool:
    leaves = tree_leaves(tree_map_only(torch.Size, tuple, tree))
    return any(isinstance(leaf, SYMBOLIC_NUMBERS) for leaf in leaves)


def _is_attribute(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(each, bool | int | float | str) for each in items)


def _with_attributes(node: Plugin, bound: inspect.BoundArguments) -> Plugin:
    """Adds the arguments that are numbers, text or lists of them, defaults included."""
    full = inspect.BoundArguments(bound.signature, bound.arguments.copy())
    full.apply_defaults()
    found = {name: value for name, value in full.arguments.items() if _is_attribute(value)}
    return node.model_copy(update={"attributes": {**found, **node.attributes}})


def as_node(
    node: Plugin,
    maths: Callable[..., Any],
    args: Any,
    kwargs: Any,
    run: Callable[[], Any],
    is_explicit: bool,
) -> Any:
    """`run` gives the result in this trace. `maths` is traced apart, as the node's body."""
    recording = _recording.get()
    if recording is None or recording.depth:  # inside another node's maths it is just maths
        return run()
    leaves, layout = tree_flatten((args, kwargs))
    if has_symbolic_number(leaves):
        raise ExportError(f"an attribute of {node.op} depends on a free size, and must be fixed")
    recording.depth += 1
    try:
        results, result_layout = tree_flatten(run())
    finally:
        recording.depth -= 1
    inputs = [each for each in leaves if isinstance(each, Tensor)]
    sizes = [
        (
            each.dtype,
            list(map(get_example_value, each.shape)),
            [k for k, n in enumerate(each.shape) if not isinstance(n, int)],
        )
        for each in inputs
    ]
    recording.calls.append(Call(node, TensorFunction(maths, leaves, layout), sizes, is_explicit))
    tensors = [each for each in results if isinstance(each, Tensor)]
    marked = iter(PLUGIN(inputs, tensors, len(recording.calls) - 1))
    return tree_unflatten(
        [next(marked) if isinstance(e, Tensor) else e for e in results], result_layout
    )


def declared[**Parameters, Result](
    node: Plugin,
    function: Callable[Parameters, Result],
    owner: nn.Module | None = None,
    is_explicit: bool = False,
) -> Callable[Parameters, Result]:
    """`owner` is the module whose `forward` this is, and which holds the weights of its maths."""

    def list_forms(args: Any, kwargs: Any) -> Any:
        bound = signature_of(function).bind(*args, **kwargs)
        inputs = [x for x in tree_leaves((bound.args, bound.kwargs)) if isinstance(x, Tensor)]
        attributes = _with_attributes(node, bound).attributes
        return list_argument_forms(inputs, attributes, function, (args, kwargs))

    def run(*args: Any, **kwargs: Any) -> Any:
        forms = partial(list_forms, args, kwargs)
        arguments = args, kwargs
        return run_plugin(PluginCall([node.op], run, function, arguments, forms, is_explicit))

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        if _recording.get() is None:
            return run(*args, **kwargs)
        bound = signature_of(function).bind(*args, **kwargs)  # inputs in the declared order
        maths, run_now = run if owner is None else owner, partial(run, *args, **kwargs)
        is_supplied = is_explicit or has_implementation([node.op])
        return as_node(
            _with_attributes(node, bound), maths, bound.args, bound.kwargs, run_now, is_supplied
        )

    return call


def plugin[**Parameters, Result](
    op: str, *, version: str = "1", namespace: str = "", **attributes: Any
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """The function becomes one node of this type, with its maths as the node's body.

    Its tensor arguments are the node's inputs, and its other arguments attributes.
    """
    node = Plugin.checked(op=op, version=version, namespace=namespace, attributes=attributes)
    return lambda function: declared(node, function, is_explicit=True)
