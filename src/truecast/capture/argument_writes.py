"""Decide whether a file can omit what `forward` writes to its tensor and container arguments.

A file's inputs are read-only. A write is harmless if its result is also returned, or if it only
transforms the main input on its way into the model, as `x /= 255` does. Any other write is state,
except for the entries that `argument_caches` accepts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truecast.capture.data_flow import DataFlowTracker, Node, find_ancestors
from truecast.errors import ExportError


@dataclass(frozen=True)
class StoredEntry:
    """A dict item or an attribute that a call stored in an argument, replacing no tensor."""

    leaves: Sequence[Any]
    is_scratch: bool = False
    """It is in a dict of input tensors, and so may be an intermediate result."""
    dict_item: tuple[int, Any, Any] | None = None
    """The index of its dict among the arguments' containers, its key and its value."""
    is_returned: bool = False


@dataclass(frozen=True)
class RecordedCall:
    """The flattened arguments of one call by name, before and after it, and its whole result."""

    leaves_before: Mapping[str, Any]
    leaves_after: Mapping[str, Any]
    result_leaves: Sequence[Any]
    outputs: Sequence[Tensor]
    entries: Mapping[str, StoredEntry]
    """Those that are not returned are omitted from `leaves_after`."""

    def find_unreturned_entries(self) -> dict[str, StoredEntry]:
        return {name: entry for name, entry in self.entries.items() if not entry.is_returned}

    def find_reassigned_names(self) -> list[str]:
        """Return the names of the leaves that the call added to a container or replaced in it."""
        before, after = self.leaves_before, self.leaves_after
        return [name for name, value in after.items() if value is not before.get(name)]

    def returns_leaves(self, names: Sequence[str]) -> bool:
        """Return whether the result holds the final value of each of the leaves `names`."""
        leaves = {**self.leaves_before, **self.leaves_after}
        return all(contains_value(self.result_leaves, leaves[name]) for name in names)


def contains_value(leaves: Sequence[Any], value: Any) -> bool:
    """Return whether `leaves` hold `value`, or a tensor with the same values."""
    tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
    return any(leaf is value for leaf in leaves) or (
        isinstance(value, Tensor) and any(has_same_values(value, leaf) for leaf in tensors)
    )


def has_same_values(first: Tensor, second: Tensor) -> bool:
    """Return whether the shapes and the values are equal, with NaN equal to NaN."""
    if first.shape != second.shape or {first.layout, second.layout} != {torch.strided}:
        return False
    second = second.to(first.device)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _describe_input_transform(
    index: int,
    value: Tensor,
    inputs: Sequence[Tensor],
    result_nodes: Sequence[Node],
    tracker: DataFlowTracker,
) -> list[object] | None:
    """Return the operators that transform input `index` into `value`, or None if it is state.

    A transform is element-wise, uses no other input than boolean masks, and is the only path from
    the input to the result. A replacement of another shape, such as a resized image, need not be
    element-wise. An integer addition is a counter's update.
    """
    tensor, input_node = inputs[index], tracker.input_nodes[index]
    write_nodes = tracker.write_nodes.get(index, [])
    value_nodes = tracker.get_nodes(value)
    if tensor.numel() <= 1 or not value_nodes or index in tracker.overwritten_indices:
        return None
    if value is tensor and not write_nodes:  # a write through NumPy cannot be analyzed
        return [] if index in tracker.reshaped_indices else None
    views = [(node.alignment, node.geometry) for node in write_nodes]
    if value is not tensor and value.shape == tensor.shape:
        views.append((tracker.get_alignment(value), input_node.geometry))
    is_elementwise = all(
        source_geometry == geometry
        for alignment, geometry in views
        for source_index, source_geometry in alignment
        if source_index == index
    )
    data_indices = {i for i in value_nodes[0].input_indices if inputs[i].dtype != torch.bool}
    updated_nodes = {*write_nodes, *value_nodes}
    read_nodes = set(find_ancestors(result_nodes, boundary=updated_nodes))
    reads_old_value = input_node in read_nodes - updated_nodes
    operators = [node for node in find_ancestors(value_nodes) if node.parents]
    is_counter = not value.is_floating_point() and any(
        node.operator_name in ("add", "sub") for node in operators
    )
    is_read = not read_nodes.isdisjoint(updated_nodes)
    if (
        not is_elementwise
        or data_indices != {index}
        or reads_old_value
        or is_counter
        or not is_read
    ):
        return None
    return [tensor.dtype, tensor.ndim, *((n.operator_name, n.constants) for n in operators)]


def require_no_lost_writes(
    call: RecordedCall,
    inputs: Sequence[Tensor],
    original_inputs: Sequence[Tensor],
    tracker: DataFlowTracker,
) -> list[str]:
    """Raise `ExportError` if `call` left state in an argument that its result does not hold.

    Return the names of the mutated leaves that are accepted only because they are returned.
    `inputs` are the tensors that were passed under `tracker`, and `original_inputs` their values
    before the call. Removing an item is accepted, since no computed value is lost by it.
    """
    indices = {id(tensor): index for index, tensor in enumerate(inputs)}
    changes: list[tuple[str, int | None, Any]] = []
    for name, value in call.leaves_before.items():
        if (index := indices.get(id(value))) is None:
            continue
        # A write through NumPy is not dispatched. `unsqueeze_` changes only the shape.
        is_equal = has_same_values(value.flatten(), original_inputs[index].flatten())
        if index in tracker.write_nodes or not is_equal:
            changes.append((name, index, value))
    ids_before = set(map(id, call.leaves_before.values()))
    for name in call.find_reassigned_names():
        previous, value = call.leaves_before.get(name), call.leaves_after[name]
        if len(call.leaves_after) < len(call.leaves_before) and id(value) in ids_before:
            continue  # shifted by the removal of an earlier item
        if not isinstance(previous, Tensor | None):
            raise create_mutation_error(name)  # the next call would see a constant that changed
        if previous is None or not isinstance(value, Tensor):
            changes.append((name, None, value))
        elif not has_same_values(previous, value):
            changes.append((name, indices.get(id(previous)), value))
    result_nodes = tracker.get_nodes(list(call.result_leaves))
    transforms = {
        (name, index): _describe_input_transform(index, value, inputs, result_nodes, tracker)
        for name, index, value in changes
        if index is not None
    }
    # Only the first input is known to be data. Another one is if it has the same transform.
    main_transforms = [
        transform
        for (_, index), transform in transforms.items()
        if index == 0 and transform is not None
    ]
    returned_names = []
    for name, index, value in changes:
        if index is not None and transforms[name, index] in main_transforms:
            continue
        if not contains_value(call.result_leaves, value):
            raise create_mutation_error(name)
        returned_names.append(name)
    return returned_names


def create_mutation_error(name: str) -> ExportError:
    """Return the error for a mutation of the argument `name` that a file would omit."""
    return ExportError(
        f"forward mutates its argument {name!r}, and a file cannot write to its inputs, so the "
        "update would be lost; in a --wrap function, pass the state as tensors and return the "
        "updated ones, or pass a copy if the update is not needed"
    )
