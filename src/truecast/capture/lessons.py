"""What one attempt at a trace learns for the next."""

from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from truecast.capture.conditions import SizeExpression
from truecast.capture.frames import Line
from truecast.spec import Repair

Slot = tuple[Any, ...]
"""The way to a value from a frame: a variable's name, then keys and indexes."""


Template = tuple[torch.dtype, tuple[SizeExpression | int, ...]]
"""A tensor's type and shape, in terms that hold from one trace to the next."""


class Retrace(BaseException):
    """A lesson was learned. Not an `Exception`, so that the model's own handlers let it pass."""


@dataclass
class LoopLesson:
    carried: dict[Slot, frozenset[int]] = field(default_factory=dict)
    """What passes from one iteration to the next, with the axes whose size changes."""
    written: set[Slot] = field(default_factory=set)
    """The carried tensors that are changed in place."""
    collected: dict[Slot, tuple[int, Template | None]] = field(default_factory=dict)
    """The lists that grow, with how many items an iteration adds, and what they are like."""
    is_irregular: bool = False
    """Not every iteration adds as many."""
    peeled: bool = False
    """The first iteration is unlike the others, so it is traced apart."""
    breaks: bool = False
    may_be_short: bool = False
    """Some traced sizes leave it no iteration to trace."""


@dataclass
class Lessons:
    loops: dict[tuple[CodeType, int], LoopLesson] = field(
        default_factory=lambda: defaultdict(LoopLesson)
    )
    shadowed: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    """Functions that need symbolic builtins, with their globals."""
    rewritten: dict[CodeType, set[int]] = field(default_factory=dict)
    """Functions to recompile, with the lines of the statements to change."""
    functions: dict[CodeType, list[FunctionType]] = field(default_factory=dict)
    """Those that have each such code, which take a scan of the whole heap to find."""
    left_as_written: set[Line] = field(default_factory=set)
    """Such statements that could not be traced in their changed form."""
    tests_tensors: bool = False
    """So the eager model is watched first, to learn which way it goes."""
    formats_symbols: bool = False
    """So its instructions are followed, to see what it does with the text."""
    compared_numbers: set[int] = field(default_factory=set)
    """The numbers in the strings that such text is compared with."""
    differentiates: bool = False
    by_row: bool = False
    """The whole model is traced at batch 1, inside a loop over the batch."""
    has_export_form: bool = False
    """The model has asked whether it is being compiled or exported."""
    takes_export_form: bool = False
    knows_of_trace: bool = False
    """So the eager model may make tests that no trace sees."""
    repairs: list[Repair] = field(default_factory=list)

    def shadow(self, frames: list[FrameType]) -> bool:
        """Whether that is news."""
        new = {
            frame.f_code: frame.f_globals for frame in frames if frame.f_code not in self.shadowed
        }
        self.shadowed |= new
        return bool(new)
