"""Inspection of the objects that a module's globals hold."""

import gc
import sys
from collections.abc import Set
from itertools import islice
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any

from truecast.extras import is_own

_MAX_DEPTH = 4
_MAX_ITEM_COUNT = 1000


def _is_opaque(value: object) -> bool:
    """Return whether `value` belongs to a library or to another module."""
    if issubclass(type(value), type) or type(value) is FunctionType:
        return not is_own(sys.modules.get(str(getattr(value, "__module__", ""))))
    return issubclass(type(value), ModuleType | Logger)


def _get_public_values(attributes: Any) -> list[Any]:
    """Omit dunder names and submodules, which the interpreter sets."""
    return [
        value
        for key, value in list(attributes.items())
        if not str(key).startswith("__") and not issubclass(type(value), ModuleType)
    ]


def _get_children(value: Any) -> list[Any]:
    if _is_opaque(value):
        return []
    for container_type, iterate in (
        (dict, dict.values),
        (list, list.__iter__),
        (set, set.__iter__),
    ):
        if issubclass(type(value), container_type):
            return [len(value), *islice(iterate(value), _MAX_ITEM_COUNT)]
    try:  # bypasses `__getattr__`, which a lazy proxy implements by importing
        return _get_public_values(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return []


def compute_state_hash(module: ModuleType) -> int:
    """Return a hash that changes when a global, or a registry or config in one, is modified."""
    values = _get_public_values(vars(module))
    visited_ids, keys = set(), []
    for _ in range(_MAX_DEPTH):
        children = []
        for value in values:
            if type(value) in (int, str, bool):
                keys.append(value)
                continue
            keys.append(id(value))
            if id(value) not in visited_ids:
                visited_ids.add(id(value))
                children += _get_children(value)
        values = children
    return hash(tuple(keys))


def references_any(module: ModuleType, object_ids: Set[int]) -> bool:
    """Return whether one of the objects is reachable from the globals of `module`."""
    pending, visited_ids = _get_public_values(vars(module)), set()
    while pending:
        if id(value := pending.pop()) in object_ids:
            return True
        if id(value) in visited_ids or _is_opaque(value):
            continue
        visited_ids.add(id(value))
        if type(value) is FunctionType:  # not its globals, which are those of a module
            pending += [value.__defaults__, value.__kwdefaults__, value.__closure__]
        else:
            pending += filter(gc.is_tracked, gc.get_referents(value))
    return False
