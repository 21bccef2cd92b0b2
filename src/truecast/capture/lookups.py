"""Looking something up by a size or by a value, as a series of decisions."""

import dis
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from inspect import getattr_static
from numbers import Real
from types import BuiltinMethodType, FrameType, MappingProxyType
from typing import Any

import torch
from torch import Tensor

from truecast.capture.bytecode import constants, expression_at
from truecast.capture.frames import caller, current_place
from truecast.capture.trace import Trace
from truecast.errors import ExportError

_LITERALS = {"BUILD_MAP", "BUILD_SET"}
_LOOKUPS = {"CONTAINS_OP", "BINARY_OP", "get", "pop", "__getitem__", "__contains__"}
_SET_MAKERS = {"BUILD_SET", "SET_ADD", "set", "frozenset"}
_TABLES = (dict, MappingProxyType, Set)


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if is_dataclass(type(value)):
            value = tuple(getattr(value, each.name) for each in fields(value))
        yield from _leaves(value) if isinstance(value, tuple | frozenset) else [value]


def _names(steps: Iterable[dis.Instruction]) -> set[str]:
    return {each for each in _leaves(step.argval for step in steps) if isinstance(each, str)}


def _uses(steps: list[dis.Instruction], words: set[str]) -> bool:
    return not words.isdisjoint({steps[0].opname, *_names(steps)})


def _values_named(frame: FrameType, names: set[str]) -> Iterator[Any]:
    """All that the names lead to, as variables, attributes and members."""
    scope = ChainMap(dict(frame.f_locals), frame.f_globals)
    pending = [scope[name] for name in names if name in scope]
    seen = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        pending += [getattr_static(value, name, None) for name in names]
        yield value
        if isinstance(value, torch.nn.Module):
            pending += [m for name, m in value.named_children() if name in names or name.isdigit()]
        if isinstance(value, BuiltinMethodType):
            pending.append(value.__self__)
        elif isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value[:]


def find_reachable_keys(frame: FrameType, steps: list[dis.Instruction]) -> set[int] | None:
    """The numbers that this expression may compare a size with. None if they cannot be seen."""
    tables: list[Any] = [v for v in _values_named(frame, _names(steps)) if isinstance(v, _TABLES)]
    if _uses(steps, _SET_MAKERS):  # what it will be compared with can stand anywhere
        tables.append(constants(dis.get_instructions(frame.f_code)))
    elif any(step.opname in _LITERALS or isinstance(step.argval, frozenset) for step in steps):
        tables.append(constants(steps))
    if _uses(steps, _LOOKUPS) and not tables:
        return None
    numbers = (key for table in tables for key in _leaves(table) if isinstance(key, Real))
    return {int(float(key)) for key in numbers if float(key).is_integer()}


def hash_of_size(trace: Trace, size: torch.SymInt) -> int:
    """That of the key which it equals, or else one of its own, as for a new entry in a cache."""
    frame = caller()
    while frame.f_code.co_name == "__hash__" and frame.f_back:
        frame = frame.f_back
    steps = expression_at(frame.f_code, frame.f_lasti)
    if (keys := find_reachable_keys(frame, steps)) is None:
        raise ExportError(
            "a free size is looked up in a table whose keys cannot be seen, at "
            f"{current_place(trace.model)}. Fix the size, or put the table in a variable first"
        )
    for key in sorted(keys):
        if trace.decide_on(size == key):
            return hash(key)
    members = trace.set_members[frame, frame.f_lasti] if _uses(steps, _SET_MAKERS) else []
    members.append(size)
    return hash(str(next(each for each in members if trace.decide_on(each == size))))


def spelled_number(trace: Trace, size: torch.SymInt) -> int | None:
    """The number which it equals, of those in the words that its text may be compared with."""
    frame = caller()
    steps = list(dis.get_instructions(frame.f_code))
    names = _names(steps)
    words = constants(steps)
    for value in _values_named(frame, names):
        if isinstance(value, (*_TABLES, torch.nn.ModuleDict, torch.nn.ParameterDict)):
            words += value
        elif isinstance(value, str):
            words.append(value)
        elif isinstance(value, torch.nn.Module) and names & {"getattr", "hasattr"}:
            words += [*vars(value), *value._modules, *value._parameters, *value._buffers]
    numbers = {
        int(digits)
        for word in _leaves(words)
        if isinstance(word, str) and " " not in word.replace(", ", ",")  # or it is a message
        for digits in re.findall("[0-9]+", word)
    }
    numbers |= trace.lessons.compared_numbers
    return next((each for each in sorted(numbers) if trace.decide_on(size == each)), None)


def chosen_member(trace: Trace, members: Sequence[Any], index: Any) -> Any:
    position = (index.item() if isinstance(index, Tensor) else index) % len(members)
    for number, member in enumerate(members[:-1]):
        if trace.decide_on(position == number):
            return member
    return members[-1]
