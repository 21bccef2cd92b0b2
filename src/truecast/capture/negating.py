"""The eager model with the conditions on one line negated, so that it takes their other side."""

import dis
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import CodeType, FrameType, FunctionType

from truecast.capture.coverage import answering_truths, recording_lines, recording_truths
from truecast.capture.frames import Line, line_of
from truecast.capture.recompiling import functions_of, swapped

Negation = Callable[[], AbstractContextManager[object]]
_OPPOSITES = {
    code: dis.opmap[name.replace(truth, opposite)]
    for name, code in dis.opmap.items()
    for truth, opposite in (("_IF_TRUE", "_IF_FALSE"), ("_IF_FALSE", "_IF_TRUE"))
    if truth in name and code < 256 and not name.startswith("INSTRUMENTED")
}


def _negated_tensors(line: Line) -> Negation:
    return partial(answering_truths, lambda frame, truth: truth != (line_of(frame) == line))


def _negated_jumps(
    functions: list[FunctionType], code: CodeType, offsets: Sequence[int]
) -> Negation:
    instructions = bytearray(code.co_code)
    for offset in offsets:
        instructions[offset] = _OPPOSITES[instructions[offset]]
    return partial(swapped, functions, code, code.replace(co_code=bytes(instructions)))


def negations(line: Line, run: Callable[[], object]) -> list[Negation]:
    """The likeliest first. Which of a line's tests depend on the input is not known for sure."""
    codes: set[CodeType] = set()

    def note(frame: FrameType) -> None:
        if line_of(frame) == line:
            codes.add(frame.f_code)

    with recording_lines(note), recording_truths() as truths:
        run()
    found = [_negated_tensors(line)] if line in truths else []
    for code in codes:
        jumps = [
            each.offset
            for each in dis.get_instructions(code)
            if each.opcode in _OPPOSITES and each.positions and each.positions.lineno == line[1]
        ]
        groups = dict.fromkeys([tuple(jumps), *((each,) for each in jumps)])
        functions = functions_of(code) if jumps else []
        found += [_negated_jumps(functions, code, group) for group in groups if group]
    return found


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """A loop whose test is negated may never end."""
    end = time.monotonic() + seconds

    def check(_: FrameType) -> None:
        if time.monotonic() > end:
            raise TimeoutError("it does not end")

    with recording_lines(check):
        yield
