"""A joined computation as an ONNX graph with If and Loop nodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from truecast.errors import ExportError
from truecast.targets.onnx.editing import is_stable_sort
from truecast.targets.onnx.join import Joined, entry_of
from truecast.targets.onnx.terms import Ref, Term, captured_by

_BOOL = ir.TensorType(ir.DataType.BOOL)
_INT64 = ir.TensorType(ir.DataType.INT64)
_ESCAPES = (
    "a value made in a Python loop is used after it in a way that a file cannot follow\n"
    "To fix it: collect the values with torch.stack or torch.cat first, and work on the result."
)


@dataclass
class _Scope:
    parent: _Scope | None
    certain: set[Term]
    """What is computed whenever this graph runs, whichever way its branches go."""
    nodes: list[ir.Node] = field(default_factory=list)
    values: dict[Any, Sequence[ir.Value]] = field(default_factory=dict)

    def chain(self) -> list[_Scope]:
        return [*(self.parent.chain() if self.parent else []), self]

    def add(self, op: str, *inputs: ir.Value | None, width: int = 1, **attributes: Any) -> ir.Node:
        self.nodes.append(ir.node(op, inputs, attributes, num_outputs=width))
        return self.nodes[-1]

    def value(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.add(op, *inputs, **attributes).outputs[0]


def _typed(value: ir.Value, kind: Any, shape: Sequence[int | None] | None) -> ir.Value:
    value.type, value.shape = kind, None if shape is None else ir.Shape(shape)
    return value


class Emitter:
    """Each term goes into the outermost graph that is certain to need it."""

    def __init__(self, joined: Joined, inputs: Sequence[ir.Value]) -> None:
        self._joined = joined
        self._table = joined.loops
        self._inputs = inputs
        self._tensors: dict[Term, ir.Value] = {}
        self._used: dict[Any, Term] = {}
        self._loops_of = cache(self._find_loops_of)
        self._needs = cache(self._find_needs)
        self._mark_used(joined.outputs, set())

    def graph(self, opset_imports: dict[str, int]) -> ir.Graph:
        try:
            scope = _Scope(None, self._certain(self._joined.outputs))
        except RecursionError:  # an iteration would need the result of its own loop
            raise ExportError(_ESCAPES) from None
        outputs = self._results(self._joined.outputs, scope)
        return ir.Graph(
            self._inputs,
            outputs,
            nodes=scope.nodes,
            initializers=list(self._tensors.values()),
            opset_imports=opset_imports,
            name="main_graph",
        )

    def _mark_used(self, refs: Iterable[Ref | None], seen: set[Term]) -> None:
        """Most of what a loop carries is never read, and is left out."""
        for term in (ref.term for ref in refs if ref):
            if term in seen:
                continue
            seen.add(term)
            self._mark_used(term.inputs, seen)
            if term.op in ("exit", "carry"):
                loop, role, key = entry_of(term)
                self._used.setdefault((loop, "next" if role == "carry" else role, key), term)
                self._mark_used([*self._before(loop), *self._each_turn(loop)], seen)

    def _entries(self, loop: str, *roles: str) -> list[tuple[str, str, str]]:
        return [key for role in roles for key in self._used if key[:2] == (loop, role)]

    def _before(self, loop: str) -> list[Ref]:
        initial = [self._table[loop, "initial", key] for *_, key in self._entries(loop, "next")]
        empty = [self._table[loop, "empty", key] for *_, key in self._entries(loop, "concat")]
        return [self._table[loop, "trips", ""], *initial, *empty]

    def _each_turn(self, loop: str) -> list[Ref]:
        entries = self._entries(loop, "next", "concat", "last", "stack")
        if not all(key in self._table for key in entries):
            raise ExportError(_ESCAPES)
        return [self._table[key] for key in ((loop, "go_on", ""), *entries)]

    def _find_loops_of(self, term: Term) -> frozenset[str]:
        """The loops from whose iterations it takes its value."""
        if term.op in ("index", "carry"):
            return frozenset([_loop(term)])
        if term.op == "exit":
            refs: Iterable[Ref | None] = [*self._before(_loop(term)), *self._each_turn(_loop(term))]
        else:
            refs = term.inputs
        loops = frozenset().union(*[self._loops_of(ref.term) for ref in refs if ref])
        return loops - {_loop(term)} if term.op == "exit" else loops

    def _find_needs(self, term: Term) -> list[Term]:
        if term.op == "choice":
            predicate, if_true, if_false = _sides(term)
            return [predicate.term, *self._certain(if_true) & self._certain(if_false)]
        if term.op == "exit":
            loop = _loop(term)
            inside = self._certain(self._each_turn(loop))
            invariant = (each for each in inside if loop not in self._loops_of(each))
            return [*(ref.term for ref in self._before(loop)), *invariant]
        return [ref.term for ref in term.inputs if ref]

    def _certain(self, refs: Iterable[Ref]) -> set[Term]:
        found: set[Term] = set()
        pending = [ref.term for ref in refs]
        while pending:
            if (term := pending.pop()) not in found:
                found.add(term)
                pending += self._needs(term)
        return found

    def _results(self, refs: Sequence[Ref], scope: _Scope) -> list[ir.Value]:
        values = (scope.value("Identity", self._emit(ref, scope)) for ref in refs)
        return [_typed(value, ref.type, ref.shape) for value, ref in zip(values, refs, strict=True)]

    def _emit(self, ref: Ref, scope: _Scope) -> ir.Value:
        term = ref.term
        if term.op == "input":
            return self._inputs[term.key]  # type: ignore[call-overload, no-any-return]
        if term.op == "tensor":
            if term not in self._tensors:
                value = ir.Value(name=f"weight_{len(self._tensors)}", const_value=term.source)
                self._tensors[term] = _typed(value, ref.type, ref.shape)
            return self._tensors[term]
        key = term.key if term.op in ("index", "carry", "exit") else term
        for each in scope.chain():
            if key in each.values:
                return each.values[key][ref.output]
        home = next((each for each in scope.chain() if term in each.certain), scope)
        if term.op in ("index", "carry"):
            raise ExportError(_ESCAPES)
        if term.op == "exit":
            self._emit_loop(_loop(term), home)
        else:
            node = (
                self._emit_choice(term, home)
                if term.op == "choice"
                else self._emit_node(term, home)
            )
            home.values[key] = list(map(_typed, node.outputs, term.types, term.shapes, strict=True))
        return home.values[key][ref.output]

    def _emit_node(self, term: Term, scope: _Scope) -> ir.Node:
        inputs = [self._emit(ref, scope) if ref else None for ref in term.inputs]
        source: ir.Node | None = term.source
        if source is None:
            return scope.add(term.op, *inputs, **term.attributes)
        count = len(source.inputs)
        outside = dict(zip(captured_by(source), inputs[count:], strict=True))
        attributes = [_rebound(each, outside) for each in source.attributes.values()]
        node = ir.Node(
            source.domain, term.op, inputs[:count], attributes, num_outputs=len(term.types)
        )
        node.version = source.version
        node.name = source.name if is_stable_sort(source) else None
        node.metadata_props.update(source.metadata_props)
        node.meta.update(source.meta)
        scope.nodes.append(node)
        return node

    def _emit_choice(self, term: Term, scope: _Scope) -> ir.Node:
        predicate, *sides = _sides(term)
        condition = self._emit(predicate, scope)
        graphs = []
        for refs in sides:
            inner = _Scope(scope, self._certain(refs))
            outputs = self._results(refs, inner)
            graphs.append(ir.Graph([], outputs, nodes=inner.nodes, name="branch"))
        width = len(term.types)
        node = scope.add("If", condition, width=width, then_branch=graphs[0], else_branch=graphs[1])
        node.name = str(term.key) or None
        return node

    def _emit_loop(self, loop: str, scope: _Scope) -> None:
        carried, ragged = self._entries(loop, "next"), self._entries(loop, "concat")
        last, stacked = self._entries(loop, "last"), self._entries(loop, "stack")
        trips, *initial = (self._emit(ref, scope) for ref in self._before(loop))
        initial[len(carried) :] = [
            scope.value("SequenceConstruct", v) for v in initial[len(carried) :]
        ]
        for like in (Ref(self._used[key]) for key in last):  # replaced in the first iteration
            assert like.type and like.type.dtype
            zeros = np.zeros([dim or 1 for dim in like.shape or ()], like.type.dtype.numpy())
            initial.append(scope.value("Constant", value=ir.tensor(zeros)))

        state = []
        for key in (*carried, *ragged, *last):
            like = Ref(self._used[key])
            assert like.type is not None
            kind, shape = (
                (ir.SequenceType(like.type), None) if key in ragged else (like.type, like.shape)
            )
            state.append(_typed(ir.Value(), kind, shape))
        index, going = _typed(ir.Value(), _INT64, []), _typed(ir.Value(), _BOOL, [])
        body = _Scope(scope, self._certain(self._each_turn(loop)))
        body.values[loop, "index", ""] = [index]
        body.values.update(
            ((loop, "carry", k[2]), [v]) for k, v in zip(carried, state, strict=False)
        )
        go_on, *results = self._results(self._each_turn(loop), body)
        for k in range(len(carried), len(carried) + len(ragged)):
            results[k] = _typed(
                body.value("SequenceInsert", state[k], results[k]), state[k].type, None
            )
        graph = ir.Graph([index, going, *state], [go_on, *results], nodes=body.nodes, name="body")

        always = scope.value("Constant", value=ir.tensor(np.array(True)))
        node = scope.add("Loop", trips, always, *initial, width=len(results), body=graph)
        for key, value in zip((*carried, *ragged, *last, *stacked), node.outputs, strict=True):
            like = Ref(self._used[key])
            whole = scope.value("ConcatFromSequence", value, axis=0) if key in ragged else value
            scope.values[key] = [_typed(whole, like.type, like.shape)]


def _loop(term: Term) -> str:
    return entry_of(term)[0]


def _sides(choice: Term) -> tuple[Ref, list[Ref], list[Ref]]:
    predicate, *refs = filter(None, choice.inputs)
    return predicate, refs[: len(refs) // 2], refs[len(refs) // 2 :]


def _rebound(attribute: ir.Attr, outside: dict[ir.Value, ir.Value | None]) -> ir.Attr:
    if attribute.type != ir.AttributeType.GRAPH:
        return attribute
    graph = attribute.as_graph().clone(allow_outer_scope_values=True)
    for node in graph.all_nodes():
        for position, value in enumerate(node.inputs):
            if value in outside:
                node.replace_input_with(position, outside[value])
    return ir.AttrGraph(attribute.name, graph)
