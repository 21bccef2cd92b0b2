"""Part of a model, a wrapper around it, and attributes that are changed after loading."""

from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from torch import nn

from truecast.errors import UsageError, blamed_on_input
from truecast.parameters import signature_of
from truecast.settings import SourceSettings
from truecast.sources.arguments import resolve_boolean_word
from truecast.sources.importing import import_name
from truecast.sources.making import make
from truecast.sources.module_cache import invalidate_holders
from truecast.sources.source import Source


def submodule(model: nn.Module, path: str) -> nn.Module:
    modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    if path not in modules:
        nearest = get_close_matches(path, [name for name in modules if name], 3, 0)
        raise UsageError(f"the model has no submodule {path!r}; the nearest are {nearest}")
    return modules[path]


def member(holder: Any, key: str, what: str) -> Any:
    try:
        if isinstance(holder, Mapping):
            return holder[key]
        return holder[int(key)] if key.isdigit() else getattr(holder, key)
    except LookupError, AttributeError, TypeError:
        names = (
            map(str, holder)
            if isinstance(holder, Mapping)
            else (n for n in dir(holder) if n[0] != "_")
        )
        nearest = get_close_matches(key, list(names), 3, 0.4)
        raise UsageError(f"{what}: there is no {key!r}; the nearest are {nearest}") from None


def set_attribute(model: nn.Module, path: str, value: Any) -> Any:
    """Return the value set. It must exist, so that a misspelling cannot pass for a change."""
    *way, last = path.split(".")
    holders: list[Any] = [model]
    for key in way:
        holders.append(member(holders[-1], key, f"--set {path}"))
    invalidate_holders(holders)
    holder = holders[-1]
    old_value = member(holder, last, f"--set {path}")
    value = resolve_boolean_word(f"--set {path}", value, type(old_value).__name__)
    with blamed_on_input(f"--set {path}"):
        if isinstance(holder, MutableMapping | MutableSequence):
            holder[last if isinstance(holder, Mapping) else int(last)] = value  # type: ignore[index]
        if last in getattr(holder, "__dict__", ()) or not isinstance(holder, Mapping | list):
            setattr(holder, last, value)
    return value


class Wrapped(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.forward = partial(function, model)


def _wrapped(model: nn.Module, settings: SourceSettings) -> nn.Module:
    assert settings.wrap is not None
    function = import_name(settings.wrap, settings)
    if not callable(function):
        raise UsageError(f"--wrap {settings.wrap} is not a function")
    if len(signature_of(function).parameters) > 1:
        return Wrapped(model, function)
    return make(settings.wrap, lambda: function(model))  # type: ignore[no-any-return]


def narrowed(source: Source, part: nn.Module, settings: SourceSettings) -> Source:
    """What was known of the whole model's outputs does not hold for a part's."""
    model = _wrapped(part, settings) if settings.wrap else part
    if model is source.model:
        return source
    first = next(iter(signature_of(model.forward).parameters), "")
    dynamic = dict(zip([first], source.dynamic.values(), strict=False))
    return replace(source, model=model, kind="tensor", dynamic=dynamic)
