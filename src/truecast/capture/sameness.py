"""Whether a condition on sizes changed anything, as `length > 1 and is_causal` may not."""

from collections.abc import Iterator, Sequence
from itertools import count, zip_longest

import torch
from torch.fx import Node
from torch.utils._pytree import tree_flatten

from truecast.capture.conditions import SizeExpression
from truecast.capture.program import Path
from truecast.spec import Sizes


def _as_size(node: Node, path: Path) -> SizeExpression | int | None:
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt | torch.SymBool):
        expression = value.node.expr
        return int(expression) if expression.is_Integer else path.in_axes(expression)
    return value if isinstance(value, int) and node.op == "call_function" else None


def _parts(path: Path) -> Iterator[object]:
    """Each step's operator and arguments, with a size as its formula and a tensor as its number."""
    numbers: dict[Node, object] = {}
    steps = count()
    for node in path.program.graph.nodes:
        if (size := _as_size(node, path)) is not None:
            numbers[node] = size
        elif node.target is not torch.ops.aten._assert_scalar.default:
            numbers[node] = f"step {next(steps)}"
            arguments, structure = tree_flatten((node.args, node.kwargs))
            yield from (node.op, node.target, structure)
            yield from (numbers[each] if isinstance(each, Node) else each for each in arguments)


def _have_same_constants(a: Path, b: Path) -> bool:
    own, others = a.program.constants, b.program.constants
    return own.keys() == others.keys() and all(
        isinstance(x, torch.Tensor)
        and isinstance(y, torch.Tensor)
        and x.dtype == y.dtype
        and torch.equal(x, y)
        for x, y in ((own[name], others[name]) for name in own)
    )


def serves_for(path: Path, other: Path, sizes: Sequence[Sizes]) -> bool:
    """Whether it takes the other's very steps at all of these sizes."""
    for each in (path, other):
        if each.has_markers or each.plugin_calls or each.program.graph.find_nodes(op="get_attr"):
            return False
    formulas = set()
    for pair in zip_longest(_parts(path), _parts(other), fillvalue=object()):
        if all(isinstance(each, SizeExpression) or type(each) is int for each in pair):
            formulas.add(pair)
        elif type(pair[0]) is not type(pair[1]) or pair[0] != pair[1]:
            return False
    return _have_same_constants(path, other) and all(
        len({each.at(at) if isinstance(each, SizeExpression) else each for each in pair}) == 1
        for pair in formulas
        if pair[0] != pair[1]
        for at in sizes
    )
