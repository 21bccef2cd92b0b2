"""Plugin nodes in code that does not know of truecast."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.autograd.function import FunctionMeta, _is_setup_context_defined

from truecast.errors import UsageError
from truecast.ops.implementations import (
    PluginCall,
    has_implementation,
    list_argument_forms,
    run_plugin,
)
from truecast.ops.plugins import as_node, declared
from truecast.ops.symbolic import summarize_symbolic
from truecast.settings import Plugin

Reporter = Callable[[str], None]
_patched_model: ContextVar[nn.Module | None] = ContextVar("patched_model", default=None)


def _wrap_forward(function: Any, forward: Callable[..., Any], report: Reporter | None) -> Any:
    """Return `forward` of the `autograd.Function` `function`, as the node of its `symbolic`."""

    @wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        context_count = 0 if _is_setup_context_defined(function.setup_context) else 1
        bound_forward, args = partial(forward, *args[:context_count]), args[context_count:]
        summary = summarize_symbolic(function, args, kwargs)
        node, inputs = summary.node, summary.inputs
        attributes = node.attributes if node else {}
        forms = partial(list_argument_forms, inputs, attributes, bound_forward, (args, kwargs))
        plugin_call = PluginCall(
            summary.op_names,
            function,
            bound_forward,
            (args, kwargs),
            forms,
            allows_identity=not summary.computes_values,
            allows_constant=not summary.reads_values,
        )
        if report and (reason := summary.inlining_reason):
            report(f"The symbolic of {function.__name__} {reason}, so its forward is in the file")
        if node is None:
            return run_plugin(plugin_call)
        indices = [next((k for k, x in enumerate(inputs) if x is arg), None) for arg in args]
        constants = [None if isinstance(arg, Tensor) else arg for arg in args]

        def run_body(*tensors: Tensor) -> Any:
            pairs = zip(constants, indices, strict=True)
            return function.apply(*(arg if k is None else tensors[k] for arg, k in pairs), **kwargs)

        run, is_explicit = partial(run_plugin, plugin_call), has_implementation(summary.op_names)
        return as_node(node, run_body, inputs, {}, run, is_explicit)

    return call


def _patch_autograd_functions(report: Reporter | None) -> Any:
    """Intercept the lookup of `forward`: models bind `apply` at import, before any patch."""

    def get_attribute(function: Any, name: str) -> Any:
        value = type.__getattribute__(function, name)
        if name == "forward" and hasattr(function, "symbolic"):
            return _wrap_forward(function, value, report)
        return value

    return patch.object(FunctionMeta, "__getattribute__", get_attribute)


def _function_named(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    found = getattr(sys.modules.get(module.removesuffix(".py")), attribute, None)
    if not inspect.isfunction(found):
        raise UsageError(f"--plugin {name} is no submodule, nor a function of an imported module")
    return found


def _patches(model: nn.Module, name: str, node: Plugin) -> Iterator[Any]:
    modules = dict(model.named_modules(remove_duplicate=False))
    if (module := modules.get(name)) is None:
        function = _function_named(name)
        for space in [vars(each) for each in sys.modules.values() if inspect.ismodule(each)]:
            if names := [key for key, value in list(space.items()) if value is function]:
                yield patch.dict(space, dict.fromkeys(names, declared(node, function)))
        return
    yield patch.dict(vars(module), forward=declared(node, module.forward, module))


@contextmanager
def adopted(
    model: nn.Module, plugins: Mapping[str, Plugin], report: Reporter | None = None
) -> Iterator[None]:
    """Patch `plugins` and the functions with a `symbolic`. A nested block replaces `report`."""
    with ExitStack() as stack:
        stack.enter_context(_patch_autograd_functions(report))
        for name, node in plugins.items() if _patched_model.get() is not model else ():
            for each in list(_patches(model, name, node)):
                stack.enter_context(each)
        stack.enter_context(_patched_model.set(model))
        yield
