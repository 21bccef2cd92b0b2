"""Several ONNX graphs as one pool of operations, in which equal computations are one."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

_SMALL_BYTES = 1 << 16


@dataclass(eq=False)
class Term:
    op: str
    key: Hashable
    """All that tells it from other terms with the same operator and inputs."""
    inputs: tuple[Ref | None, ...]
    types: list[ir.TypeProtocol | None]
    shapes: list[list[int | None] | None]
    source: Any = None
    """The node, tensor or input that it stands for."""
    attributes: dict[str, Any] = field(default_factory=dict)


class Ref(NamedTuple):
    term: Term
    output: int = 0

    @property
    def type(self) -> ir.TypeProtocol | None:
        return self.term.types[self.output]

    @property
    def shape(self) -> list[int | None] | None:
        return self.term.shapes[self.output]


def fixed_sizes(value: ir.Value) -> list[int | None] | None:
    """Symbols are dropped, since each path names its own."""
    if value.shape is None:
        return None
    return [dim if isinstance(dim, int) else None for dim in value.shape]


def common_shape(a: list[int | None] | None, b: list[int | None] | None) -> list[int | None] | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return [left if left == right else None for left, right in zip(a, b, strict=True)]


def captured_by(node: ir.Node) -> list[ir.Value]:
    """The values from outside that its subgraphs read."""
    graphs = [
        each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH
    ]
    inner = [each for graph in graphs for each in graph.all_nodes()]
    own = {*graphs, *(sub for graph in graphs for sub in graph.subgraphs())}
    used = (value for each in inner for value in each.inputs if value is not None)
    return list(dict.fromkeys(value for value in used if value.graph not in own))


def _identity(tensor: ir.TensorProtocol) -> Hashable:
    raw: Any = getattr(tensor, "raw", None)
    if tensor.nbytes > _SMALL_BYTES and hasattr(raw, "data_ptr"):  # a weight, shared by the paths
        return raw.data_ptr(), raw.shape, raw.stride(), raw.dtype
    return tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()


def _attribute_key(attribute: ir.Attr) -> Hashable:
    is_tensor = attribute.type == ir.AttributeType.TENSOR
    return attribute.name, _identity(attribute.value) if is_tensor else str(attribute.value)


class Pool:
    def __init__(self) -> None:
        self._terms: dict[Hashable, Term] = {}

    def add(self, term: Term) -> Term:
        known = self._terms.setdefault((term.op, term.key, term.inputs), term)
        known.shapes = list(map(common_shape, known.shapes, term.shapes, strict=True))
        return known

    def leaf(self, op: str, key: Hashable, like: ir.Value, source: Any = None) -> Ref:
        return Ref(self.add(Term(op, key, (), [like.type], [fixed_sizes(like)], source)))

    def tensor(self, tensor: ir.TensorProtocol) -> Ref:
        like = ir.Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
        return self.leaf("tensor", _identity(tensor), like, tensor)

    def constant(self, value: Any, dtype: Any) -> Ref:
        return self.tensor(ir.tensor(np.array(value, dtype)))

    def node(self, node: ir.Node, inputs: Sequence[Ref | None]) -> Term:
        attributes = sorted(node.attributes.values(), key=lambda each: each.name)
        key = (node.domain, len(node.outputs), *map(_attribute_key, attributes))
        types = [value.type for value in node.outputs]
        shapes = list(map(fixed_sizes, node.outputs))
        return self.add(Term(node.op_type, key, tuple(inputs), types, shapes, node))

    def apply(self, op: str, *inputs: Ref, **attributes: Any) -> Ref:
        key = tuple(attributes.items())
        return Ref(self.add(Term(op, key, inputs, [None], [None], attributes=attributes)))
