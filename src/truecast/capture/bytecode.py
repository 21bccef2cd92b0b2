"""What the instructions of the model's functions say, where Python gives no hook."""

import dis
from collections.abc import Iterable
from types import CodeType
from typing import Any

Steps = Iterable[dis.Instruction]
CONDITIONAL_JUMPS = {code for name, code in dis.opmap.items() if "JUMP" in name and "_IF_" in name}


def operands(steps: Steps, *opnames: str) -> list[Any]:
    return [step.argval for step in steps if step.opname in opnames]


def constants(steps: Steps) -> list[Any]:
    return operands(steps, "LOAD_CONST", "LOAD_SMALL_INT")


def _start(step: dis.Instruction) -> tuple[int, int]:
    where = step.positions or dis.Positions()
    return where.lineno or 0, where.col_offset or 0


def expression_at(code: CodeType, offset: int) -> list[dis.Instruction]:
    """Its instructions, from the one at this offset backwards."""
    before = [each for each in dis.get_instructions(code) if each.offset <= offset]
    steps = [before.pop()]
    start = _start(steps[0])
    for step in reversed(before):
        if steps[-1].opname == "LOAD_ATTR":  # a method's call is placed on the line of its name
            start = min(start, _start(step))
        is_outside = _start(step) < start
        if not is_outside or isinstance(step.argval, tuple):  # a pair of loads is placed as one
            steps.append(step)
        if is_outside:
            break
    return steps


def may_test_input(code: CodeType, jump: int) -> bool:
    """It does not if it asks about None, or about nothing but globals."""
    steps = expression_at(code, jump)
    reads_variables = any(step.opcode in (*dis.haslocal, *dis.hasfree) for step in steps)
    return reads_variables and "NONE" not in steps[0].opname
