"""The tables that the operator families fill, and what they share."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch._export.utils import _get_decomp_for_cia, _is_preservable_cia_op
from torch.onnx._internal.exporter import _core, _tensors

aten = torch.ops.aten
prims = torch.ops.prims
op: Any = onnxscript.opset18
"""Records ONNX nodes while a translation runs."""


@dataclass(frozen=True)
class Lowering:
    """An operator in terms of others. It returns `NotImplemented` where the stock one will do."""

    function: Callable[..., Any]
    detail: str
    below_opset: int | None
    only_if_precise: bool = False
    """It is slower than the stock translation, and is kept for files that miss without it."""
    for_nan: bool = False
    """It differs from the stock translation only on NaN, and is used where that may occur."""


LOWERINGS: dict[Any, list[Lowering]] = defaultdict(list)
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
"""Operators that are written as ONNX nodes directly."""
_ORDER_OPERATORS: dict[Any, Any] = {
    aten.argsort: aten.sort.default,
    aten.msort: aten.sort.default,
    aten.aminmax: aten.amax.default,
}
"""Operators that decompose into one with a lowering for NaN."""


def lowers[Function: Callable[..., Any]](
    *operators: Any,
    below_opset: int | None = None,
    only_if_precise: bool = False,
    for_nan: bool = False,
    **bound: Any,
) -> Callable[[Function], Function]:
    """Register a lowering, with `bound` as extra arguments. Its docstring describes the repair."""

    def register(function: Function) -> Function:
        detail = (function.__doc__ or function.__name__).splitlines()[0].rstrip(".")
        for operator in operators:
            lowering = functools.partial(function, **bound)
            LOWERINGS[operator].append(
                Lowering(lowering, detail, below_opset, only_if_precise, for_nan)
            )
        return function

    return register


def has_precise_form(program: torch.export.ExportedProgram) -> bool:
    graphs = (
        m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)
    )
    targets = {node.target for graph in graphs for node in graph.nodes}
    targets |= {_ORDER_OPERATORS.get(getattr(target, "overloadpacket", None)) for target in targets}
    lowerings = (lowering for target in targets for lowering in LOWERINGS.get(target, ()))
    return any(lowering.only_if_precise or lowering.for_nan for lowering in lowerings)


def translates[Function: Callable[..., Any]](operator: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TRANSLATIONS[operator] = function
        return function

    return register


def record(
    op_type: str, inputs: Sequence[ir.Value], count: int, domain: str = "", **attributes: Any
) -> Sequence[ir.Value]:
    """Within a translation, add a node with `count` outputs."""
    tracer = _core.current_tracer
    assert tracer is not None
    outputs = [_tensors.SymbolicTensor(tracer.opset) for _ in range(count)]
    tracer.nodes.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs))
    return outputs


def is_composite(operator: Any) -> bool:
    """Whether PyTorch itself defines the operator in terms of others."""
    return isinstance(operator, torch._ops.OpOverload) and _is_preservable_cia_op(operator)


@functools.cache
def core_decompositions() -> dict[Any, Callable[..., Any]]:
    return {**torch._decomp.decomposition_table, **torch.export.default_decompositions()}


def torch_decomposition(operator: Any) -> Callable[..., Any] | None:
    if operator in core_decompositions():
        return core_decompositions()[operator]
    return _get_decomp_for_cia(operator) if is_composite(operator) else None


def decomposed(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """The operator's result by PyTorch's own decomposition, not by the stock translation."""
    decomposition = torch_decomposition(operator)
    return decomposition(*args, **kwargs) if decomposition else NotImplemented
