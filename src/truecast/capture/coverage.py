"""Which lines of the model run, and which way its conditions go."""

import dis
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import Tensor

from truecast.capture.bytecode import CONDITIONAL_JUMPS, constants
from truecast.capture.frames import Line, is_model_file, line_of, model_frames

_BRANCHES = (sys.monitoring.events.BRANCH_LEFT, sys.monitoring.events.BRANCH_RIGHT)
_TOOL_IDS = (4, 3, 5, 2, 1, 0)  # those that Python keeps for no kind of tool come first


class Turn(NamedTuple):
    """The way that a test went."""

    line: Line
    offset: int
    way: int
    """For a jump, the offset that ran next; for `bool(tensor)`, its answer."""
    is_of_tensor: bool = False


@contextmanager
def recording_lines(
    on_line: Callable[[FrameType], None] | None = None,
    on_event: Callable[[FrameType, str, Any], None] | None = None,
) -> Iterator[set[Line]]:
    """`on_event` gets every `sys.settrace` event in the model's code, "opcode" included."""
    lines: set[Line] = set()

    def record(frame: FrameType, event: str, argument: Any) -> Any:
        if not is_model_file(frame.f_code.co_filename):
            return None
        if on_event:
            frame.f_trace, frame.f_trace_opcodes = record, True
            on_event(frame, event, argument)
        if event == "line":
            lines.add(line_of(frame))
            if on_line:
                on_line(frame)
        return record

    previous = sys.gettrace()
    sys.settrace(record)
    try:
        yield lines
    finally:
        sys.settrace(previous)


def numbers_in_code(run: Callable[[], object]) -> list[int]:
    """The whole numbers above 1 that are written in those functions of the model which run."""
    functions: set[CodeType] = set()
    with recording_lines(lambda frame: functions.add(frame.f_code)):
        run()
    written = (each for code in functions for each in constants(dis.get_instructions(code)))
    members = (each if isinstance(each, tuple | frozenset) else (each,) for each in written)
    return sorted({n for each in members for n in each if type(n) is int and n > 1})


@contextmanager
def watching_jumps(on_jump: Callable[[CodeType, Turn], None]) -> Iterator[None]:
    """The conditional ones in the model's code."""

    def on_branch(code: CodeType, offset: int, destination: int) -> object:
        if not (is_model_file(code.co_filename) and code.co_code[offset] in CONDITIONAL_JUMPS):
            return sys.monitoring.DISABLE
        on_jump(code, Turn(line_of(sys._getframe(1)), offset, destination))
        return None

    tool = next(each for each in _TOOL_IDS if sys.monitoring.get_tool(each) is None)
    sys.monitoring.use_tool_id(tool, "truecast")
    try:
        for event in _BRANCHES:
            sys.monitoring.register_callback(tool, event, on_branch)
        sys.monitoring.set_events(tool, sum(_BRANCHES))
        yield
    finally:
        sys.monitoring.free_tool_id(tool)


@contextmanager
def recording_turns(lines: Collection[Line]) -> Iterator[set[Turn]]:
    turns: set[Turn] = set()

    def on_jump(_: CodeType, turn: Turn) -> None:
        if turn.line in lines:
            turns.add(turn)

    def on_truth(frame: FrameType, truth: bool) -> bool:
        if line_of(frame) in lines:
            turns.add(Turn(line_of(frame), frame.f_lasti, truth, is_of_tensor=True))
        return truth

    with watching_jumps(on_jump), answering_truths(on_truth):
        yield turns


def _tests(line: Line, turns: Collection[Turn]) -> dict[tuple[int, bool], bool]:
    """Whether each went both ways, by its offset and by whether it is of a tensor."""
    ways = Counter((each.offset, each.is_of_tensor) for each in set(turns) if each.line == line)
    return {test: count > 1 for test, count in ways.items()}


def may_be_one_sided(line: Line, turns: Collection[Turn]) -> bool:
    """It is not if the tests that went one way only are those of the model's settings."""
    tests = _tests(line, turns)
    return not (tests and all(tests.values()))


def is_one_sided(line: Line, turns: Collection[Turn]) -> bool:
    tests = _tests(line, turns)
    of_tensors = [went_both for (_, is_of_tensor), went_both in tests.items() if is_of_tensor]
    return bool(tests) and not (all(of_tensors) and any(tests.values()))


def answering_truths(answer: Callable[[FrameType, bool], bool]) -> AbstractContextManager[object]:
    """`answer` gets the model's frame and a tensor's truth, and gives that of `bool(tensor)`."""
    original = Tensor.__bool__

    def truth_of(tensor: Tensor) -> bool:
        frames = model_frames()
        return answer(frames[0], original(tensor)) if frames else original(tensor)

    return patch.object(Tensor, "__bool__", truth_of)


@contextmanager
def recording_truths() -> Iterator[dict[Line, list[bool]]]:
    """What `bool(tensor)` gave at each line, in order."""
    truths: dict[Line, list[bool]] = defaultdict(list)

    def record(frame: FrameType, truth: bool) -> bool:
        truths[line_of(frame)].append(truth)
        return truth

    with answering_truths(record):
        yield truths
