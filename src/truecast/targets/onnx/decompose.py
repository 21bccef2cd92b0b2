"""A program in terms of the operators that have a right ONNX translation."""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch._export import utils
from torch._export.non_strict_utils import _override_builtin_ops
from torch.export._patches import (
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.fx import traceback as fx_traceback
from torch.onnx._internal.exporter import _fx_passes
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils import _pytree as pytree

from truecast.capture.rewrites.sizes import dense, is_free
from truecast.errors import ExportError
from truecast.spec import Repair
from truecast.targets.onnx.operators import complex_numbers, scalars
from truecast.targets.onnx.operators.nan_order import may_order_nan
from truecast.targets.onnx.operators.table import (
    LOWERINGS,
    aten,
    core_decompositions,
    is_composite,
    torch_decomposition,
)
from truecast.targets.onnx.origin import Origin


def decompose(
    program: torch.export.ExportedProgram, opset: int, translated: Collection[Any], precise: bool
) -> tuple[torch.export.ExportedProgram, list[Repair]]:
    """`translated` holds the operators to keep where no lowering of ours objects."""
    lowerer = _Lowerer(program, opset, translated, precise)
    used = {node.target for module in _graph_modules(program) for node in module.graph.nodes}
    operators = {*core_decompositions(), *LOWERINGS, *translated, *used}
    table: dict[Any, Callable[..., Any]] = {
        operator: partial(lowerer.lower, operator)
        for operator in operators
        if isinstance(operator, torch._ops.OpOverload)
    }
    with (
        torch.fx.experimental._config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        _override_builtin_ops(),  # As in the trace, `min` of two sizes must not pick one for good.
        # Without these, recomputing a recurrent layer's shapes would freeze its time axis.
        register_lstm_while_loop_decomposition(),
        register_gru_while_loop_decomposition(),
        # PyTorch would list all of its operators again for each namespace.
        patch.object(utils, "_materialize_cpp_cia_ops", cache(utils._materialize_cpp_cia_ops)),
    ):
        lowered = program.run_decompositions(table)
        _drop_effects(lowered)
        for module in _graph_modules(lowered):
            _promote_types(module)
    _fx_passes.remove_assertion_nodes(lowered.graph_module)
    for module in _graph_modules(lowered):
        _state_empty_results(module.graph)
        scalars.follow_python_arithmetic(module.graph)
    return lowered, list(lowerer.repairs)


def _graph_modules(program: torch.export.ExportedProgram) -> list[torch.fx.GraphModule]:
    return [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]


def _drop_effects(program: torch.export.ExportedProgram) -> None:
    """Printing, and the error for a singular matrix, which gives non-finite values instead."""
    if program.graph_signature.input_tokens:
        _remove_effect_tokens(program)
    for module in _graph_modules(program):
        for effect in (aten._linalg_check_errors.default, aten._print.default):
            for node in module.graph.find_nodes(op="call_function", target=effect):
                module.graph.erase_node(node)


def _state_empty_results(graph: torch.fx.Graph) -> None:
    """A result that is always empty is written as a constant, as many kernels mishandle one."""
    for node in graph.nodes:
        value = node.meta.get("val")
        if not (isinstance(node.target, torch._ops.OpOverload) and isinstance(value, torch.Tensor)):
            continue
        if not (is_free(value.shape) or value.is_complex()) and value.numel() == 0:
            node.target, node.args = aten.zeros.default, ([int(size) for size in value.shape],)
            node.kwargs = {"dtype": value.dtype}


class _Lowerer:
    """Chooses, for each call that is traced, between our lowering, PyTorch's and none."""

    def __init__(
        self,
        program: torch.export.ExportedProgram,
        opset: int,
        translated: Collection[Any],
        precise: bool,
    ) -> None:
        self.precise = precise
        self.orders_nan = precise or may_order_nan(program)
        self.opset = opset
        self.translated = translated
        self.repairs: dict[Repair, None] = {}
        self.depth = 0
        examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        sizes: list[Any] = [
            size for x in examples if isinstance(x, torch.Tensor) for size in x.shape
        ]
        free = {str(size): size for size in sizes if isinstance(size, torch.SymInt)}
        self.free_sizes = [size for size in free.values() if not size.node.expr.is_number]

    def lower(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self._ours(operator, args, kwargs)
        if result is NotImplemented and self._needs_decomposing(operator, args, kwargs):
            decomposition = torch_decomposition(operator)
            result = decomposition(*args, **kwargs) if decomposition else NotImplemented
        if result is not NotImplemented and any(s.node.expr.is_number for s in self.free_sizes):
            raise ExportError(
                f"{operator}{Origin.of_meta(fx_traceback.get_current_meta())} can be written in "
                "ONNX only for a fixed size; fix the free axis that reaches it"
            )
        return result

    def _needs_decomposing(self, operator: Any, args: Any, kwargs: Any) -> bool:
        if operator not in self.translated:
            return True
        return is_composite(operator) and complex_numbers.involves_complex(args)

    def _ours(self, operator: Any, args: Any, kwargs: Any) -> Any:
        for lowering in LOWERINGS.get(operator, ()):
            if lowering.below_opset is not None and self.opset >= lowering.below_opset:
                continue
            if lowering.only_if_precise and not self.precise:
                continue
            if lowering.for_nan and (self.depth or not self.orders_nan):
                continue
            self.depth += 1
            try:
                result = lowering.function(*args, **kwargs)
            finally:
                self.depth -= 1
            if result is NotImplemented:
                continue
            if self.depth == 0:
                where = Origin.of_meta(fx_traceback.get_current_meta()).where
                detail = f"{operator.overloadpacket.__name__.strip('_')}: {lowering.detail}"
                self.repairs[Repair(kind="operator", detail=detail, where=where)] = None
            # The model may go on to `view` the result, whatever strides the lowering left.
            return pytree.tree_map_only(torch.Tensor, dense, result)
        return NotImplemented


class _Promoter(type_promotion._TypePromotionInterpreter):
    """The stock type promotion, reading each node's recorded value rather than running it again."""

    def run_node(self, n: torch.fx.Node) -> Any:
        if rule := type_promotion.get_type_promotion_rule(n, self.type_promotion_table):
            with self._set_current_node(n):
                self._maybe_promote_node(n, rule)
        return n.meta.get("val")


def _promote_types(module: torch.fx.GraphModule) -> None:
    promotion = type_promotion.InsertTypePromotion(module)
    if promotion.fake_mode is not None:
        promotion.interpreter = _Promoter(module, promotion.interpreter.type_promotion_table)
        promotion.run()
