"""One path through the model, as a torch.export program."""

import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, redirect_stderr
from functools import partial
from unittest.mock import patch

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config

from truecast.capture import recompiling
from truecast.capture.choices import sides
from truecast.capture.conditions import SizeExpression, axis_symbol
from truecast.capture.coverage import recording_lines, watching_jumps
from truecast.capture.eager import Eager
from truecast.capture.forms import answering_the_model
from truecast.capture.frames import Line, frames_of_error, was_raised_on_purpose
from truecast.capture.hooks import hooked
from truecast.capture.identities import watch
from truecast.capture.lessons import Lessons, Retrace
from truecast.capture.program import Decision, Path
from truecast.capture.shadows import range_of, shadowed
from truecast.capture.state import Snapshot, without_autocast
from truecast.capture.trace import Trace
from truecast.errors import TruecastError
from truecast.ops.adopting import adopted
from truecast.ops.implementations import defer_placeholder_checks
from truecast.ops.plugins import recording_calls
from truecast.sources.without_cuda import without_cuda
from truecast.spec import Axis, Sizes


class TraceFailure(Exception):
    """The model, or PyTorch, raised its cause after these decisions."""

    def __init__(self, decisions: list[Decision]) -> None:
        self.decisions = decisions


class _Traced(nn.Module):
    def __init__(self, eager: Eager, trace: Trace) -> None:
        super().__init__()
        self.model = eager.model
        self._run = partial(_run, eager, trace)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self._run(tensors)


def _declare_axes(eager: Eager, trace: Trace, tensors: Sequence[Tensor]) -> None:
    for spec, tensor in zip(eager.inputs, tensors, strict=True):
        for axis, size in zip(spec.shape, tensor.shape, strict=True):
            if not isinstance(axis, Axis):
                continue
            first = trace.sizes.setdefault(axis.name, size)
            if isinstance(size, torch.SymInt):
                trace.symbols[size.node.expr] = axis_symbol(axis.name)
                trace.shape_env = size.node.shape_env
                torch._check(size >= axis.low)
                torch._check(size == first)
                if axis.high:
                    torch._check(size <= axis.high)


def _call(eager: Eager, trace: Trace, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    return [
        (name, trace.outside_loops(each))
        for name, each in eager.signature.call(eager.model, tensors)
    ]


def _call_by_row(eager: Eager, trace: Trace, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    if isinstance(batch := tensors[0].shape[0], int):
        return _call(eager, trace, tensors)
    trace.report("loop", "The model runs on one sample at a time, in a loop over the batch")
    loop = trace.new_loop(None, batch)
    index = loop.index(0)
    results = _call(eager, trace, [tensor.select(0, index)[None] for tensor in tensors])
    loop.close(go_on=True)
    return [(name, loop.concatenate(each, backwards=False)) for name, each in results]


def _run(eager: Eager, trace: Trace, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    _declare_axes(eager, trace, tensors)
    inputs = [tensor.clone() for tensor in tensors] if eager.changes_inputs else tensors
    with ExitStack() as stack:
        stack.callback(Snapshot.of(eager.model).restore)  # a cache must not keep a fake tensor
        stack.enter_context(without_autocast([]))
        if eager.names_cuda or eager.device != "cpu":
            stack.enter_context(without_cuda())
        for code, lines in trace.lessons.rewritten.items():
            replacement = recompiling.recompiled(code, frozenset(lines))
            trace.originals[replacement] = code
            if code not in (functions := trace.lessons.functions):
                functions[code] = recompiling.functions_of(code)
            stack.enter_context(recompiling.swapped(functions[code], code, replacement))
        for name, function in ((recompiling.RANGE, range_of), (recompiling.SIDES, sides)):
            stack.enter_context(patch(f"builtins.{name}", partial(function, trace), create=True))
        stack.enter_context(shadowed(trace, trace.lessons.shadowed))
        stack.enter_context(adopted(eager.model, eager.plugins, partial(trace.report, "operator")))
        trace.plugin_calls = stack.enter_context(recording_calls())
        stack.enter_context(hooked(trace))
        stack.enter_context(answering_the_model(trace.lessons))
        if is_watched := trace.lessons.knows_of_trace:
            stack.enter_context(watching_jumps(lambda _, turn: trace.tests.add(turn[:2])))
        on_event = trace.text_tracker.handle_event if trace.lessons.formats_symbols else None
        trace.lines = stack.enter_context(recording_lines(partial(watch, trace), on_event))
        call = _call_by_row if trace.lessons.by_row else _call
        results = call(eager, trace, inputs)
        if trace.pending:
            raise trace.pending
        if trace.lessons.knows_of_trace and not is_watched:
            raise Retrace
        if [name for name, _ in results] != eager.result_names:
            raise ValueError(
                f"it returns {[name for name, _ in results]}, not {eager.result_names}"
            )
        return (*(tensor for _, tensor in results), *trace.predicates, *trace.loop_ends)


def _learn_from(error: Exception, trace: Trace) -> bool:
    """Whether the next attempt will be different."""
    lessons = trace.lessons
    frames = frames_of_error(error)
    if isinstance(trace.pending, Retrace):
        return True
    is_check = trace.predicates and was_raised_on_purpose(error, trace.decisions[-1].place)
    if is_check and not trace.open_choices:
        return False
    if lessons.shadow([frame for frame, _ in frames]):
        return True
    for site in trace.open_choices[-1:]:
        trace.leave_as_written(*site)
    for loop in trace.loops:
        if loop.site and not loop.ran_to_end and not loop.lesson.peeled:
            loop.lesson.peeled = True
            return True
    for code in [trace.originals.get(frame.f_code) for frame, _ in frames]:
        if code and lessons.rewritten.get(code):
            lessons.left_as_written |= {
                (code.co_filename, line) for line in lessons.rewritten.pop(code)
            }
            return True
    return False


def _tensor_sizes(program: ExportedProgram, trace: Trace) -> Iterator[SizeExpression]:
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if node.op != "call_function" or not isinstance(value, Tensor):
            continue
        shape = list(value.shape)
        if node.target is torch.ops.aten.scaled_dot_product_attention.default:
            shape[-1] = node.args[1].meta["val"].shape[-2]  # a file may hold all the scores
        factors = (n.node.expr if isinstance(n, torch.SymInt) else n for n in shape)
        size = sympy.Integer(value.element_size()) * math.prod(factors)
        if size.free_symbols <= trace.symbols.keys():
            yield trace.in_axes(size) or SizeExpression(size)


def _settled_by_weights(program: ExportedProgram, trace: Trace, first: int) -> set[int]:
    if not trace.predicates:
        return set()
    varying = set(program.graph_signature.user_inputs)
    for node in program.graph.nodes:
        is_marker = getattr(node.target, "namespace", "") == "truecast"
        if is_marker or any(each.name in varying for each in node.all_input_nodes):
            varying.add(node.name)
    predicates = program.graph_signature.user_outputs[first : first + len(trace.predicates)]
    return {number for number, name in enumerate(predicates) if name not in varying}


def trace_path(
    eager: Eager,
    lessons: Lessons,
    sizes: Sizes,
    script: Sequence[bool],
    truths: Mapping[Line, Sequence[bool]],
) -> Path:
    """Raises `Retrace` if it has learned something. An axis of size 1 is traced as fixed."""
    trace = Trace(eager.model, lessons, script, truths)
    examples = tuple(
        torch.empty(spec.shape_at(sizes), dtype=tensor.dtype)
        for spec, tensor in zip(eager.inputs, eager.signature.example, strict=True)
    )
    free = tuple(
        {k: Dim.AUTO for k, d in enumerate(spec.shape) if isinstance(d, Axis) and sizes[d.name] > 1}
        for spec in eager.inputs
    )
    try:
        with (
            defer_placeholder_checks(),
            shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            redirect_stderr(io.StringIO()),  # PyTorch prints the graph so far when it fails
        ):
            program = torch.export.export(
                _Traced(eager, trace), examples, dynamic_shapes=(free,), strict=False
            )
    except TruecastError:
        raise
    except Exception as error:
        if isinstance(trace.pending, TruecastError):
            raise trace.pending from None
        if _learn_from(error, trace):
            raise Retrace from error
        raise TraceFailure(trace.decisions) from error
    return Path(
        program,
        sizes,
        trace.decisions,
        trace.guards,
        Counter(_tensor_sizes(program, trace)),
        trace.loop_lengths,
        trace.lines,
        trace.tests,
        trace.repairs,
        trace.choices,
        trace.plugin_calls,
        trace.in_axes,
        _settled_by_weights(program, trace, len(eager.output_names)),
    )
