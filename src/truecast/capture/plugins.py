"""Applying `--plugin-implementation` to the eager model and to its traces."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from truecast.errors import UsageError
from truecast.ops.adopting import adopted
from truecast.ops.implementations import register_implementations
from truecast.settings import ModelSettings
from truecast.sources.importing import import_name


@contextmanager
def use_plugin_implementations(model: nn.Module, settings: ModelSettings) -> Iterator[None]:
    """Within the block `model` runs the supplied implementations, and a placeholder raises."""
    functions = {}
    for op_name, location in settings.plugin_implementations.items():
        functions[op_name] = function = import_name(location, settings)
        if not callable(function) or isinstance(function, type):
            raise UsageError(f"--plugin-implementation {op_name}: {location} is not a function")
    with register_implementations(functions), adopted(model, settings.plugins):
        yield
