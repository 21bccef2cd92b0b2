"""Find the tensors that are only padding because a threshold, a mask or NMS selected nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from truecast.capture.data_flow import get_destinations, get_storages

_SHAPE_OPERATORS = ("_like", "::new_")


def _is_uniform(tensor: Tensor) -> bool:
    """Return whether `tensor` has at most one distinct value, with NaN equal to NaN."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return True
    return bool((tensor == tensor[(0,) * tensor.ndim]).all() or tensor.isnan().all())


class EmptySelectionTracker(TorchDispatchMode):
    """Record which storages depend on the inputs' values, and which hold only a fill value."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._variables = set(get_storages(inputs))
        self._masks: set[StorageWeakRef] = set()
        """Booleans that depend on the inputs, and their conversions to numbers."""
        self._fills: set[StorageWeakRef] = set()
        self._has_empty_selection = False

    def is_fill(self, value: Any) -> bool:
        return not self._fills.isdisjoint(get_storages(value))

    def is_unwritten(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is a uniform buffer, in a run that had an empty selection."""
        is_buffer = tensor.numel() > 1 and not self._is_variable(tensor)
        return self._has_empty_selection and is_buffer and _is_uniform(tensor)

    def _is_variable(self, value: Any) -> bool:
        return not self._variables.isdisjoint(get_storages(value))

    def _is_mask(self, value: Any) -> bool:
        return not self._masks.isdisjoint(get_storages(value))

    def _discards_all(self, name: str, args: Sequence[Any]) -> bool:
        """Return whether a mask replaces every input-dependent value with a constant."""
        if name == "aten::where" and len(args) == 3:
            mask, kept, replaced = args if args[0].any() else (~args[0], args[2], args[1])
            is_replaced = self._is_variable(replaced) and not self._is_variable(kept)
            return self._is_variable(args[0]) and is_replaced and bool(mask.all())
        if name == "aten::masked_fill":
            return self._is_variable(args[0]) and self._is_mask(args[1]) and bool(args[1].all())
        if name == "aten::index_put":
            masks = [
                index for index in args[1] if self._is_mask(index) and index.dtype == torch.bool
            ]
            is_replaced = self._is_variable(args[0]) and not self._is_variable(args[2])
            return is_replaced and any(mask.all() for mask in masks)
        if name == "aten::mul":
            return any(
                self._is_mask(mask)
                and self._is_variable(values)
                and not self._is_mask(values)
                and not mask.any()
                for mask, values in (args, args[::-1])
            )
        if name == "aten::threshold":
            return self._is_variable(args[0]) and bool((args[0] <= args[1]).all())
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func._schema.name.removesuffix("_") if hasattr(func, "_schema") else ""
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_fill = self._discards_all(name, args)  # before an in-place operator overwrites `args`
        result = func(*args, **kwargs)
        if getattr(func, "is_view", False):
            return result
        if any(part in name for part in _SHAPE_OPERATORS) or not self._is_variable(operands):
            return result
        written = tree_leaves((result, get_destinations(func, args, kwargs)))
        tensors = [leaf for leaf in written if isinstance(leaf, Tensor)]
        # Later results, such as the statistics of a batch norm, may be empty in any call.
        is_empty = any(not x.numel() for x in (*tensors[:1], *filter(self._is_variable, operands)))
        self._has_empty_selection |= is_empty
        has_values = any(self._is_variable(x) and not self.is_fill(x) for x in operands)
        for tensor in tensors:
            storages = get_storages(tensor)
            self._variables.update(storages)
            if tensor.dtype == torch.bool or (name == "aten::_to_copy" and self._is_mask(operands)):
                self._masks.update(storages)
            inherits_fill = is_empty or self.is_fill(operands)
            if is_fill or (inherits_fill and (not has_values or _is_uniform(tensor))):
                self._fills.update(storages)
            else:
                self._fills.difference_update(storages)
        return result
