"""Running the `symbolic` method of an `autograd.Function` without the TorchScript exporter."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from truecast.ops.plugins import has_symbolic_number
from truecast.settings import Plugin

SHAPE_READING_OPS = frozenset({"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"})
_VALUE_PRESERVING_OPS = frozenset(
    {"Identity", "Cast", "CastLike", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
)


class _ValueType:
    """The part of `torch._C.TensorType` that `symbolic` methods use. Output types are unknown."""

    def __init__(self, tensor: Tensor | None) -> None:
        self._tensor = tensor

    def sizes(self) -> list[int] | None:
        return None if self._tensor is None else list(self._tensor.shape)

    def dim(self) -> int | None:
        return None if self._tensor is None else self._tensor.ndim

    def dtype(self) -> torch.dtype | None:
        return None if self._tensor is None else self._tensor.dtype

    def isSubtypeOf(self, other: object) -> bool:
        return isinstance(other, torch._C.TensorType)

    def with_sizes(self, _: object) -> _ValueType:
        return _ValueType(None)

    varyingSizes = sizes
    with_dtype = with_sizes


@dataclass(eq=False)
class _Value:
    """Replaces `torch._C.Value`. `tensor` is set for the arguments of `symbolic`."""

    tensor: Tensor | None = None
    reads_inputs: bool = True

    def type(self) -> _ValueType:
        return _ValueType(self.tensor)

    def setType(self, _: object) -> _Value:
        return self

    setTypeAs = setDebugName = setType


class _Node(NamedTuple):
    domain: str
    op_type: str
    inputs: Sequence[Any]
    attributes: dict[str, Any]
    outputs: list[_Value]

    @property
    def is_custom(self) -> bool:
        return self.domain not in ("", "onnx", "aten") or not onnx.defs.has(self.op_type)


class _Graph:
    """Records the nodes that `symbolic` writes."""

    opset = 17

    def __init__(self) -> None:
        self.nodes: list[_Node] = []

    def op(self, name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        domain, _, op_type = name.rpartition("::")
        reads_inputs = op_type not in SHAPE_READING_OPS and any(
            isinstance(value, _Value) and value.reads_inputs for value in inputs
        )
        values = [_Value(reads_inputs=reads_inputs) for _ in range(outputs)]
        self.nodes.append(_Node(domain, op_type, inputs, attributes, values))
        return values[0] if outputs == 1 else tuple(values)


@dataclass(frozen=True)
class SymbolicSummary:
    op_names: list[str]
    """The names that select an implementation for it. Errors suggest the first."""
    computes_values: bool = True
    """False if it only copies its inputs or reads their shapes: `forward` may be an identity."""
    reads_values: bool = True
    """False if no result depends on the values of its inputs: `forward` may be a constant."""
    node: Plugin | None = None
    inputs: list[Tensor] = field(default_factory=list)
    inlining_reason: str | None = None
    """Why `node` is None although `symbolic` may write a custom operator."""


def _create_plugin(node: _Node) -> Plugin:
    attributes = {
        key.rpartition("_")[0]: float(value)
        if key.endswith("_f") and isinstance(value, int)
        else value
        for key, value in node.attributes.items()
    }
    fields = {key: attributes.pop(f"plugin_{key}", None) for key in ("version", "namespace")}
    domain = node.domain or None
    return Plugin.checked(op=node.op_type, domain=domain, attributes=attributes, **fields)


def _find_inlining_reason(nodes: list[_Node], result: Any, arguments: Any) -> str | None:
    node = nodes[0]
    if len(nodes) > 1 or not all(isinstance(value, _Value) for value in node.inputs):
        return "writes more than one node"
    if tree_leaves(result) != node.outputs:
        return "does not return the outputs of its node in order"
    if any(isinstance(value, _Value) for value in tree_leaves(node.attributes)):
        return "takes an attribute from a tensor"
    if has_symbolic_number((node.attributes, arguments)):
        return "has an argument or attribute that depends on a free size"
    return None


def _list_string_constants(function: Any) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    constants = code.co_consts if code else ()
    return [text.rpartition("::")[2] for text in constants if isinstance(text, str)]


def summarize_symbolic(function: Any, args: Any, kwargs: Any) -> SymbolicSummary:
    """Describe what `function.symbolic` writes for the arguments of `function.apply`."""
    graph = _Graph()
    value_args, value_kwargs = tree_map_only(Tensor, _Value, (args, kwargs))
    try:
        result = function.symbolic(graph, *value_args, **value_kwargs)
    except Exception:  # it needs the real graph of the TorchScript exporter
        names = [node.op_type for node in graph.nodes if node.is_custom]
        return SymbolicSummary(
            [*names, function.__name__, *_list_string_constants(function.symbolic)],
            inlining_reason="reads more of the graph than its arguments",
        )
    custom_names = [node.op_type for node in graph.nodes if node.is_custom]
    if not custom_names:
        names = [
            node.op_type
            for node in graph.nodes
            if node.op_type not in _VALUE_PRESERVING_OPS and node.outputs[0].reads_inputs
        ]
        results = [value for value in tree_leaves(result) if isinstance(value, _Value)]
        return SymbolicSummary(
            [*names, function.__name__],
            computes_values=bool(names),
            reads_values=not results or any(value.reads_inputs for value in results),
        )
    names = [*custom_names, function.__name__]
    if reason := _find_inlining_reason(graph.nodes, result, (args, kwargs)):
        return SymbolicSummary(names, inlining_reason=reason)
    (node,) = graph.nodes
    return SymbolicSummary(
        names, node=_create_plugin(node), inputs=[value.tensor for value in node.inputs]
    )
