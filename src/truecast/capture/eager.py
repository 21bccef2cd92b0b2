"""The untouched model, run by PyTorch: the reference for every check."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from truecast.capture.argument_caches import require_stateless_entries
from truecast.capture.argument_writes import (
    RecordedCall,
    StoredEntry,
    has_same_values,
    require_no_lost_writes,
)
from truecast.capture.data_flow import DataFlowTracker
from truecast.capture.devices import Placement
from truecast.capture.embedding import Embedding
from truecast.capture.empty_selections import EmptySelectionTracker
from truecast.capture.frames import place_of_error
from truecast.capture.signature import Dynamic, Signature, renamed, to_array, unique_names
from truecast.capture.state import ModelState, without_autocast
from truecast.checks.exact import compare
from truecast.checks.values import nudged
from truecast.data.images import Frame
from truecast.errors import ExportError, TruecastError, UsageError, summarize
from truecast.settings import Interface
from truecast.sources.without_cuda import is_about_cuda, without_cuda
from truecast.spec import Array, Arrays, free_axes, sizes_of

_NUDGES = 3
_NUDGES_OF_TIES = 12  # a draw turns a given near tie only about one time in three
_ACCUMULATING = re.compile("conv|mm|norm|sum|mean|var|softmax|attention|linalg")
_TIE_ORDER_IS_OPEN = re.compile("::(topk|sort|kthvalue|mode|median|nanmedian|nms)$")


class Rejected(Exception):
    """The eager model does not take this input."""


class Eager:
    """Every call starts from the state in which the model was handed over."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        dynamic: Dynamic | None,
        interface: Interface,
        device: str = "cpu",
        embedding: Embedding | None = None,
    ) -> None:
        self.model = model
        self.plugins = interface.plugins
        self.device = device
        self._placement = Placement(model, device)
        self.signature = Signature(model.forward, example, interface)
        self.own_inputs = self.signature.specs(dynamic)
        self.inputs = list(self.own_inputs)
        for position, spec in enumerate(self.inputs):
            if embedding and Frame.of(spec):
                self.inputs[position] = self.signature.embed(position, spec, embedding)
        self.axes = free_axes(self.inputs)
        self.example = [to_array(tensor) for tensor in self.signature.example]
        self.example_sizes = sizes_of(self.inputs, [each.shape for each in self.example])
        self.autocasts: list[str] = []
        self.changes_inputs = False
        self._returned_names: dict[tuple[object, ...], list[str]] = {(): []}
        """For each accepted combination of mutated arguments, those that must be returned."""
        self.names_cuda = False
        """Its code asks for a GPU, and gets the CPU."""
        self._state = ModelState(model)
        try:
            start = time.perf_counter()
            results = self._call(self.example)
            self.first_seconds = time.perf_counter() - start
            self.result_names = [name for name, _ in results]
            self.example_outputs = [to_array(tensor) for _, tensor in results]
        except Rejected as rejection:
            raise UsageError(f"the model itself fails on the example: {rejection}") from rejection
        finally:
            self._state.restore()
        if not self.result_names:
            raise ExportError("the model returns no tensor")
        taken = self.signature.names
        own = unique_names(self.result_names, taken)
        self.output_names = renamed(own, interface.output_names, "--output-names", taken)

    @contextmanager
    def _placed(self) -> Iterator[None]:
        with self._placement.in_place(), without_cuda() if self.names_cuda else nullcontext():
            yield

    @contextmanager
    def _restore_state(self) -> Iterator[None]:
        try:
            with self.signature.restore_objects():
                yield
        finally:
            self._state.restore()

    def _record_call(
        self, inputs: Arrays, entries: Mapping[str, StoredEntry]
    ) -> RecordedCall | None:
        """Return None if the model rejects `inputs` or `entries`."""
        tensors = [torch.tensor(array, device=self.device) for array in inputs]
        try:
            with without_autocast(self.autocasts), self._placed():
                return self.signature.record_call(self.model, tensors, entries)[1]
        except TruecastError:
            raise
        except Exception:
            return None

    def _call(self, inputs: Arrays, tracks_writes: bool = False) -> list[tuple[str, Tensor]]:
        tensors = [torch.tensor(each, device=self.device) for each in inputs]
        tracker = DataFlowTracker(tensors) if tracks_writes else None
        try:
            with (
                self.signature.restore_objects(),
                without_autocast(self.autocasts),
                self._placed(),
                tracker or nullcontext(),
            ):
                results, call = self.signature.record_call(self.model, tensors, {})
        except TruecastError:
            raise
        except Exception as error:
            if self.device == "cpu" and is_about_cuda(error) and not self.names_cuda:
                self.names_cuda = True
                self._state.restore()
                return self._call(inputs, tracks_writes)
            place = place_of_error(error, self.model)
            raise Rejected(summarize(error) + (f", at {place}" if place else "")) from error
        originals = [torch.tensor(array) for array in inputs]
        written_indices = [
            index
            for index, (tensor, original) in enumerate(zip(tensors, originals, strict=True))
            if tensor._version or not has_same_values(tensor, original)
        ]
        self.changes_inputs |= bool(written_indices)
        entries = call.find_unreturned_entries()
        mutation = (*written_indices, *call.find_reassigned_names(), *((name,) for name in entries))
        returned_names = self._returned_names.get(mutation)
        if tracker:
            returned_names = require_no_lost_writes(call, tensors, originals, tracker)
            if entries:
                self._state.restore()
                require_stateless_entries(
                    self.inputs, inputs, self._record_call, self._restore_state
                )
            self._returned_names[mutation] = returned_names
        elif returned_names is None or not call.returns_leaves(returned_names):
            # Tracking is slow, so it is repeated only if an output equalled the state by chance.
            self._state.restore()
            self._call(inputs, tracks_writes=True)
        return results

    def __call__(self, inputs: Arrays) -> list[Array]:
        try:
            results = self._call(inputs)
            if (names := [name for name, _ in results]) != self.result_names:
                raise ExportError(
                    f"the model returns {self.result_names} for the example but {names} for "
                    f"inputs of shape {[list(each.shape) for each in inputs]}; a file has a fixed "
                    "set of outputs, so stack or concatenate those whose number varies"
                )
            return [to_array(tensor) for _, tensor in results]
        finally:
            self._state.restore()

    def find_fill_outputs(self, inputs: Arrays, includes_constants: bool) -> set[str]:
        """Return the outputs that hold only the padding of a selection that is empty on `inputs`.

        `includes_constants` adds uniform tensors that nothing was written to, as by a loop over
        that selection.
        """
        tensors = [torch.tensor(array, device=self.device) for array in inputs]
        tracker = EmptySelectionTracker(tensors)
        with self._restore_state():
            with without_autocast(self.autocasts), self._placed(), tracker:
                results = self.signature.call(self.model, tensors)
            return {
                name
                for name, (_, tensor) in zip(self.output_names, results, strict=True)
                if tracker.is_fill(tensor) or (includes_constants and tracker.is_unwritten(tensor))
            }

    def require_repeatable(self, inputs: Arrays, outputs: Arrays) -> None:
        """No file can stand for a model whose answer depends on chance or on earlier calls."""

        def changed() -> bool:
            return any(compare(*pair).problem for pair in zip(outputs, self(inputs), strict=True))

        self._call(self.example)
        if not changed():
            return
        if changed():
            raise ExportError(
                "the model gives different answers to the same input, even in eval mode; pass its "
                "random numbers in as an input, or turn its sampling or dropout off"
            )
        raise ExportError(
            "the model's answer depends on its earlier calls; pass its state in as an input "
            "and return the new state, or call it once first if it initialises itself"
        )

    @contextmanager
    def bare(self, inputs: Arrays) -> Iterator[Callable[[], object]]:
        """The call, for timing. Like a runtime's, it goes from the CPU's memory and back to it."""
        tensors = [torch.tensor(each) for each in inputs]

        def call() -> object:
            arguments = [tensor.to(self.device, copy=self.changes_inputs) for tensor in tensors]
            results = self.signature.call(self.model, arguments)
            return [tensor.cpu() for _, tensor in results]

        try:
            with self._placed():
                yield call
        finally:
            self._state.restore()

    def under_rounding(self, inputs: Arrays) -> Iterator[list[Array]]:
        """The model's answers after changes that are no larger than rounding errors."""
        has_ties = False
        for seed in range(_NUDGES_OF_TIES + 1):
            if seed > _NUDGES and not has_ties:
                return
            try:
                with _OtherRounding(seed) as rounding:
                    outputs = self([nudged(each, seed) for each in inputs] if seed else inputs)
            except Rejected:
                continue
            has_ties |= rounding.has_ties
            yield outputs


class _OtherRounding(TorchDispatchMode):
    """Sums are taken in float64, and ties whose order PyTorch leaves open fall another way."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_ties = False
        self._in_float64 = seed == 0
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func._schema.name
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if {each.dtype for each in tensors if each.is_floating_point()} != {torch.float32}:
            return func(*args, **kwargs)
        if _TIE_ORDER_IS_OPEN.search(name) and not kwargs.get("stable"):
            self.has_ties = True
            at = int(name == "torchvision::nms")  # its scores come second
            noise = torch.rand(args[at].shape, generator=self._generator).to(args[at].device)
            noise = noise * 2e-6 - 1e-6
            args = [*args[:at], args[at] * (1 + noise) + noise * 1e-24, *args[at + 1 :]]
        elif self._in_float64 and not func._schema.is_mutable and _ACCUMULATING.search(name):
            args, kwargs = _cast((args, kwargs), torch.float32, torch.float64)
            return _cast(func(*args, **kwargs), torch.float64, torch.float32)
        return func(*args, **kwargs)


def _cast(tree: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return tree_map_only(
        Tensor, lambda each: each.to(target) if each.dtype == source else each, tree
    )
