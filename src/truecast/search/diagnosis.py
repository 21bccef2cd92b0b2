"""Finding where a file first departs from eager PyTorch."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from functools import cache, reduce
from operator import or_
from typing import Any

import onnx_ir as ir
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from truecast.capture.coverage import recording_lines
from truecast.capture.eager import Eager
from truecast.capture.frames import Place
from truecast.capture.probing import Probe
from truecast.capture.program import Capture
from truecast.capture.signature import to_array
from truecast.checks.exact import compare
from truecast.spec import Array
from truecast.targets.onnx.taps import Tap, nested_modules, places_between, taps, with_tap

_MOST_LINES = 4
_MAX_SEARCH_COUNT = 4
_READS_ONLY_SHAPE = re.compile("::new_|_like$")


def untraced_line(eager: Eager, capture: Capture, probe: Probe, passed: Probe | None) -> str | None:
    """A trace replaces some functions, so lines that ran for a probe that passed do not count."""
    with recording_lines() as lines:
        eager(probe.inputs)
    with recording_lines() as usual:
        if passed:
            eager(passed.inputs)
    missed = lines.difference(usual, *(path.lines for path in capture.paths))
    if not missed:
        return None
    return (
        f"For this input the model runs {Place(*min(missed))}, which no trace reached.\nTo fix it: "
        "make the condition before that line a plain test of sizes or values."
    )


class ModuleDependencies(TorchDispatchMode):
    """Records from which modules' outputs each module's output is computed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._bits: dict[str, int] = {}
        self._module_masks: dict[str, int] = {}
        self._tensor_masks: Any = WeakIdKeyDictionary()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, mask = func(*args, **(kwargs or {})), 0
        if not _READS_ONLY_SHAPE.search(func._schema.name):
            for tensor in _find_tensors((args, kwargs)):
                mask |= self._tensor_masks.get(tensor, 0)
        for tensor in _find_tensors(result):
            self._tensor_masks[tensor] = mask
        return result

    def record_output(self, module: str, output: Tensor) -> None:
        self._bits[module] = 1 << len(self._bits)
        mask = self._tensor_masks.get(output, 0) | self._bits[module]
        self._module_masks[module] = self._tensor_masks[output] = mask

    def find_upstream(self, modules: Iterable[str]) -> set[str]:
        """Return `modules` and those that their outputs depend on."""
        mask = reduce(or_, (self._module_masks[module] for module in modules), 0)
        return {module for module, bit in self._bits.items() if mask & bit}


def _find_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def module_outputs(
    eager: Eager,
    probe: Probe,
    wanted: Callable[[str], bool],
    dependencies: ModuleDependencies | None = None,
) -> dict[str, Any]:
    """What each module that returns one tensor first returned, as an array if it is wanted."""
    outputs: dict[str, Any] = {}
    with ExitStack() as stack:
        for path, module in eager.model.named_modules():

            def record(_module: Any, _inputs: Any, output: Any, path: str = path) -> None:
                if isinstance(output, Tensor) and path not in outputs:
                    outputs[path] = to_array(output) if wanted(path) else None
                    if dependencies:
                        dependencies.record_output(path, output)

            stack.enter_context(module.register_forward_hook(record))
        with dependencies or nullcontext():
            eager(probe.inputs)
    return outputs


def first_departure(
    eager: Eager,
    model: ir.Model,
    probe: Probe,
    run: Callable[[ir.Model], Array | None],
    is_of_values: bool,
) -> str:
    """A binary search, with one module's output exposed at a time, to leave the fusions alone.

    `run` returns None where the runtime fails, which is the fault unless `is_of_values`.
    """
    comparable = module_outputs(eager, probe, lambda _: False)
    points = [tap for tap in taps(model.graph) if tap.module in comparable]

    @cache
    def departs(tap: Tap) -> bool | None:
        """Return None if the module's output cannot be exposed."""
        reference = module_outputs(eager, probe, tap.module.__eq__)[tap.module]
        if (actual := run(with_tap(model, tap))) is None:
            return None if is_of_values else True
        return compare(reference, actual).problem is not None

    first = 0
    for _ in range(_MAX_SEARCH_COUNT):
        first = bisect_left(points, True, first, key=lambda tap: departs(tap) is not False)
        if first == len(points) or departs(points[first]):
            break
        del points[first]
    else:
        return "Its modules' outputs cannot be compared.\nTo fix it: try another target."
    if not points and nested_modules(model.graph):
        return (
            "Its modules run in a loop or a branch, where their outputs cannot be compared.\n"
            "To find the cause: export it with fixed sizes, those of this input."
        )
    start = points[first - 1].position + 1 if first else 0
    stop = points[first].position + 1 if first < len(points) else len(model.graph)
    module = points[first].module if first < len(points) else type(eager.model).__name__
    text = f"The first module whose output departs is {module!r}"
    text += f"; that of {points[first - 1].module!r} still matches." if first else "."
    if places := places_between(model.graph, start, stop)[:_MOST_LINES]:
        text += f" The steps in between come from {', '.join(map(str, places))}."
    return f"{text}\nTo fix it: write that step with other operators, or try another target."
