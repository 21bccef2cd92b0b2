"""The graph of the operators that one eager call applies to its inputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

type Geometry = tuple[object, ...]
type Alignment = frozenset[tuple[int, Geometry | None]]

_UNTAGGED_ELEMENTWISE_NAMES = frozenset(
    {"_to_copy", "copy", "fill", "zero", "index_fill", "index_put", "floor_divide", "hardswish"}
)
_MAX_CONSTANT_ELEMENT_COUNT = 64


@dataclass(eq=False, repr=False)
class Node:
    """The value of one storage after one operator. An input's initial node has no parents."""

    parents: Sequence[Node]
    input_indices: frozenset[int]
    geometry: Geometry
    alignment: Alignment
    """For each input, the view that this is an element-wise function of, or None if no view is.

    A reduction of an input, such as its mean, counts as a constant.
    """
    operator_name: str = ""
    constants: Sequence[object] = ()


def get_geometry(tensor: Tensor) -> Geometry:
    """Return the offset, sizes and strides of `tensor`, without its axes of size 1."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return (tensor.storage_offset(), *(axis for axis in axes if axis[0] != 1))


def find_ancestors(nodes: Collection[Node], boundary: Collection[Node] = ()) -> list[Node]:
    """Return `nodes` and their ancestors, without following the parents of `boundary`."""
    ancestors = list(dict.fromkeys(nodes))
    visited = set(ancestors)
    for node in ancestors:
        for parent in () if node in boundary else node.parents:
            if parent not in visited:
                visited.add(parent)
                ancestors.append(parent)
    return ancestors


def _get_tensors(tree: Any) -> list[Tensor]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return [t for t in tensors if t.layout == torch.strided and not t.is_nested]


def _get_storage(tensor: Tensor) -> StorageWeakRef:
    """A weak reference keeps a storage's address from being reused, but not its memory."""
    return StorageWeakRef(tensor.untyped_storage())


def get_storages(tree: Any) -> list[StorageWeakRef]:
    return [_get_storage(tensor) for tensor in _get_tensors(tree)]


def get_destinations(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments to which the operator `func` writes."""
    parameters = func._schema.arguments if hasattr(func, "_schema") else []
    arguments = dict(zip((parameter.name for parameter in parameters), args, strict=False))
    return _get_tensors(
        [
            (arguments | kwargs).get(parameter.name)
            for parameter in parameters
            if parameter.alias_info and parameter.alias_info.is_write
        ]
    )


@cache
def _get_operator_tags(name: str) -> set[torch.Tag]:
    """Return the tags of all overloads of `name`, since in-place variants lack some."""
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return {tag for overload in overloads for tag in getattr(packet, overload).tags}


def _is_elementwise(name: str, args: Sequence[Any]) -> bool:
    if name == "index":  # the read in `x[mask] *= 2`
        return all(index.dtype == torch.bool for index in _get_tensors(args[1]))
    return name in _UNTAGGED_ELEMENTWISE_NAMES or torch.Tag.pointwise in _get_operator_tags(name)


class DataFlowTracker(TorchDispatchMode):
    """Record a `Node` for each value that is computed from `inputs` or written to them."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.write_nodes: dict[int, list[Node]] = {}
        self.overwritten_indices: set[int] = set()
        """Inputs that were the whole destination of `copy_`, which only a caller benefits from."""
        self.reshaped_indices: set[int] = set()
        """Inputs whose metadata was changed in place, as by `transpose_`."""
        self._inputs = _get_tensors(inputs)
        self._indices = {_get_storage(tensor): index for index, tensor in enumerate(self._inputs)}
        self.input_nodes = [
            Node((), frozenset({index}), get_geometry(tensor), frozenset())
            for index, tensor in enumerate(self._inputs)
        ]
        self._nodes = {storage: self.input_nodes[i] for storage, i in self._indices.items()}

    def get_nodes(self, tree: Any) -> list[Node]:
        """Return the current node of each tensor in `tree` that depends on an input."""
        storages = map(_get_storage, _get_tensors(tree))
        return [self._nodes[storage] for storage in storages if storage in self._nodes]

    def get_alignment(self, tensor: Tensor) -> Alignment:
        """Return `Node.alignment` for `tensor`, which may be a view."""
        storage = _get_storage(tensor)
        if storage in self._indices:
            return frozenset({(self._indices[storage], get_geometry(tensor))})
        if (node := self._nodes.get(storage)) is None:
            return frozenset()
        if node.geometry == get_geometry(tensor):
            return node.alignment
        return frozenset((index, None) for index, _ in node.alignment)

    def _describe_constant(self, value: Any) -> object:
        """Return a comparable form of the operand `value`, or None if it depends on an input."""
        if not isinstance(value, Tensor):
            return repr(value)
        if not _get_tensors(value) or self.get_nodes(value):
            return None
        if value.numel() <= _MAX_CONSTANT_ELEMENT_COUNT and not value.is_meta:
            return value.tolist()
        return _get_storage(value).cdata, get_geometry(value)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operands = _get_tensors((args, kwargs))
        operand_storages = set(map(_get_storage, operands))
        if torch.Tag.inplace_view in getattr(func, "tags", ()):
            self.reshaped_indices |= {
                self._indices[s] for s in self._indices.keys() & operand_storages
            }
            return result
        name = func.__name__.partition(".")[0].removesuffix("_")
        parents = self.get_nodes(operands)
        if not parents or name.startswith("new_") or name.endswith("_like"):  # reads no values
            return result
        destinations = get_destinations(func, args, kwargs)
        allocated = [t for t in _get_tensors(result) if _get_storage(t) not in operand_storages]
        alignment: Alignment = frozenset().union(*map(self.get_alignment, operands))
        if torch.Tag.reduction in getattr(func, "tags", ()):
            alignment = frozenset()
        elif not _is_elementwise(name, args):
            alignment = frozenset((index, None) for index, _ in alignment)
        input_indices = frozenset().union(*(parent.input_indices for parent in parents))
        constants = [self._describe_constant(leaf) for leaf in tree_leaves((args, kwargs))]
        for tensor in (*destinations, *allocated):
            storage = _get_storage(tensor)
            node = Node(parents, input_indices, get_geometry(tensor), alignment, name, constants)
            self._nodes[storage] = node
            if (index := self._indices.get(storage)) is not None:
                self.write_nodes.setdefault(index, []).append(node)
                if name == "copy" and tensor.shape == self._inputs[index].shape:
                    self.overwritten_indices.add(index)
        return result
