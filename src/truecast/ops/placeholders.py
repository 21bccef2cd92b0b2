"""Detecting a placeholder: a function that stands for an operator without computing it.

The function runs on several inputs, so the result does not depend on how it is written.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor

from truecast.errors import ExportError

_Function = Callable[..., Sequence[Tensor]]
_FLOAT_SCALES = (1.0, 1e-3, 1e3, 1e30)
_INTEGER_SCALES = (2**12, 2**40)
_NON_FINITE_VALUES = (torch.nan, torch.inf, -torch.inf)
_MIN_TRIAL_COUNT = 2


class Behavior(Enum):
    COMPUTED = auto()
    CONSTANT = auto()
    IDENTITY = auto()
    UNKNOWN = auto()


def create_placeholder_error(op_name: str, behavior: Behavior) -> ExportError:
    symptom = (
        "it returns its input unchanged"
        if behavior is Behavior.IDENTITY
        else "an output does not depend on the values of its inputs"
    )
    return ExportError(
        f"the node {op_name} has only a placeholder in PyTorch: {symptom}, so no file could be "
        "checked.\nTo fix it: write its maths in plain PyTorch, in forward or in a function that "
        f"you pass with --plugin-implementation {op_name}=FILE.py:NAME."
    )


@contextmanager
def _make_deterministic(seed: int) -> Iterator[None]:
    """Seed the global generators, and have PyTorch fill uninitialized memory."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices))
        stack.callback(
            torch._C._set_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for index in devices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.dtype == torch.bool or tensor.is_floating_point() or tensor.is_complex())


def _generate_variants(tensor: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield tensors like `tensor`. The first ones stay in its range, as they may be indices."""

    def draw_uniform() -> Tensor:
        return torch.rand(tensor.shape, generator=generator).to(tensor.device)

    yield tensor
    is_mask = tensor.dtype == torch.bool
    yield draw_uniform() < 0.5 if is_mask else (tensor * draw_uniform()).to(tensor.dtype)
    yield torch.zeros_like(tensor)
    yield torch.ones_like(tensor)
    for scale in _FLOAT_SCALES:
        for offset in (0.0, 0.5, 1.0):  # positive, mixed and negative values
            if tensor.is_floating_point():
                magnitude = min(scale, torch.finfo(tensor.dtype).max)
                yield ((draw_uniform() - offset) * magnitude).to(tensor.dtype)
            else:
                yield tensor if offset else (draw_uniform() * 2 * min(scale, 50)).to(tensor.dtype)
    for value in _NON_FINITE_VALUES:
        yield torch.full_like(tensor, value) if tensor.is_floating_point() else tensor
    for scale in _INTEGER_SCALES:
        for sign in (1, -1):
            if _is_integer(tensor):
                limits = torch.iinfo(tensor.dtype)
                yield torch.full_like(tensor, max(limits.min, min(sign * scale, limits.max)))
            else:
                yield tensor


def _are_equal(left: Tensor, right: Tensor) -> bool:
    """NaN equals everything: it is uninitialized memory, or zero times an overflow."""
    if left.numel() != right.numel():
        return False
    left, right = left.to_dense().flatten(), right.to_dense().flatten().to(left)
    return bool(((left == right) | left.isnan() | right.isnan()).all())


def _is_copy(output: Tensor, source: Tensor) -> bool:
    """Return whether `output` has the values of `source`, its NaNs included."""
    if not _are_equal(output, source):
        return False
    return bool(output.to_dense().flatten()[source.to(output).isnan().flatten()].isnan().all())


def _run_trial(function: _Function, inputs: Sequence[Tensor], seed: int = 0) -> list[Tensor] | None:
    try:
        with _make_deterministic(seed), torch.no_grad():
            return [tensor.clone() for tensor in function(*map(Tensor.clone, inputs))]
    except Exception:  # the user's code may reject generated values
        return None


def _classify_by_values(
    function: _Function, inputs: Sequence[Tensor], is_explicit: bool
) -> Behavior:
    generator = torch.Generator().manual_seed(0)
    variants = [_generate_variants(tensor, generator) for tensor in inputs]
    first_outputs: Sequence[Tensor] = ()
    constant_indices: set[int] = set()
    is_identity, trial_count = not is_explicit, 0
    for trial in zip(*variants, strict=True) if inputs else [()] * _MIN_TRIAL_COUNT:
        if (outputs := _run_trial(function, trial)) is None:
            continue
        if not trial_count:
            first_outputs, constant_indices = outputs, set(range(len(outputs)))
        trial_count += 1
        is_finite = all(tensor.isfinite().all() for tensor in trial)
        constant_indices = {
            index
            for index, (output, first) in enumerate(zip(outputs, first_outputs, strict=False))
            if index in constant_indices
            # Zero times NaN is an arbitrary value once it is cast to an integer.
            if _are_equal(output, first) or (not is_finite and _is_integer(output))
        }
        is_identity &= all(any(_is_copy(output, x) for x in trial) for output in outputs)
        is_partly_constant = len(constant_indices) < len(outputs)
        if not is_identity and (not constant_indices or (is_explicit and is_partly_constant)):
            return Behavior.COMPUTED
    if trial_count < _MIN_TRIAL_COUNT or not first_outputs:
        return Behavior.UNKNOWN
    return Behavior.CONSTANT if constant_indices else Behavior.IDENTITY


def _computes_table(function: _Function, inputs: Sequence[Tensor]) -> bool:
    """Return whether the outputs are finite, deterministic and not all uniform, as anchors are."""
    first, second = (_run_trial(function, inputs, seed) or [] for seed in (0, 1))
    tables = [tensor.to_dense().flatten() for tensor in first]
    return (
        len(first) == len(second)
        and all(map(_are_equal, first, second, strict=True))
        and all(table.isfinite().all() for table in tables)
        and any((table != table[:1]).any() for table in tables)
    )


def _keeps_input_shapes(function: _Function, inputs: Sequence[Tensor]) -> bool:
    shapes = [tensor.shape for tensor in inputs]
    return all(output.shape in shapes for output in _run_trial(function, inputs) or ())


def classify_function(function: _Function, inputs: Sequence[Tensor], is_explicit: bool) -> Behavior:
    """Return CONSTANT if an output ignores the values of `inputs`, IDENTITY if all copy them.

    A function that `is_explicit`, one given to truecast as the implementation, needs only one
    output that depends on `inputs`, or may compute a table from their shapes.
    """
    inputs = [tensor.detach().to_dense() for tensor in inputs]
    behavior = _classify_by_values(function, inputs, is_explicit)
    if behavior is Behavior.CONSTANT and is_explicit and _computes_table(function, inputs):
        return Behavior.COMPUTED
    is_trivial = behavior in (Behavior.CONSTANT, Behavior.IDENTITY)
    if not is_trivial or all(size > 1 for tensor in inputs for size in tensor.shape):
        return behavior
    # Along an axis of size 1 a transpose or a sum is a copy, and a softmax is a constant.
    enlarged = [
        tensor.expand([max(size, 2) for size in tensor.shape]).contiguous()
        if tensor.numel()
        else tensor.new_ones([max(size, 2) for size in tensor.shape])
        for tensor in inputs
    ]
    enlarged_behavior = _classify_by_values(function, enlarged, is_explicit)
    if enlarged_behavior is not Behavior.UNKNOWN:
        return enlarged_behavior
    is_reshaping = behavior is Behavior.IDENTITY and not _keeps_input_shapes(function, inputs)
    return Behavior.UNKNOWN if is_reshaping else behavior
