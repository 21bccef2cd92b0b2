"""Where someone else's file first departs from the reference, going by values alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from truecast import memory
from truecast.capture.eager import Eager
from truecast.capture.probing import Probe
from truecast.checks.exact import compare
from truecast.search.diagnosis import ModuleDependencies, module_outputs
from truecast.spec import Array, Arrays
from truecast.targets.runnable import Runnable
from truecast.tools.against import FileModel

_FUSED = 3  # steps in a row whose results a file may rightly not have
_SHARE_OF_MEMORY = 0.7
_GLANCE = 256
_CONTROL_FLOW = {"If", "Loop", "Scan", "TensorIterator"}


def _inner_tensors(file: Runnable, inputs: Arrays) -> dict[str, Array]:
    inputs = file.adapter.fed(inputs) if file.adapter else inputs
    return dict(file.format.module("describe").inner_tensors(file.path, inputs))


def _floats(tensors: Mapping[str, object]) -> dict[str, Array]:
    arrays = {name: each for name, each in tensors.items() if isinstance(each, np.ndarray)}
    return {
        n: a.ravel().astype(np.float32)
        for n, a in arrays.items()
        if a.dtype.kind == "f" and a.size > 1
    }


def _is_among(wanted: Array, tensors: Iterable[Array]) -> bool:
    room = 1e-2 * np.abs(np.nan_to_num(wanted)).max()
    likely = (
        e for e in tensors if np.allclose(e[:_GLANCE], wanted[:_GLANCE], 0, room, equal_nan=True)
    )
    return any(not compare(wanted, each).problem for each in likely)


def _find_gap(names: Sequence[str], present: set[str]) -> str | None:
    """Return the first of a run of absent tensors that is too long for a fusion, or is the last."""
    starts = (k for k in range(len(names)) if present.isdisjoint(names[k : k + _FUSED + 1]))
    return next((names[index] for index in starts), None)


def first_departure(eager: Eager, file: Runnable, probe: Probe) -> str:
    is_file, dependencies = isinstance(eager.model, FileModel), ModuleDependencies()
    try:
        with memory.ceiling(_SHARE_OF_MEMORY):
            expected = _floats(
                _inner_tensors(eager.model.file.file, probe.inputs)
                if isinstance(eager.model, FileModel)
                else module_outputs(eager, probe, lambda _: True, dependencies)
            )
            by_size = defaultdict(list)
            for each in (
                *_floats(_inner_tensors(file, probe.inputs)).values(),
                *map(np.ravel, probe.inputs),
            ):
                by_size[each.size].append(each)
            operators = file.format.module("describe").describe(file.path).operators
    except Exception:  # its format, its runtime or the memory does not allow a look inside
        return ""
    names = list(expected)
    present = {name for name, array in expected.items() if _is_among(array, by_size[array.size])}
    if is_file:
        first = _find_gap(names, present)
    else:  # an absent output was fused away if a later one that depends on it is present
        informative = (name for name in present if np.ptp(expected[name]) != 0)
        correct = present | dependencies.find_upstream(informative)
        first = next((name for name in names if name not in correct), None)
    what = "tensor of the reference" if is_file else "module's output"
    earlier = names if first is None else names[: names.index(first)]
    last = next((name for name in reversed(earlier) if name and name in present), None)
    # The empty name is the model's own. A tensor in a subgraph is absent without being wrong.
    if not first or not _CONTROL_FLOW.isdisjoint(operators):
        return f" The difference arises after {last!r}, which is still in the file." if last else ""
    before = f"; {last!r} is still there" if last else ""
    return f" The first {what} that is not in the file is {first!r}{before}."
