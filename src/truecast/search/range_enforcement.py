"""Making a finished file raise in its stock runtime for shapes outside its range."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from truecast.capture.probing import Probe
from truecast.checks.exact import compare
from truecast.checks.store import save_arrays
from truecast.checks.values import tiled
from truecast.errors import CheckError, WorkerError
from truecast.search.candidates import Entry, Workshop
from truecast.spec import Array, InputSpec, Sizes, element_count, free_axes
from truecast.targets import Recipe
from truecast.targets.hardware import CPU
from truecast.targets.ranges import list_dynamic_constraints, list_graph_constraints

_MAX_ELEMENT_COUNT = 2**24  # of an input that is generated to violate a constraint

type _Shapes = tuple[tuple[int, ...], ...]
type _Results = dict[Path, list[Array] | str]


def enforce_ranges(
    pool: Workshop, candidate: Entry, inputs: Sequence[InputSpec], probes: Sequence[Probe]
) -> None:
    """Guard the file of `candidate` in place, so that it raises for shapes outside `inputs`.

    `inputs` may be narrower than the specs that the file was built for if its target
    `can_narrow_in_place`; an axis that is narrowed to one size stays an `Axis`.
    Raises CheckError unless the file on disk then keeps its outputs and rejects such shapes.
    """
    if not list_graph_constraints(inputs):
        return
    try:
        guard_test = _GuardTest(pool, inputs, probes)
        if candidate.target.guard_methods and not candidate.target.is_engine_on(candidate.device):
            error_message = _add_guard(pool, candidate, inputs, guard_test)
        else:
            error_message = guard_test.find_accepted_shapes(candidate)
    except WorkerError as error:
        error_message = str(error)
    finally:
        pool.release(candidate)
    if error_message:
        axes = ", ".join(map(str, free_axes(inputs).values()))
        raise CheckError(f"{candidate.id} cannot be restricted to {axes}: {error_message}")


def _add_guard(
    pool: Workshop,
    candidate: Entry,
    inputs: Sequence[InputSpec],
    guard_test: _GuardTest,
) -> str | None:
    """Keep the guard with the first method that passes, or return why none does."""
    expected = guard_test.run_valid_inputs(candidate)
    error_messages = []
    for method in candidate.target.guard_methods:
        pool.release(candidate)
        staged, backup_directory = replace(candidate, folder=pool.new_folder()), pool.new_folder()
        recipe = Recipe(
            precision=candidate.precision,
            device=candidate.device,
            inputs=tuple(inputs),
            range_guard=method,
        )
        try:
            pool.build(staged, candidate.path, recipe, candidate.size_bytes)
            for file in staged.files:
                (candidate.folder / file.name).move_into(backup_directory)
                file.move_into(candidate.folder)
            error_message = (
                guard_test.find_changed_output(candidate, expected)
                or guard_test.find_accepted_shapes(candidate)
                # After an error, a runtime's cached shapes may be stale for the last valid input.
                or guard_test.find_changed_output(candidate, dict([*expected.items()][-1:]))
            )
        except WorkerError as error:
            error_message = str(error)
        pool.release(candidate)
        for file in list(backup_directory.iterdir()):
            if error_message:
                file.move_into(candidate.folder)
            else:
                file.unlink()
        if not error_message:
            candidate.details = candidate.target.narrow_details(candidate.details, inputs)
            return None
        error_messages.append(error_message)
    return "; ".join(dict.fromkeys(error_messages))


class _GuardTest:
    """Inputs inside and outside the range, and the checks of a file on them."""

    def __init__(
        self, pool: Workshop, inputs: Sequence[InputSpec], probes: Sequence[Probe]
    ) -> None:
        self._pool = pool
        self._inputs = inputs
        self._directory = pool.new_folder()
        self._files: dict[_Shapes, Path] = {}
        axes = free_axes(inputs)
        probes_by_sizes = {
            tuple(probe.sizes[name] for name in axes): probe
            for probe in reversed(probes)
            if all(axis.allows(probe.sizes[name]) for name, axis in axes.items())
        }
        valid_probes = sorted(
            probes_by_sizes.values(), key=lambda probe: element_count(inputs, probe.sizes)
        )
        if valid_probes:
            # The smallest sizes are edge cases; the largest are slow and take the same kernels.
            median_index = len(valid_probes) // 2
            indices = sorted({0, median_index // 2, median_index})
            self._template = valid_probes[median_index]
            self._sizes = self._template.sizes
            self._valid_files = [valid_probes[index].inputs_file for index in indices]
        else:
            self._template = probes[0]
            self._sizes = {name: a.at_most(probes[0].sizes[name]) for name, a in axes.items()}
            self._valid_files = [self._save_inputs(self._get_shapes(self._sizes))]

    def _get_shapes(self, sizes: Sizes) -> _Shapes:
        return tuple(spec.shape_at(sizes) for spec in self._inputs)

    def _save_inputs(self, shapes: _Shapes) -> Path:
        if shapes not in self._files:
            arrays = list(map(tiled, self._template.inputs, shapes, strict=True))
            self._files[shapes] = save_arrays(self._directory / str(len(self._files)), arrays)
        return self._files[shapes]

    def _generate_invalid_shapes(self, bounds_only: bool) -> Iterator[_Shapes]:
        """Yield shapes that each violate one rule of one axis."""
        for constraint in list_dynamic_constraints(self._inputs):
            axis = constraint.axis
            sizes = [axis.low - axis.multiple, *([axis.high + axis.multiple] if axis.high else [])]
            if axis.multiple > 1 and not bounds_only:
                sizes.append(axis.low + 1)
            for size in filter(None, sizes):
                yield self._get_shapes({**self._sizes, axis.name: size})
            if len(constraint.dimensions) > 1 and not bounds_only:
                # With a minimum of 1 the mismatch broadcasts, so only the guard can reject it.
                size = axis.at_least(max(self._sizes[axis.name], axis.low + 1))
                shapes = list(map(list, self._get_shapes({**self._sizes, axis.name: size})))
                input_index, axis_index = constraint.dimensions[-1]
                shapes[input_index][axis_index] = axis.low if size > axis.low else size + 1
                yield tuple(map(tuple, shapes))

    def run_valid_inputs(self, candidate: Entry) -> _Results:
        results = self._pool.run(candidate, self._valid_files)
        return dict(zip(self._valid_files, results, strict=True))

    def find_changed_output(self, candidate: Entry, expected: _Results) -> str | None:
        results = self._pool.run(candidate, list(expected))
        for before, after in zip(expected.values(), results, strict=True):
            if isinstance(before, str):  # a generated input that the model itself rejects
                continue
            if isinstance(after, str):
                return f"it raises inside the range: {after}"
            for index, (reference, actual) in enumerate(zip(before, after, strict=True)):
                # Other devices accumulate in an order that varies between runs.
                if compare(reference, actual).problem or (
                    candidate.device == CPU and not np.array_equal(reference, actual, True)
                ):
                    return f"output {index} changes"
        return None

    def find_accepted_shapes(self, candidate: Entry) -> str | None:
        bounds_only = candidate.target.checks_only_bounds_on(candidate.device)
        invalid_shapes = [
            shapes
            for shapes in self._generate_invalid_shapes(bounds_only)
            if sum(map(math.prod, shapes)) <= _MAX_ELEMENT_COUNT
        ]
        results = self._pool.run(candidate, list(map(self._save_inputs, invalid_shapes)))
        for shapes, result in zip(invalid_shapes, results, strict=True):
            if not isinstance(result, str):
                return f"it accepts the input shapes {list(map(list, shapes))}"
        return None
