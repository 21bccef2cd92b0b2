"""Loops that stop on a value, and choices, recompiled as `for` loops over iterators of ours.

Only a copy of the function's code changes, and only while it is traced.
"""

import ast
import gc
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from types import CodeType, FunctionType

from truecast.capture.markers import SIDE
from truecast.capture.syntax import definition_of, own_nodes

RANGE = "__truecast_range__"
SIDES = "__truecast_sides__"
UNBOUNDED = 2**62


class _Rewriter(ast.NodeTransformer):
    def __init__(self, lines: Collection[int]) -> None:
        self._lines = lines

    def visit_For(self, loop: ast.For) -> ast.AST:
        self.generic_visit(loop)
        if loop.lineno in self._lines and isinstance(loop.iter, ast.Call):
            loop.iter.func = ast.Name(RANGE, ast.Load())
        return loop

    def visit_If(self, choice: ast.If) -> ast.AST:
        self.generic_visit(choice)
        if choice.lineno not in self._lines:
            return choice
        test, bodies = choice.test, (choice.body, choice.orelse or [ast.Pass()])
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, bodies = test.operand, bodies[::-1]
        both = ast.Call(ast.Name(SIDES, ast.Load()), [test], [])
        one = ast.If(ast.Name(SIDE, ast.Load()), *bodies)
        return ast.copy_location(ast.For(ast.Name(SIDE, ast.Store()), both, [one], []), choice)

    def visit_While(self, loop: ast.While) -> ast.AST:
        """The test moves to the end of the body, unless a `continue` would skip it there."""
        self.generic_visit(loop)
        has_continue = any(isinstance(each, ast.Continue) for each in own_nodes(loop.body))
        if loop.lineno not in self._lines or loop.orelse:
            return loop
        stop = ast.copy_location(ast.If(loop.test, [ast.Pass()], [ast.Break()]), loop.test)
        forever = ast.Call(ast.Name(RANGE, ast.Load()), [ast.Constant(UNBOUNDED)], [])
        body = [stop, *loop.body] if has_continue else [*loop.body, stop]
        repeat = ast.For(ast.Name("__truecast_step__", ast.Store()), forever, body, [])
        ast.copy_location(repeat, loop)
        return repeat if has_continue else ast.copy_location(ast.If(loop.test, [repeat], []), loop)


@cache
def recompiled(code: CodeType, lines: frozenset[int]) -> CodeType:
    definition = deepcopy(definition_of(code))
    assert definition is not None
    definition = _Rewriter(lines).visit(definition)
    definition.type_params = []  # they would wrap the code in a scope of their own
    # The outer function gives the new code the same closure as the old, and the class the same
    # private names, whose mangling ignores the underscores that keep it from hiding the real one.
    owners = re.findall(r"(\w+)\.(?!<)", code.co_qualname)
    owner = "____" + "".join(owners[-1:])
    module = ast.parse(f"def outer({', '.join(code.co_freevars)}):\n class {owner}: pass")
    module.body[0].body[0].body = [definition]  # type: ignore[attr-defined]
    found = compile(ast.fix_missing_locations(module), code.co_filename, "exec")
    for name in ("outer", owner, code.co_name):
        found = next(c for c in found.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return found


def functions_of(code: CodeType) -> list[FunctionType]:
    return [each for each in gc.get_referrers(code) if isinstance(each, FunctionType)]


@contextmanager
def swapped(functions: list[FunctionType], code: CodeType, replacement: CodeType) -> Iterator[None]:
    try:
        for function in functions:
            function.__code__ = replacement
        yield
    finally:
        for function in functions:
            function.__code__ = code
