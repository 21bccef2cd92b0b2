"""Questions that Python does not put to a symbol, and so would silently answer wrongly.

A symbolic size is no `int`, and a symbolic truth is neither `True` nor `False`.
"""

import dis
from collections import defaultdict
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from truecast.capture.bytecode import constants, operands
from truecast.capture.forms import watch_for_tests
from truecast.capture.frames import is_model_file, model_frames
from truecast.capture.lessons import Retrace
from truecast.capture.rewrites.sizes import is_free
from truecast.capture.trace import Trace

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.Size, tuple)
_TYPE_TESTS = {"isinstance", "type"}
_NUMBER_TYPES = {"int", "float", "Number", "Real", "Integral"}
_SOURCES_OF_SYMBOLS = {"shape", "size", "numel", "item"}


class _Questions(NamedTuple):
    """Those that a function asks."""

    of_types: bool
    of_new_symbols: set[int | None]
    """The lines that ask the type of a tensor, or of a size or value that they read."""
    of_truths: set[int | None]
    """The lines with `is True` and the like."""


def _asks_for_a_number(steps: list[dis.Instruction]) -> bool:
    names = set(operands(steps, "LOAD_GLOBAL"))
    types = names | (set(operands(steps, "LOAD_ATTR")) - {"int", "float"})  # tensors' methods
    return bool(names & _TYPE_TESTS and types & _NUMBER_TYPES)


@cache
def _questions_in(code: CodeType) -> _Questions:
    every = list(dis.get_instructions(code))
    found = _Questions(_asks_for_a_number(every), set(), set())
    lines = defaultdict(list)
    for step in every:
        lines[step.line_number].append(step)
    for line, steps in lines.items():
        if _asks_for_a_number(steps) and _SOURCES_OF_SYMBOLS & set(operands(steps, "LOAD_ATTR")):
            found.of_new_symbols.add(line)
        if {"type", "Tensor"} <= set(operands(steps, "LOAD_GLOBAL", "LOAD_ATTR")):
            found.of_new_symbols.add(line)
        if operands(steps, "IS_OP") and any(isinstance(each, bool) for each in constants(steps)):
            found.of_truths.add(line)
    return found


def settled(trace: Trace, value: Any, asker: FrameType) -> Any:
    """A truth that the model has just asked for, decided if `is True` may be its next step."""
    if not (isinstance(value, torch.SymBool) and is_model_file(asker.f_code.co_filename)):
        return value
    if _questions_in(asker.f_code).of_truths or any(
        frame.f_lineno in _questions_in(frame.f_code).of_truths for frame in model_frames()
    ):
        return trace.decide_on(value)
    return value


def _settle_variables(trace: Trace, frame: FrameType) -> None:
    for variables in (frame.f_locals, getattr(frame.f_locals.get("self"), "__dict__", {})):
        for name, value in list(variables.items()):
            if isinstance(value, torch.SymBool):
                variables[name] = trace.decide_on(value)


def watch(trace: Trace, frame: FrameType) -> None:
    """Called before each line of the model."""
    watch_for_tests(trace.lessons, frame)
    questions = _questions_in(frame.f_code)
    if questions.of_types or questions.of_new_symbols:
        is_exposed = frame.f_lineno in questions.of_new_symbols or is_free(
            [value for value in frame.f_locals.values() if type(value) in _NUMBERS]
        )
        if is_exposed and trace.lessons.shadow([frame]):
            trace.pending = Retrace()
    if questions.of_truths:
        try:
            _settle_variables(trace, frame)
        except Retrace as lesson:
            trace.pending = lesson
