"""The paths of a capture as one computation, sharing what comes before and after each branch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18
from torch.onnx._internal.exporter import _core

from truecast.capture import markers
from truecast.capture.program import Branch, Path
from truecast.spec import Axis, InputSpec
from truecast.targets.onnx.conditions import lower_condition
from truecast.targets.onnx.terms import Pool, Ref, Term, captured_by, common_shape

op: Any = opset18
_DOMAIN = "truecast"
_SOURCE_LINE = "pkg.torch.onnx.stack_trace"

LoopTable = dict[tuple[str, str, str], Ref]
"""By loop, role and key. The roles are trips, go_on, initial, next, last, stack, concat, empty."""


def _marker_node(name: str) -> Callable[..., ir.Value]:
    def translation(*args: Any) -> ir.Value:
        flat = [each for arg in args for each in (arg if isinstance(arg, list) else [arg])]
        inputs = [each for each in flat if isinstance(each, ir.Value)]
        key = next((each for each in flat if isinstance(each, str)), "")
        node = ir.node(name, inputs, {"key": key}, domain=_DOMAIN)
        assert _core.current_tracer is not None
        _core.current_tracer.nodes.append(node)
        return node.outputs[0]

    return translation


def _copy(target: ir.Value, source: ir.Value, non_blocking: bool = False) -> Any:
    """A tensor that is overwritten whole must not tie what follows to its old value."""
    is_known = target.shape is not None and not target.shape.has_unknown_dim()
    if is_known and (target.shape, target.type) == (source.shape, source.type):
        return op.Identity(source)
    return op.Expand(op.CastLike(source, target), op.Shape(target))


def _same_values(tensor: ir.Value, *sizes: Any) -> Any:
    return op.Identity(tensor)


def marker_translations(path: Path) -> dict[Any, Callable[..., Any]]:
    translations: dict[Any, Callable[..., Any]] = {markers.same_values: _same_values}
    if path.has_markers:
        for role in ("index", "carry", "end", "final", "last", "stack", "concat"):
            translations[getattr(markers, f"loop_{role}")] = _marker_node(role)
        translations[markers.choice] = _marker_node("choice")
        translations[markers.chosen] = _marker_node("chosen")
        translations[torch.ops.aten.copy.default] = _copy
    return translations


@dataclass
class Joined:
    outputs: list[Ref]
    predicates: list[Ref]
    loops: LoopTable


class Joiner:
    def __init__(
        self, inputs: Sequence[InputSpec], output_count: int, graph_of: Callable[[Path], ir.Graph]
    ) -> None:
        self.pool = Pool()
        self._inputs = inputs
        self._output_count = output_count
        self._graph_of = graph_of

    def join(self, tree: Branch | Path, region: str = "") -> Joined:
        """`region` keeps apart the loops of paths that were traced apart from the start."""
        if isinstance(tree, Path):
            return self._read(self._graph_of(tree), region)
        decision = tree.decision
        marks = ("t", "f") if decision.place is None else ("", "")
        a, b = (
            self.join(tree.if_true, region + marks[0]),
            self.join(tree.if_false, region + marks[1]),
        )
        if decision.condition:
            predicate = lower_condition(decision.condition.expression, self.pool, self._size)
        else:
            predicate = a.predicates[tree.number]
        loops, name = a.loops | b.loops, decision.fork.name
        for loop in (region + name for name in reversed(decision.loops)):
            keys = [key for key in a.loops if key[0] == loop and key in b.loops]
            merged = _merge(predicate, [a.loops[k] for k in keys], [b.loops[k] for k in keys], name)
            loops.update(zip(keys, merged, strict=True))
            if not decision.condition:  # outside the loop, what counts is its last answer
                key = (loop, "last", str(id(predicate.term)))
                loops[key] = predicate
                like = ir.Value(type=predicate.type, shape=ir.Shape([]))
                predicate = self.pool.leaf("exit", key, like)
        return Joined(_merge(predicate, a.outputs, b.outputs, name), a.predicates, loops)

    def _size(self, name: str) -> Ref:
        position, axis = next(
            (position, axis)
            for position, spec in enumerate(self._inputs)
            for axis, dim in enumerate(spec.shape)
            if isinstance(dim, Axis) and dim.name == name
        )
        shape = self.pool.apply("Shape", self._input_refs[position])
        return self.pool.apply("Gather", shape, self.pool.constant(axis, np.int64))

    def _read(self, graph: ir.Graph, region: str) -> Joined:
        pool = self.pool
        self._input_refs = [pool.leaf("input", k, value) for k, value in enumerate(graph.inputs)]
        refs: dict[ir.Value | None, Any] = dict(zip(graph.inputs, self._input_refs, strict=True))
        refs[None] = None
        for value in graph.initializers.values():
            assert value.const_value is not None
            refs[value] = pool.tensor(value.const_value)
        loops: LoopTable = {}
        for node in graph:
            inputs = [refs[value] for value in (*node.inputs, *captured_by(node))]
            if node.domain == _DOMAIN:
                refs[node.outputs[0]] = self._read_marker(node, inputs, region, loops)
            else:
                term = pool.node(node, inputs)
                refs.update((value, Ref(term, k)) for k, value in enumerate(node.outputs))
        results = [refs[value] for value in graph.outputs]
        return Joined(results[: self._output_count], results[self._output_count :], loops)

    def _read_marker(self, node: ir.Node, inputs: list[Ref], region: str, loops: LoopTable) -> Ref:
        role, key, like = node.op_type, node.attributes["key"].as_string(), node.outputs[0]
        if role == "index":
            loops[region + key, "trips", ""] = inputs[0]
            return self.pool.leaf("index", (region + key, "index", ""), like)
        first, *rest = inputs
        if role == "choice":
            pairs = list(zip(rest[: len(rest) // 2], rest[len(rest) // 2 :], strict=True))
            types = [a.type or b.type for a, b in pairs]
            shapes = [common_shape(a.shape, b.shape) for a, b in pairs]
            return Ref(self.pool.add(Term("choice", key, tuple(inputs), types, shapes)))
        if role == "chosen":
            return Ref(first.term, int(key))
        loop = entry_of(first.term)[0]
        if role == "carry":
            loops[loop, "initial", key] = rest[0]
            return self.pool.leaf("carry", (loop, "carry", key), like)
        if role == "end":
            loops[loop, "go_on", ""], *state = rest
            half = len(state) // 2
            for carried, following in zip(state[:half], state[half:], strict=True):
                loops[loop, "next", entry_of(carried.term)[2]] = following
            return first
        if role == "final":
            return self.pool.leaf("exit", (loop, "next", entry_of(rest[0].term)[2]), like)
        loops[loop, role, key] = rest[0]
        if role == "concat":
            loops[loop, "empty", key] = rest[1]
        return self.pool.leaf("exit", (loop, role, key), like)


def _ancestors(refs: Iterable[Ref | None]) -> set[Term]:
    found: set[Term] = set()
    waiting = list(refs)
    while waiting:
        if (ref := waiting.pop()) and ref.term not in found:
            found.add(ref.term)
            waiting += ref.term.inputs
    return found


def _merge(predicate: Ref, if_true: Sequence[Ref], if_false: Sequence[Ref], name: str) -> list[Ref]:
    """Where both sides end in the same steps, the choice is made before those steps."""
    _, choice = _merge_outside(predicate, if_true, if_false, set())
    # A step that the sides need for themselves would be computed twice.
    results, choice = _merge_outside(predicate, if_true, if_false, _ancestors(choice.inputs[1:]))
    choice.key = name
    return results


def _merge_outside(
    predicate: Ref, if_true: Sequence[Ref], if_false: Sequence[Ref], inside: set[Term]
) -> tuple[list[Ref], Term]:
    choices: dict[tuple[Ref, Ref], int] = {}
    choice = Term("choice", None, (), [], [])
    shared: dict[tuple[Term, Term], Term] = {}

    def merged(a: Ref | None, b: Ref | None) -> Any:
        if a == b or a is None or b is None:
            return a
        is_made = inside & {a.term, b.term} and common_shape(a.shape, b.shape) is not None
        if a.output == b.output and not is_made and _are_same_step(a.term, b.term):
            if (a.term, b.term) not in shared:
                shared[a.term, b.term] = replace(
                    a.term,
                    inputs=tuple(map(merged, a.term.inputs, b.term.inputs, strict=True)),
                    shapes=list(map(common_shape, a.term.shapes, b.term.shapes, strict=True)),
                )
            return Ref(shared[a.term, b.term], a.output)
        if (a, b) not in choices:
            choices[a, b] = len(choices)
            choice.types.append(a.type or b.type)
            choice.shapes.append(common_shape(a.shape, b.shape))
        return Ref(choice, choices[a, b])

    results = list(map(merged, if_true, if_false, strict=True))
    choice.inputs = (predicate, *(a for a, _ in choices), *(b for _, b in choices))
    return results, choice


def entry_of(marker: Term) -> tuple[str, str, str]:
    assert isinstance(marker.key, tuple)
    return marker.key


def _is_constant(ref: Ref) -> bool:
    return ref.term.op in ("tensor", "Constant")


def _are_same_step(a: Term, b: Term) -> bool:
    if not (isinstance(a.source, ir.Node) and isinstance(b.source, ir.Node)):
        return False
    if (a.op, a.key, len(a.inputs), a.types) != (b.op, b.key, len(b.inputs), b.types):
        return False
    if a.source.metadata_props.get(_SOURCE_LINE) != b.source.metadata_props.get(_SOURCE_LINE):
        return False

    def can_choose(x: Ref | None, y: Ref | None) -> bool:
        """Weights and axes have to stay constant, and ranks known."""
        if x is None or y is None or x == y:
            return x == y
        if _is_constant(x) or _is_constant(y):
            return False
        is_typed = x.type is not None and x.type == y.type
        if is_typed and common_shape(x.shape, y.shape) is not None:
            return True
        return x.shape is None and y.shape is None and _are_same_step(x.term, y.term)

    return all(map(can_choose, a.inputs, b.inputs, strict=True))
