"""Following the text of a symbolic number through the model, to reject code that reads it.

Such text holds a marker in the place of the digits. Python has no hook for slicing or searching a
string, so each frame's value stack is simulated while its instructions run.
"""

import dis
import logging
import re
import sys
import traceback
import warnings
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from inspect import getattr_static
from itertools import chain, islice
from types import BuiltinMethodType, CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from truecast.capture.frames import current_place, is_model_file
from truecast.capture.lessons import Retrace
from truecast.capture.text_formats import (
    NUMBER,
    Alteration,
    classify_characters,
    classify_concatenation,
    classify_spec,
    classify_template,
)
from truecast.errors import ExportError

if TYPE_CHECKING:
    from truecast.capture.trace import Trace

_MARKER = "<symbol:"
"""Also stands on a simulated stack for a string that holds a marker but is otherwise unknown."""
_MAX_DEPTH = 3
_MAX_MEMBER_COUNT = 256
_SEQUENCES = (list, tuple, set, frozenset)
_TABLES = (*_SEQUENCES, dict, nn.ModuleDict, nn.ParameterDict)
_STRIPPING_METHODS = {"strip", "lstrip", "rstrip"}
_PADDING_METHODS = {"ljust", "rjust", "center"}
_FORMATTING_METHODS = {"format", "format_map", "join"} | _STRIPPING_METHODS | _PADDING_METHODS
_FORMATTING_CALLS = _FORMATTING_METHODS | {"str", "repr", "pformat", "dumps", "indent", "dedent"}
_LOOKUP_CALLS = {"get", "pop", "setdefault", "getattr", "hasattr"}
_FORWARDING_CALLS = _LOOKUP_CALLS | {"dict", "isinstance", "bool", "record_function", "range_push"}
_COLLECTION_CALLS = {"len", "list", "tuple", "enumerate", "zip", "reversed", "items", "values"}
_LOGGING_MODULES = (logging.__name__, warnings.__name__, "_py_warnings")
_ITERATING_OPS = ("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_", "LIST_EXTEND", "SET_UPDATE")
_COLLECTING_OPS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_OPS_WITHOUT_RESULT = ("STORE_", "DELETE_", "POP_", "JUMP", "NOP", "NOT_TAKEN", "EXTENDED_ARG")


class _Attribute(NamedTuple):
    """The callable of a method call."""

    owner: Any
    name: str


@dataclass
class _FrameState:
    stack: list[Any] = field(default_factory=list)
    """The top of the frame's value stack, with None for unknown values."""
    previous_opname: str = ""
    has_new_text: bool = False
    """The running instruction has formatted a symbol."""
    returned_values: list[Any] = field(default_factory=list)
    """Those of the model's functions that the running instruction has called."""
    unknown_callee: str | None = None
    """The name of the running call, if it got marked text and is not known to leave it unread."""
    is_discarding: bool = False
    returns_collection: bool = False
    running_alteration: Alteration = Alteration.NONE
    """What the running instruction does to digits, should its result be marked text."""
    alteration: Alteration = Alteration.NONE
    """The worst one of marked text that the frame has not yet logged, stored or returned."""

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() if self.stack else None for _ in range(count)][::-1]


@cache
def _index_instructions(code: CodeType) -> dict[int, tuple[dis.Instruction, str]]:
    """Map each offset to its instruction and to the name of the next."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    next_names = [*(step.opname for step in steps[1:]), ""]
    return {step.offset: (step, name) for step, name in zip(steps, next_names, strict=True)}


def _is_text(value: Any) -> bool:
    return issubclass(type(value), str) and _MARKER in value


def _list_strings(value: Any, depth: int = _MAX_DEPTH) -> list[str]:
    """Return `value` if it is a string, or else the strings inside it."""
    if issubclass(type(value), str):
        return [value]
    if not depth or not issubclass(type(value), (*_SEQUENCES, dict)):
        return []
    # Not `iter`: on the lists that loops fill, that is traced.
    members: Iterable[Any] = list.__iter__(value) if isinstance(value, list) else value
    if isinstance(value, dict):
        members = chain.from_iterable(dict.items(value))
    members = islice(members, _MAX_MEMBER_COUNT)
    return [text for member in members for text in _list_strings(member, depth - 1)]


def _holds_text(value: Any) -> bool:
    return any(map(_is_text, _list_strings(value)))


def _read_attribute(owner: Any, name: str) -> Any:
    """Return the attribute, without running the model's code."""
    if issubclass(type(owner), nn.Module) and name in vars(owner).get("_modules", ()):
        return owner._modules[name]
    return getattr_static(owner, name, None)


def _read_item(container: Any, key: Any) -> Any:
    if type(container) in (list, tuple, dict) and type(key) in (int, str):
        with suppress(LookupError, TypeError):
            return container[key]
    values = list(container.values()) if isinstance(container, dict) else container
    if not _holds_text(values):
        return None
    return [_MARKER] if type(key) is slice else _MARKER


def _get_pattern(value: Any) -> str:
    """Return the string `value`, with a digit for each marker, or "" if it is unknown."""
    return re.sub(f"{_MARKER}[^>]*>?", NUMBER, value) if issubclass(type(value), str) else ""


def _classify_operator(step: dis.Instruction, operands: list[Any]) -> Alteration:
    first, operator = operands[0], step.argrepr.rstrip("=") if step.opname == "BINARY_OP" else ""
    if step.opname == "FORMAT_WITH_SPEC":
        return classify_spec(operands[-1])
    if step.opname == "BUILD_STRING" or operator == "+":
        return classify_concatenation(map(_get_pattern, operands))
    if operator == "*" and any(map(_is_text, operands)):
        return Alteration.DIGITS
    if operator == "%":
        is_known = issubclass(type(first), str)
        return classify_template(first, is_percent=True) if is_known else Alteration.CHARACTERS
    return Alteration.NONE


def _classify_call(owner: Any, name: str, arguments: list[Any]) -> Alteration:
    if owner is str and arguments:
        owner, *arguments = arguments
    if name in _STRIPPING_METHODS | _PADDING_METHODS:
        characters = arguments[name in _PADDING_METHODS :]
        return classify_characters([NUMBER if _is_text(x) else x for x in characters])
    if name == "join" and any(map(_is_text, arguments[:1])) and not isinstance(owner, ModuleType):
        return Alteration.CHARACTERS
    if not issubclass(type(owner), str):
        is_format = name in ("format", "format_map") and len(arguments) > 1
        return classify_spec(arguments[1]) if is_format else Alteration.NONE
    if name == "join":
        return classify_concatenation([NUMBER, _get_pattern(owner), NUMBER])
    return classify_template(owner) if name in ("format", "format_map") else Alteration.NONE


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class TextTracker:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._states: dict[FrameType, _FrameState] = {}
        self._logging_frame: FrameType | None = None
        """The outermost frame of a logging library, which may do as it likes with a message."""
        self._stored_alteration = Alteration.NONE

    def create_text(self, symbol: str, alteration: Alteration = Alteration.NONE) -> str:
        """Return the text that stands for the digits of `symbol`."""
        if not self._trace.lessons.formats_symbols:
            self._trace.lessons.formats_symbols = True
            raise Retrace
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if is_model_file(frame.f_code.co_filename):
                state = self._states.get(frame, _FrameState())
                state.has_new_text = True
                state.running_alteration = max(state.running_alteration, alteration)
                break
        return f"{_MARKER}{symbol}>"

    def handle_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """Take an event of `sys.settrace`. Errors go to `trace.pending`, past the model's code."""
        if _get_package(frame).startswith("namedtuple_"):  # generated code, and not the model's
            return
        if event == "call" and not self._logging_frame and self._is_logging(frame):
            self._logging_frame = frame
            self._find_caller_state(frame).alteration = Alteration.NONE
        if self._logging_frame:
            if event == "return" and frame is self._logging_frame:
                self._logging_frame = None
            return
        state = self._states.setdefault(frame, _FrameState())
        if event == "call" and _holds_text([*frame.f_locals.values()]):
            self._find_caller_state(frame).unknown_callee = None  # its instructions are followed
        elif event == "opcode" and (entry := _index_instructions(frame.f_code).get(frame.f_lasti)):
            self._finish_instruction(state)
            self._restore_markers(state)
            self._simulate(frame, state, *entry)
            state.previous_opname = entry[0].opname
        elif event == "exception" and not state.previous_opname.startswith("FOR_ITER"):
            self._finish_instruction(state)
            state.stack.clear()
        elif event == "return":
            self._store_alteration(state)
            if state.previous_opname != "YIELD_VALUE":
                del self._states[frame]
            self._find_caller_state(frame).returned_values.append(argument)

    def _find_caller_state(self, frame: FrameType) -> _FrameState:
        callers = (caller for caller, _ in traceback.walk_stack(frame.f_back))
        return next(filter(None, map(self._states.get, callers)), _FrameState())

    def _is_logging(self, frame: FrameType) -> bool:
        """Whether `logging`, `print`, or a statement that passes text to a library, called it."""
        for caller, _ in traceback.walk_stack(frame.f_back):
            if _get_package(caller) in _LOGGING_MODULES:
                return True
            if state := self._states.get(caller):
                is_library = "-packages" in frame.f_code.co_filename
                is_foreign = is_library and _get_package(frame) != _get_package(caller)
                return state.is_discarding and (is_foreign or state.unknown_callee == "print")
        return False

    def _store_alteration(self, state: _FrameState) -> None:
        """Altered text looks like any other once it has left the stack, so all text is suspect."""
        self._stored_alteration = max(self._stored_alteration, state.alteration)

    def _get_alteration(self) -> Alteration:
        return max(
            [self._stored_alteration, *(state.alteration for state in self._states.values())]
        )

    def _restore_markers(self, state: _FrameState) -> None:
        """Mark the loaded strings that may hold the start of a truncated marker."""
        for index in range(-min(len(state.stack), 2), 0):
            value = state.stack[index]
            is_suspect = type(value) is str and _MARKER[0] in value and not _is_text(value)
            is_constant = index == -1 and state.previous_opname == "LOAD_CONST"
            if is_suspect and not is_constant and self._get_alteration() is Alteration.CHARACTERS:
                state.stack[index] = _MARKER

    def _reject(self) -> None:
        self._trace.pending = self._trace.pending or ExportError(
            f"the digits of a free size or of a value are read at "
            f"{current_place(self._trace.model)}. Fix the size, or test the number itself, as in "
            "`n % 10 == 7`"
        )

    def _compare(self, left: Any, right: Any) -> None:
        """Have the next trace decide whether a size equals each number on the other side."""
        lessons = self._trace.lessons
        for text, other in ((left, right), (right, left)):
            words = _list_strings(other) if _holds_text(text) else []
            if not all(map(_is_text, words)) and self._get_alteration():
                self._reject()
                return
            digits = (re.findall("[0-9]+", word) for word in words if not _is_text(word))
            if numbers := set(map(int, chain.from_iterable(digits))) - lessons.compared_numbers:
                lessons.compared_numbers |= numbers
                self._trace.pending = Retrace()

    def _look_up(self, table: Any, key: Any) -> None:
        if _holds_text(key) and issubclass(type(table), _TABLES):
            for member in list.copy(table) if isinstance(table, list) else table:
                self._compare(key, member)

    def _finish_instruction(self, state: _FrameState) -> None:
        """Complete the result of the previous instruction with what was seen while it ran."""
        opname, results = state.previous_opname, state.returned_values
        if state.unknown_callee and not state.is_discarding:
            self._reject()
        if results and opname.startswith(("CALL", "FOR_ITER", "LOAD_ATTR", "BINARY_OP")):
            state.has_new_text |= any(map(_holds_text, results))
            if state.stack and state.stack[-1] is None:
                state.stack[-1] = results[-1]
        if state.has_new_text and not _holds_text(state.stack[-1:]):
            state.stack[-1:] = [[_MARKER] if state.returns_collection else _MARKER]
        if state.running_alteration and _holds_text(state.stack[-1:]):
            state.alteration = max(state.alteration, state.running_alteration)
        state.running_alteration, state.returns_collection = Alteration.NONE, False
        state.has_new_text, state.is_discarding = False, False
        state.returned_values, state.unknown_callee = [], None

    def _simulate(
        self, frame: FrameType, state: _FrameState, step: dis.Instruction, next_opname: str
    ) -> None:
        opname, stack = step.opname, state.stack
        effect = dis.stack_effect(step.opcode, step.arg)
        if opname.startswith(_ITERATING_OPS) and stack and _is_text(stack[-1]):
            self._reject()
        if opname == "TO_BOOL" and state.alteration and stack and _is_text(stack[-1]):
            self._reject()
        if opname.startswith("STORE_"):
            self._store_alteration(state)
        if opname.startswith(_VARIABLE_LOADS):
            scope = ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            stack += [*map(scope.get, names), *[None] * (effect - len(names))]
        elif opname == "STORE_FAST_LOAD_FAST":
            stored_name, loaded_name = step.argval
            value = state.pop(1)[0]
            stack.append(value if stored_name == loaded_name else frame.f_locals.get(loaded_name))
        elif opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(step.argval)
        elif opname in ("COPY", "SWAP"):
            values = state.pop(step.argval)
            swapped = [values[-1], *values[1:-1], values[0]]
            stack += swapped if opname == "SWAP" else [*values, values[0]]
        elif opname == "LOAD_ATTR":
            owner = state.pop(1)[0]
            if _is_text(owner) and step.argval not in _FORMATTING_METHODS:
                self._reject()
            value = _read_attribute(owner, step.argval)
            is_method = effect and not issubclass(type(owner), ModuleType)
            stack += [_Attribute(owner, step.argval) if is_method else value, *[None] * effect]
        elif opname.startswith(_COLLECTING_OPS):
            has_text, outer = _holds_text(state.pop(-effect)), state.pop(step.argval)
            stack += [[_MARKER] if has_text else outer[0], *outer[1:]]
        elif opname.startswith(_OPS_WITHOUT_RESULT):
            # An exhausted FOR_ITER pushes nothing, and skips the END_FOR that would pop it.
            state.pop(-effect + (opname == "POP_ITER" and state.previous_opname == "FOR_ITER"))
        elif opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            callee, _, *arguments = state.pop(1 - effect)
            if opname == "CALL_FUNCTION_EX" and isinstance(arguments[0], tuple):
                arguments[:1] = arguments[0]
            stack.append(self._simulate_call(state, callee, arguments, next_opname))
        elif opname.startswith(("LOAD_", "PUSH_", "FOR_ITER")):
            stack += [None] * effect
            state.pop(-effect)
        else:
            operands = state.pop(max(1 - effect, 1))
            state.running_alteration = _classify_operator(step, operands)
            result = self._simulate_operator(step, operands)
            stack += [None if effect > 0 else result] * max(1 + effect, 1)

    def _simulate_operator(self, step: dis.Instruction, operands: list[Any]) -> Any:
        opname, first, last = step.opname, operands[0], operands[-1]
        if opname == "BINARY_SLICE" or (opname == "BINARY_OP" and step.argrepr == "[]"):
            if _is_text(first):
                self._reject()
            self._look_up(first, last)
            return _read_item(first, slice(None) if opname == "BINARY_SLICE" else last)
        if opname == "CONTAINS_OP":
            if _is_text(last) or (_is_text(first) and not issubclass(type(last), _TABLES)):
                self._reject()
            self._look_up(last, first)
        elif opname == "COMPARE_OP" and _holds_text(operands):
            texts = [[*filter(_is_text, _list_strings(operand))] for operand in operands]
            is_undecided = all(texts) and (texts[0] != texts[1] or _MARKER in texts[0])
            if step.argval not in ("==", "!=") or is_undecided:
                self._reject()
            self._compare(first, last)
        elif opname == "BUILD_MAP":
            pairs = zip(operands[::2], operands[1::2], strict=False)
            return {key if type(key) is str else object(): value for key, value in pairs}
        elif opname in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET"):
            return tuple(operands)
        elif opname.startswith(("BINARY_OP", "FORMAT_", "CONVERT_VALUE", "BUILD_STRING")):
            is_sequence = issubclass(type(first), _SEQUENCES)
            return ([_MARKER] if is_sequence else _MARKER) if _holds_text(operands) else None
        elif opname.startswith("CALL_INTRINSIC"):
            return first
        return None

    def _simulate_call(
        self, state: _FrameState, callee: Any, arguments: list[Any], next_opname: str
    ) -> Any:
        owner, name = callee if type(callee) is _Attribute else (None, _get_name(callee))
        if type(callee) is BuiltinMethodType and issubclass(type(callee.__self__), str):
            owner = callee.__self__
        state.running_alteration = _classify_call(owner, name, arguments)
        state.returns_collection = name in ("list", "tuple")
        if name == "print":
            state.alteration = Alteration.NONE
        if name in _LOOKUP_CALLS and arguments:
            self._look_up(owner, arguments[0])
        if name in _FORMATTING_CALLS and _holds_text([owner, arguments]):
            return _MARKER
        if name in _LOOKUP_CALLS and arguments and isinstance(owner, Mapping):
            return _read_item(owner, arguments[0]) if _holds_text(owner) else None
        if not _holds_text(arguments) or name in _FORWARDING_CALLS:
            return None
        if name in _COLLECTION_CALLS and not any(map(_is_text, arguments)):
            return None if name == "len" else [_MARKER]
        if not (isinstance(callee, type) and issubclass(callee, BaseException)):
            state.unknown_callee = name
            state.is_discarding = next_opname in ("POP_TOP", "RAISE_VARARGS")
        return None


def _get_name(callee: Any) -> str:
    is_named = callable(callee) and not isinstance(callee, nn.Module)
    return str(getattr(callee, "__name__", "?")) if is_named else "?"
