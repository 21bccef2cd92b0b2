"""What the model's source says about a condition. Without the source, it says nothing."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from truecast.capture.frames import Place


@lru_cache(maxsize=32)
def _parsed(source: str) -> list[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:  # a notebook's cell may hold more than Python
        return []


def _source(filename: str) -> str:
    return "".join(linecache.getlines(filename))


def _nodes(filename: str) -> list[ast.stmt]:
    return _parsed(_source(filename))


def _spans(node: ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def is_assertion(place: Place | None) -> bool:
    """Whether the condition there is that of an `assert`, or of an `if` that only raises."""
    if place is None:
        return False
    return any(
        _spans(node.test, place.line)
        for node in _nodes(place.filename)
        if isinstance(node, ast.Assert)
        or (isinstance(node, ast.If) and not node.orelse and isinstance(node.body[0], ast.Raise))
    )


def _catches(node: ast.stmt) -> bool:
    if isinstance(node, ast.With):
        return any("suppress(" in ast.unparse(each) for each in node.items)
    handlers = node.handlers if isinstance(node, ast.Try | ast.TryStar) else []
    return not all(isinstance(each.body[-1], ast.Raise) for each in handlers)


@lru_cache(maxsize=32)
def _caught_lines(source: str) -> set[int]:
    blocks: list[Any] = [node for node in _parsed(source) if _catches(node)]
    return {line for each in blocks for line in range(each.lineno, each.body[-1].end_lineno + 1)}


def goes_on_after_errors(frames: Iterable[FrameType]) -> bool:
    """Whether one of them is in a block that may catch an error without raising another."""
    return any(each.f_lineno in _caught_lines(_source(each.f_code.co_filename)) for each in frames)


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    for node in _nodes(code.co_filename):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if first == code.co_firstlineno:
                return node
    return None


def own_nodes(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """All nodes but those of inner loops and functions."""
    pending: list[ast.AST] = list(statements)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, ast.For | ast.While | ast.FunctionDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)


def _is_over_range(loop: ast.For) -> bool:
    return isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "range"


def loop_stopped_at(frame: FrameType) -> int | None:
    """The line of the loop whose end the condition that this frame is testing may decide."""
    definition = definition_of(frame.f_code)
    for loop in ast.walk(definition) if definition else ():
        if isinstance(loop, ast.While) or (isinstance(loop, ast.For) and _is_over_range(loop)):
            tests = [loop.test] if isinstance(loop, ast.While) else []
            tests += [
                node.test
                for node in own_nodes(loop.body)
                if isinstance(node, ast.If)
                and any(isinstance(each, ast.Break | ast.Return) for each in own_nodes([node]))
            ]
            if any(_spans(test, frame.f_lineno) for test in tests):
                return loop.lineno
    return None


def choice_at(frame: FrameType) -> int | None:
    """The line of the `if` that this frame is testing, if both its sides fall through."""
    definition = definition_of(frame.f_code)
    leaving = ast.Return | ast.Break | ast.Continue | ast.Raise | ast.Yield
    for node in ast.walk(definition) if definition else ():
        if isinstance(node, ast.If) and _spans(node.test, frame.f_lineno):
            return (
                None if any(isinstance(each, leaving) for each in ast.walk(node)) else node.lineno
            )
    return None
