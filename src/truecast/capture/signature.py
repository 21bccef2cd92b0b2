"""A model with any arguments and any result, as a function from tensors to tensors."""

import dataclasses
import inspect
import itertools
import re
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truecast.capture.argument_containers import (
    get_extra_attributes,
    is_rebuildable,
    rebuild_container,
)
from truecast.capture.argument_objects import (
    UNSET,
    create_hidden_tensor_error,
    create_object_arguments,
    flatten_state,
    iterate_references,
)
from truecast.capture.argument_writes import RecordedCall, StoredEntry, contains_value
from truecast.capture.embedding import Embedding
from truecast.errors import ExportError, UsageError
from truecast.parameters import signature_of
from truecast.settings import Interface
from truecast.spec import Array, Axis, InputSpec

Dynamic = Mapping[str, Mapping[int, str | tuple[str, int, int | None]]]
_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool, np.generic, np.ndarray)


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _get_argument_children(value: Any) -> dict[Any, Any] | None:
    """Like `_children`, with the attributes of a dataclass that are not fields."""
    children = _children(value.data if isinstance(value, UserDict) else value)
    if children is None or isinstance(value, Mapping | tuple | list):
        return children
    return children | getattr(value, "__dict__", {})


def _leaves(
    value: Any,
    name: str,
    get_children: Callable[[Any], dict[Any, Any] | None] = _get_argument_children,
) -> Iterator[tuple[str, Any]]:
    children = get_children(value)
    if children is None:
        yield name, value
    for key, child in (children or {}).items():
        label = f"{name or 'output'}_{key}" if name or isinstance(key, int) else str(key)
        yield from _leaves(child, label, get_children)


def _iterate_containers(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each mapping, list and tuple in `value`."""
    if isinstance(value, Mapping | tuple | list):
        yield name, value
    for key, child in (_get_argument_children(value) or {}).items():
        yield from _iterate_containers(child, f"{name}_{key}" if name else str(key))


def _name_uniquely(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    names = unique_names([name for name, _ in pairs])
    return {name: value for name, (_, value) in zip(names, pairs, strict=True)}


def _flatten_arguments(
    arguments: Mapping[str, Any], excluded_items: Collection[tuple[int, Any]] = ()
) -> dict[str, Any]:
    """Return the leaves by name. `excluded_items` are pairs of a container's id and a key."""

    def get_children(value: Any) -> dict[Any, Any] | None:
        children = _get_argument_children(value)
        return children and {
            key: child for key, child in children.items() if (id(value), key) not in excluded_items
        }

    return _name_uniquely(
        [leaf for name, value in arguments.items() for leaf in _leaves(value, name, get_children)]
    )


def _flatten_attributes(containers: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    return {
        f"{name}.{attribute_name}": attribute
        for name, container in containers
        if is_rebuildable(container)
        for attribute_name, attribute in get_extra_attributes(container).items()
    }


def _require_no_tensor_attributes(name: str, container: Any) -> None:
    """Raise `UsageError` for a tensor in an attribute that does not store `container`'s items."""
    if not (attributes := get_extra_attributes(container)):
        return
    items = () if is_rebuildable(container) else _leaves(container, name)
    item_ids = {id(leaf) for _, leaf in items}
    for attribute_name, attribute in attributes.items():
        for path, value in iterate_references(f"{name}.{attribute_name}", attribute):
            if isinstance(value, Tensor) and id(value) not in item_ids:
                raise create_hidden_tensor_error(name, container, path)


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in flatten_state(value))


def _find_dict_entries(
    containers: Sequence[tuple[str, Any]],
    items_before: Mapping[int, dict[Any, Any]],
    result_leaves: Sequence[Any],
) -> dict[str, StoredEntry]:
    """Return the items that were added to the dicts, or that replaced a constant with another."""
    entries = []
    for index, before in items_before.items():
        name, container = containers[index]
        is_scratch = _has_tensor(before)
        for key, value in (_get_argument_children(container) or {}).items():
            previous = before.get(key, UNSET)
            if value is previous or previous is None:
                continue
            if previous is UNSET or not _has_tensor((previous, value)):
                stored = [contains_value(result_leaves, leaf) for _, leaf in _leaves(value, name)]
                is_returned = previous is UNSET and bool(stored) and all(stored)
                item = index, key, value
                entry = StoredEntry(flatten_state(value), is_scratch, item, is_returned)
                entries.append((f"{name}_{key}", entry))
    return _name_uniquely(entries)


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, Tensor):
        return next(tensors)
    children = _get_argument_children(value)
    if children is None:
        return value
    filled = {key: _with_tensors(child, tensors) for key, child in children.items()}
    if isinstance(value, Mapping | tuple | list):
        return rebuild_container(value, filled)
    duplicate = copy(value)
    for key, child in filled.items():
        object.__setattr__(duplicate, key, child)
    return duplicate


def _results(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    for label, leaf in _leaves(value, name, _children):
        if isinstance(leaf, Tensor):
            yield label or "output", torch.view_as_real(leaf) if leaf.is_complex() else leaf
        elif isinstance(leaf, _NUMBERS):
            yield label or "output", torch.tensor(leaf)
        elif hasattr(leaf, "__dict__") and not callable(leaf):
            public = {key: each for key, each in vars(leaf).items() if not key.startswith("_")}
            yield from _results(public, label)
        elif not isinstance(leaf, str | None | torch.dtype | torch.device):
            raise ExportError(
                f"the model returns a {type(leaf).__name__} as {label or 'its result'!r}, which a "
                "file cannot; return tensors, in tuples, lists, dicts or dataclasses"
            )


def to_array(tensor: Tensor) -> Array:
    """bfloat16, which NumPy lacks, is widened."""
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return wide.numpy(force=True).copy()


def unique_names(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    seen = set(taken)
    unique = []
    for name in (re.sub(r"\W", "_", each) for each in names):
        choices = (f"{name}_{index}" if index else name for index in itertools.count())
        unique.append(next(choice for choice in choices if choice not in seen))
        seen.add(unique[-1])
    return unique


def renamed(
    own: list[str], given: Sequence[str], flag: str, taken: Sequence[str] = ()
) -> list[str]:
    if given and len(given) != len(own):
        raise UsageError(f"{flag} needs one name for each of {own}, not {list(given)}")
    if unique_names(given, taken) != list(given):
        raise UsageError(f"{flag} needs names of letters, digits and _ that nothing else has")
    return list(given or own)


def _kept(results: list[tuple[str, Tensor]], wanted: Sequence[str]) -> list[tuple[str, Tensor]]:
    found = {str(k): each for k, each in enumerate(results)} | {r[0]: r for r in results}
    if unknown := [name for name in wanted if name not in found]:
        raise UsageError(
            f"--keep-outputs names {unknown[0]!r}, but the outputs are {[n for n, _ in results]}"
        )
    return [found[name] for name in wanted] or results


class Signature:
    """The example's tensors in the order of `forward`'s arguments; the rest stay as they are."""

    def __init__(self, forward: Callable[..., Any], example: Any, interface: Interface) -> None:
        self._interface = interface
        self.named_sizes: dict[str, int] = {}
        """The example's, of fixed axes too."""
        self._embedded: dict[int, Embedding] = {}
        self._parameters = signature_of(forward)
        self._by_keyword = isinstance(example, Mapping)
        self._bound = self._bind(example, "the example")
        containers = list(_iterate_containers(dict(self._bound.arguments), ""))
        for name, container in containers:
            _require_no_tensor_attributes(name, container)
        self._objects = create_object_arguments(self.constants() | _flatten_attributes(containers))
        tensors = list(self._tensors(self._bound))
        if not tensors:
            raise UsageError("the example holds no tensor")
        self._arguments = [argument for argument, _, _ in tensors]
        self._own_names = unique_names([name for _, name, _ in tensors])
        self.names = renamed(self._own_names, interface.input_names, "--input-names")
        self.example = [tensor for _, _, tensor in tensors]
        for name, tensor in zip(self.names, self.example, strict=True):
            if (
                tensor.is_complex()
                or tensor.dtype == torch.bfloat16
                or tensor.layout != torch.strided
            ):
                raise UsageError(f"input {name!r} must be a dense, real tensor, and not bfloat16")

    def _bind(self, example: Any, what: str) -> inspect.BoundArguments:
        try:
            if isinstance(example, Mapping):
                return self._parameters.bind(**example)
            return self._parameters.bind(
                *example if isinstance(example, tuple | list) else [example]
            )
        except TypeError as error:
            parameters = self._parameters.format(quote_annotation_strings=False)
            raise UsageError(f"{what} does not fit forward{parameters}: {error}") from None

    def _tensors(self, bound: inspect.BoundArguments) -> Iterator[tuple[str, str, Any]]:
        for argument, value in bound.arguments.items():
            is_keywords = (
                self._parameters.parameters[argument].kind is inspect.Parameter.VAR_KEYWORD
            )
            for name, leaf in _leaves(value, "" if is_keywords else argument):
                if isinstance(leaf, Tensor):
                    yield argument, name, leaf

    def constants(self, example: Any = None) -> dict[str, Any]:
        """The arguments that are not tensors, and so are fixed in the file."""
        bound = self._bound if example is None else self._bind(example, "a sample")
        leaves = _flatten_arguments(bound.arguments).items()
        return {name: leaf for name, leaf in leaves if not isinstance(leaf, Tensor | None)}

    def arrays_of(self, sample: Any) -> list[Array]:
        """A sample, given in the form of the example."""
        bound = self._bind(sample, "a sample")
        for argument, value in bound.arguments.items():
            if isinstance(value, np.ndarray):
                bound.arguments[argument] = torch.tensor(value)
        tensors = [to_array(tensor) for _, _, tensor in self._tensors(bound)]
        if len(tensors) != len(self.names):
            raise UsageError(
                f"a sample holds {len(tensors)} tensors, but the example holds {len(self.names)}"
            )
        return [
            self._embedded[k].undone(a) if k in self._embedded else a for k, a in enumerate(tensors)
        ]

    def embed(self, position: int, spec: InputSpec, embedding: Embedding) -> InputSpec:
        """From now on this input is an image's bytes."""
        self._embedded[position] = embedding
        self.example[position] = torch.tensor(embedding.undone(to_array(self.example[position])))
        shape = tuple(spec.shape[k] for k in embedding.order)
        return InputSpec(name=spec.name, dtype="uint8", shape=shape)

    @property
    def argument_count(self) -> int:
        return len(self._bound.args) + len(self._bound.kwargs)

    def call(self, model: nn.Module, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
        with self.restore_objects():
            result = self._call_model(model, self._build_arguments(tensors))
            for argument in self._objects:
                argument.find_cache_entries()  # raises for any other mutation
            return _kept(list(_results(result, "")), self._interface.keep_outputs)

    @contextmanager
    def restore_objects(self) -> Iterator[None]:
        """On exit, undo the mutations of the arguments that are passed by reference."""
        try:
            yield
        finally:
            for argument in self._objects:
                argument.restore_state()

    def record_call(
        self, model: nn.Module, tensors: Sequence[Tensor], entries: Mapping[str, StoredEntry]
    ) -> tuple[list[tuple[str, Tensor]], RecordedCall]:
        """Return the results of `call`, and what the call did to the arguments.

        The dicts also hold the `entries` of an earlier call. Call this within `restore_objects`.
        """
        arguments = self._build_arguments(tensors)
        containers = list(_iterate_containers(arguments, ""))
        leaves_before = _flatten_arguments(arguments) | _flatten_attributes(containers)
        items_before = {
            index: _get_argument_children(container) or {}
            for index, (_, container) in enumerate(containers)
            if isinstance(container, Mapping)
        }
        for index, key, value in filter(None, (entry.dict_item for entry in entries.values())):
            containers[index][1][key] = value
        result = self._call_model(model, arguments)
        named_outputs = list(_results(result, ""))
        result_leaves = [leaf for _, leaf in (*_leaves(result, ""), *named_outputs)]
        stored_entries = _find_dict_entries(containers, items_before, result_leaves)
        excluded_items = {
            (id(containers[entry.dict_item[0]][1]), entry.dict_item[1])
            for entry in stored_entries.values()
            if entry.dict_item and not entry.is_returned
        }
        for argument in self._objects:
            stored_entries |= argument.find_cache_entries()
        leaves_after = _flatten_arguments(arguments, excluded_items) | _flatten_attributes(
            containers
        )
        outputs = [tensor for _, tensor in named_outputs]
        call = RecordedCall(leaves_before, leaves_after, result_leaves, outputs, stored_entries)
        return _kept(named_outputs, self._interface.keep_outputs), call

    def _build_arguments(self, tensors: Sequence[Tensor]) -> Any:
        """Return the example's arguments by name, in new containers that hold `tensors`."""
        own = (
            self._embedded[k].applied(t) if k in self._embedded else t
            for k, t in enumerate(tensors)
        )
        return _with_tensors(dict(self._bound.arguments), own)

    def _call_model(self, model: nn.Module, arguments: Any) -> Any:
        bound = inspect.BoundArguments(self._parameters, arguments)
        args, kwargs = bound.args, bound.kwargs
        if self._by_keyword:  # decorators and hooks may look arguments up by name
            args, kwargs = (), dict(zip(arguments, args, strict=False)) | kwargs
        return model(*args, **kwargs)

    def specs(self, dynamic: Dynamic | None) -> list[InputSpec]:
        dynamic = dynamic or {}
        if unknown := set(dynamic) - {*self.names, *self._own_names, *self._arguments}:
            raise UsageError(
                f"free axes are given for {min(unknown)!r}, but the inputs are {self.names}"
            )
        axes: dict[str, Axis] = {}
        sizes = self.named_sizes
        shapes = []
        rules = self._interface.multiple_of
        for tensor, *aliases in zip(
            self.example, self.names, self._own_names, self._arguments, strict=True
        ):
            name = aliases[0]
            shape: list[int | str] = list(tensor.shape)
            for position, given in next((dynamic[a] for a in aliases if a in dynamic), {}).items():
                axis = _axis(given)
                if not -tensor.ndim <= position < tensor.ndim:
                    raise UsageError(
                        f"input {name!r} has {tensor.ndim} axes, so no axis {position}"
                    )
                size = tensor.shape[position]
                if sizes.setdefault(axis.name, size) != size:
                    raise UsageError(
                        f"axis {axis.name!r} is both {sizes[axis.name]} and {size} in the example"
                    )
                if not axis.allows(size):
                    raise UsageError(f"the example's {axis.name} of {size} is outside its range")
                if size % rules.get(axis.name, 1):
                    raise UsageError(f"{axis.name} is {size}, not a multiple of {rules[axis.name]}")
                known = axes.get(axis.name, axis)
                high = min(filter(None, (known.high, axis.high)), default=None)
                axes[axis.name] = Axis(name=axis.name, low=max(known.low, axis.low), high=high)
                shape[position] = axis.name
            shapes.append(shape)
        for name, step in rules.items():
            if name not in axes:
                raise UsageError(f"--multiple-of names {name!r}, but the axes are {list(axes)}")
            low, high = axes[name].low, axes[name].high
            axes[name] = Axis(
                name=name, low=low + -low % step, high=high and high - high % step, multiple=step
            )

        def dimension(dim: int | str) -> int | Axis:
            if isinstance(dim, int):
                return dim
            return sizes[dim] if axes[dim].low == axes[dim].high else axes[dim]

        return [
            InputSpec(
                name=name,
                dtype=str(tensor.dtype).removeprefix("torch."),
                shape=tuple(map(dimension, shape)),
            )
            for name, tensor, shape in zip(self.names, self.example, shapes, strict=True)
        ]


def _axis(given: Any) -> Axis:
    match given:
        case str(name) if name.isidentifier():
            return Axis(name=name)
        case (str(name), int(low), int() | None as high) if 1 <= low <= (high or low):
            return _axis(name).model_copy(update={"low": low, "high": high})
    raise UsageError(
        f"a free axis is a name or (name, low, high) with 1 <= low <= high, not {given!r}"
    )
