"""One torch.export program as an ONNX graph."""

import copy
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedNodesPass
from torch.onnx._internal.exporter import _core, _errors
from torch.onnx._internal.exporter._registration import ONNXRegistry

from truecast.errors import ExportError, summarize
from truecast.quiet import quiet
from truecast.spec import Repair
from truecast.targets.onnx.decompose import decompose
from truecast.targets.onnx.operators.repetition import close_loops
from truecast.targets.onnx.operators.table import TRANSLATIONS, aten, torch_decomposition
from truecast.targets.onnx.opset import NATIVE_OPSET, check_opset, raise_opset
from truecast.targets.onnx.origin import Origin

DEFAULT_OPSET = 20

_MAKING_SEQUENCES = {
    aten.split.Tensor,
    *(getattr(aten, f"atleast_{rank}d").Sequence for rank in (1, 2, 3)),
}
"""Better decomposed: their stock translations use ONNX sequences, which few runtimes take."""


def translate(
    program: torch.export.ExportedProgram,
    opset: int,
    extra: Mapping[Any, Callable[..., Any]] | None = None,
    precise: bool = False,
) -> tuple[ir.Model, list[Repair]]:
    """The graph, inlined and not yet optimised. `extra` translates operators of truecast's own.

    Its opset is at least 18, which `finish` lowers.
    """
    check_opset(opset)
    with quiet():
        registry = copy.copy(_registry(max(opset, NATIVE_OPSET), "torchvision" in sys.modules))
        registry.functions = {name: list(found) for name, found in registry.functions.items()}
        for operator, translation in (extra or {}).items():
            registry.register_op(operator, translation)
        model, repairs = _translate(program, opset, registry, precise)
        close_loops(model)
        for tidy in (InlinePass(), RemoveUnusedNodesPass(), NameFixPass()):
            tidy(model)
        raise_opset(model, registry.opset_version)
    return model, repairs


@functools.cache
def _registry(opset: int, with_torchvision: bool) -> ONNXRegistry:
    """`with_torchvision` keys the cache, since its operators are found only once it is imported."""
    registry = ONNXRegistry.from_torchlib(opset)
    for operator, translation in TRANSLATIONS.items():
        registry.register_op(operator, translation)
    return registry


def _translate(
    program: torch.export.ExportedProgram, opset: int, registry: ONNXRegistry, precise: bool
) -> tuple[ir.Model, list[Repair]]:
    translated: set[Any] = {
        found[0].fx_target for found in registry.functions.values()
    } - _MAKING_SEQUENCES
    while True:
        try:
            lowered, repairs = decompose(program, opset, translated, precise)
            model = _core._exported_program_to_onnx_program(lowered, registry=registry).model
        except ExportError:
            raise
        except Exception as error:
            node = _failing_node(error)
            is_stock = node and node.target in translated and node.target not in TRANSLATIONS
            if not (node and is_stock and torch_decomposition(node.target)):
                raise _explained(error, node) from error
            # The stock translation takes only some forms of this operator; PyTorch's takes all.
            translated.remove(node.target)
        else:
            return model, repairs


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _failing_node(error: BaseException) -> torch.fx.Node | None:
    """The node that the innermost walk over a graph had reached."""
    nodes = [
        frame.f_locals.get("node")
        for cause in _causes(error)
        for frame, _ in traceback.walk_tb(cause.__traceback__)
    ]
    calls = [n for n in nodes if isinstance(n, torch.fx.Node) and n.op == "call_function"]
    return calls[-1] if calls else None


def _explained(error: BaseException, node: torch.fx.Node | None) -> ExportError:
    *_, cause = _causes(error)
    if node is None:
        return ExportError(f"the model could not be written in ONNX: {summarize(cause)}")
    name = getattr(node.target, "__name__", str(node.target)).removesuffix(".default")
    namespace = getattr(node.target, "namespace", "aten")
    place = Origin.of_meta(node.meta)
    if not isinstance(cause, _errors.DispatchError):
        return ExportError(
            f"the operator {name}{place} could not be written in ONNX with these arguments "
            f"({summarize(cause)}); call it with fixed sizes and plainer options, or replace it"
        )
    if namespace not in ("aten", "prims"):
        name, advice = f"{namespace}::{name}", "call its plain PyTorch implementation instead"
    elif "complex-valued" in str(cause):
        advice = "apply it to the real and imaginary parts separately"
    else:
        advice = "write that line with other operators, or move it out of the model"
    return ExportError(f"the operator {name}{place} has no ONNX form; {advice}")
