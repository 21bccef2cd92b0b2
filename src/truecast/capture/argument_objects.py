"""Arguments that are passed to `forward` by reference, such as a namespace or a cache object."""

import inspect
import logging
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from truecast.capture.argument_writes import StoredEntry, create_mutation_error
from truecast.capture.state import Snapshot
from truecast.errors import UsageError

_CONTAINER_TYPES = (dict, list, set, deque)
_STATELESS_TYPES = (str, bytes, int, float, type(None), type, ModuleType, logging.Logger)
UNSET = object()


def read_slots(value: Any) -> dict[Any, Any]:
    """Return the value of each `__slots__` entry or built-in member, keyed by its descriptor."""
    slots: dict[Any, Any] = {}
    for owner in () if isinstance(value, FunctionType) else type(value).__mro__:
        for descriptor in filter(inspect.ismemberdescriptor, vars(owner).values()):
            slots[descriptor] = UNSET
            with suppress(AttributeError):
                slots[descriptor] = descriptor.__get__(value)
    return slots


def _iterate_members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a path suffix and a value for each item, attribute, default and closure variable."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in dict.items(value))
    elif isinstance(value, (*_CONTAINER_TYPES, tuple, frozenset)):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, FunctionType):
        yield ".__defaults__", value.__defaults__
        yield ".__kwdefaults__", value.__kwdefaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                yield f".{name}", cell.cell_contents
    yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())
    yield from ((f".{slot.__name__}", item) for slot, item in read_slots(value).items())


def iterate_references(
    name: str, root: Any, excluded_ids: Collection[int] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of `root` and of everything that it references."""
    visited_ids = set()
    worklist = deque([(name, root)])
    while worklist:
        path, value = worklist.popleft()
        if isinstance(value, (*_STATELESS_TYPES, Tensor)):
            yield path, value
        elif id(value) not in visited_ids and id(value) not in excluded_ids:
            visited_ids.add(id(value))
            yield path, value
            worklist += ((path + suffix, item) for suffix, item in _iterate_members(value))


def flatten_state(root: Any, excluded_ids: Collection[int] = ()) -> list[Any]:
    """Return the tensors, arrays and scalars that `root` references, and the other types."""
    value_types = (*_STATELESS_TYPES, Tensor, np.ndarray, np.generic)
    references = iterate_references("", root, excluded_ids)
    return [value if isinstance(value, value_types) else type(value) for _, value in references]


def create_hidden_tensor_error(name: str, argument: Any, path: str) -> UsageError:
    """Return the error for the tensor at `path` in `argument`, which cannot be an input."""
    return UsageError(
        f"the argument {name!r} is a {type(argument).__name__} that holds the tensor "
        f"{path}, which would be a constant in the file; pass tensors directly or as items of "
        "tuples, lists, dicts or dataclasses, and build the object in a --wrap function"
    )


def _is_cache_attribute(owner: Any, suffix: str) -> bool:
    descriptor = getattr(type(owner), suffix.removeprefix("."), None)
    return suffix.startswith("._") or isinstance(descriptor, cached_property)


class ObjectArgument:
    """The state of every object that one such argument references.

    The caller's own object is passed to `forward` and restored afterwards. A copy would fail
    comparisons by identity, and so could change what the model computes.
    """

    def __init__(self, name: str, argument: Any) -> None:
        """Raise `UsageError` if `argument` holds a tensor, which would become a constant."""
        self.name = name
        self._members: dict[int, tuple[str, Any, dict[str, Any]]] = {}
        for path, value in iterate_references(name, argument):
            if isinstance(value, Tensor):
                raise create_hidden_tensor_error(name, argument, path)
            if not isinstance(value, _STATELESS_TYPES):
                self._members[id(value)] = path, value, dict(_iterate_members(value))
        values = [value for _, value, _ in self._members.values()]
        namespaces = [getattr(value, "__dict__", None) for value in values]
        self._containers = Snapshot([*values, *namespaces], depth=0)
        self._slots = [(value, slots) for value in values if (slots := read_slots(value))]
        self._arrays = [(value, value.copy()) for value in values if isinstance(value, np.ndarray)]

    def find_cache_entries(self) -> dict[str, StoredEntry]:
        """Return the members that were unset or None at construction and now have a value.

        Raise `ExportError` for any other mutation, and for a tensor in a public attribute.
        """
        if any(array.tobytes() != saved.tobytes() for array, saved in self._arrays):
            raise create_mutation_error(self.name)
        entries = {}
        for path, owner, saved_members in self._members.values():
            members = dict(_iterate_members(owner))
            if saved_members.keys() - members.keys():
                raise create_mutation_error(self.name)
            for suffix, member in members.items():
                if _is_unchanged(member, saved := saved_members.get(suffix, UNSET)):
                    continue
                leaves = flatten_state(member, self._members)
                has_tensor = any(isinstance(leaf, Tensor) for leaf in leaves)
                if (
                    (saved is not UNSET and saved is not None)
                    or isinstance(owner, list | set | deque)
                    or (has_tensor and not _is_cache_attribute(owner, suffix))
                ):
                    raise create_mutation_error(self.name)
                entries[path + suffix] = StoredEntry(leaves)
        return entries

    def restore_state(self) -> None:
        """Undo every mutation since construction."""
        self._containers.restore()
        for array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                array[...] = saved
        for value, saved_slots in self._slots:
            for descriptor, current in read_slots(value).items():
                if _is_unchanged(current, saved := saved_slots[descriptor]):
                    continue
                with suppress(AttributeError):  # a read-only member of a built-in type
                    if saved is UNSET:
                        descriptor.__delete__(value)
                    else:
                        descriptor.__set__(value, saved)


def _is_unchanged(current: Any, saved: Any) -> bool:
    """Built-in members create a new number on each read, so numbers are compared by value."""
    return current is saved or (type(current) in (int, float) and current == saved)


def create_object_arguments(constants: Mapping[str, Any]) -> list[ObjectArgument]:
    """Return an `ObjectArgument` for each of the non-tensor arguments that can hold state."""
    return [
        ObjectArgument(name, value)
        for name, value in constants.items()
        if not isinstance(value, _STATELESS_TYPES)
    ]
