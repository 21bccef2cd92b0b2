"""The calls of torch functions during a trace, with those that need it handled another way."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from truecast.capture.arrays import TracedArray, without_arrays
from truecast.capture.frames import caller
from truecast.capture.gradients import below_autograd
from truecast.capture.identities import settled
from truecast.capture.lessons import Retrace
from truecast.capture.loops import Origin
from truecast.capture.rewrites import REWRITES
from truecast.capture.rewrites.sizes import is_free
from truecast.capture.sequences import Collected, SymbolicSequence
from truecast.capture.shortening import with_short_sizes
from truecast.capture.trace import Trace

KEPT_SYMBOLIC = "A size or value that Python needed as a plain number is computed in the file"
_THROUGH_NUMPY = "NumPy code is traced as tensor operations"


def _axis_as_dim(kwargs: dict[str, Any]) -> dict[str, Any]:
    """PyTorch's functions also take NumPy's name for it."""
    return {"dim" if key == "axis" else key: value for key, value in kwargs.items()}


class TracedFunctions(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        collector = trace.collector
        self._collecting: dict[Any, Callable[..., Tensor]] = {
            torch.stack: collector.stack,
            torch.cat: collector.cat,
            torch.concat: collector.cat,
            torch.concatenate: collector.cat,
            torch._C._nn.pad_sequence: collector.pad_sequence,
        }
        self._handlers: dict[str, Callable[..., Any]] = {
            "__bool__": trace.decide_on_tensor,
            "is_nonzero": trace.decide_on_tensor,
            "equal": self._equal,
            "allclose": lambda *a, **k: trace.decide_on_tensor(torch.isclose(*a, **k).all()),
            "__contains__": lambda x, item: trace.decide_on_tensor((x == item).any()),
            "__setitem__": self._assign,
            "__int__": self._as_number,
            "__float__": self._as_number,
            "__index__": self._as_number,
            "__array__": self._as_number,
            "__format__": lambda *_: trace.text_tracker.create_text("tensor"),
            "numpy": self._numpy,
            "squeeze": self._squeeze,
            "unbind": self._unbind,
            "split": self._split,
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        trace = self._trace
        if trace.pending:
            raise trace.pending
        kwargs = kwargs or {}
        if trace.lessons.shadowed:
            for items in (each for each in args if isinstance(each, Collected)):
                items.check_read()
            args = [each.copy() if isinstance(each, Collected) else each for each in args]
            args, kwargs = without_arrays((args, kwargs))
        if func in self._collecting and args and trace.collector.repeats(args[0]):
            return trace.tagged(self._collecting[func](*args, **_axis_as_dim(kwargs)))
        if isinstance(result := self._call(func, args, kwargs), torch.SymBool):
            return settled(trace, result, caller())
        if func in (torch.nn.functional.pad, torch.nn.functional.interpolate):
            result = with_short_sizes(trace, result)
        if trace.loops and trace.is_tagging:
            self._tag(result, tree_leaves((args, kwargs)))
        return result

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        handler = self._handlers.get(getattr(func, "__name__", ""))
        is_operator = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        named = _axis_as_dim(kwargs)
        if (
            handler
            and not is_operator
            and (result := handler(*args, **named)) is not NotImplemented
        ):
            return result
        rewrite = REWRITES.get(func)
        if rewrite and (result := rewrite(*args, **named)) is not NotImplemented:
            self._trace.report("operator", (rewrite.__doc__ or "").splitlines()[0].rstrip("."))
            return result
        if func is torch.autograd.grad:
            self._trace.report("operator", "A gradient is computed by the steps of its formula")
            if not self._trace.lessons.differentiates:
                self._trace.lessons.differentiates = True
                raise Retrace
        is_recorded = self._trace.lessons.differentiates and (
            torch.is_grad_enabled() or func is torch.autograd.grad
        )
        has_tensors = is_recorded and any(isinstance(each, Tensor) for each in tree_leaves(args))
        with below_autograd() if has_tensors else nullcontext():
            return func(*args, **kwargs)

    def _tag(self, result: Any, arguments: list[Any]) -> None:
        trace = self._trace
        inherited = (
            trace.origins[each] for each in arguments if trace.collector.finished_loop(each)
        )
        origin = next(inherited, Origin(trace.running[-1]) if trace.running else None)
        for made in tree_leaves(result) if origin else ():
            if isinstance(made, Tensor) and not any(made is each for each in arguments):
                trace.origins[made] = origin

    def _as_number(self, *_: Any, **__: Any) -> Any:
        self._trace.need_shadows(KEPT_SYMBOLIC)
        return NotImplemented

    def _equal(self, input: Tensor, other: Tensor) -> bool:
        if input.ndim != other.ndim:
            return False
        sizes = zip(input.shape, other.shape, strict=True)
        is_alike = all(self._trace.decide_on(m == n) for m, n in sizes)
        return is_alike and self._trace.decide_on_tensor((input == other).all())

    def _assign(self, tensor: Tensor, index: Any, value: Any) -> Any:
        """PyTorch reads with a symbolic index, but does not write with one."""
        parts = index if isinstance(index, tuple) else (index,)
        numbers = [n for p in parts for n in ((p.start, p.stop) if isinstance(p, slice) else (p,))]
        if not any(map(is_free, numbers)) or any(isinstance(p, Tensor | list) for p in parts):
            return NotImplemented
        region = tensor[index]
        if isinstance(value, Tensor):
            region.copy_(value[(0,) * (value.ndim - region.ndim)])
        else:
            region.fill_(value)
        return None

    def _numpy(self, tensor: Tensor, force: bool = False) -> Any:
        self._trace.need_shadows(_THROUGH_NUMPY)
        return TracedArray(tensor)

    def _squeeze(self, input: Tensor, dim: Any = None, *more: int) -> Any:
        """Whether a free axis goes depends on its size, which makes it a branch."""
        axes = range(input.ndim) if dim is None else [dim, *more] if isinstance(dim, int) else dim
        if not input.ndim or not any(is_free(input.shape[axis]) for axis in axes):
            return NotImplemented
        ones = {axis % input.ndim for axis in axes if self._trace.decide_on(input.shape[axis] == 1)}
        for axis in sorted(ones, reverse=True):
            input = input.select(axis, 0)
        return input

    def _unbind(self, input: Tensor, dim: int = 0) -> Any:
        return self._trace.rows(input, dim) if is_free(input.shape[dim]) else NotImplemented

    def _split(self, tensor: Tensor, sizes: Any = None, dim: int = 0, **_: Any) -> Any:
        total = tensor.shape[dim]
        if isinstance(sizes, NumberList):
            ends = sizes.tensor.cumsum(0)

            def group(k: Any) -> Tensor:
                return tensor.index_select(dim, torch.arange(sizes[k]) + ends[k] - sizes.tensor[k])

            return SymbolicSequence(self._trace, sizes.length, group)
        if type(sizes) is int and is_free(total):

            def chunk(k: Any) -> Tensor:
                return torch.ops.aten.slice(tensor, dim, k * sizes, (k + 1) * sizes)  # type: ignore[no-any-return]

            return SymbolicSequence(self._trace, (total + sizes - 1) // sizes, chunk)
        return NotImplemented


class NumberList(SymbolicSequence):
    """What `tolist` gives for a tensor of no fixed length."""

    def __init__(self, trace: Trace, tensor: Tensor) -> None:
        super().__init__(trace, tensor.shape[0], lambda index: tensor[index].tolist())
        self.tensor = tensor
