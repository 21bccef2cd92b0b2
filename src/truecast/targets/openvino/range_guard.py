"""Bounds and operations that make an OpenVINO file raise for input shapes outside its range.

A parameter's bounds are checked before inference, and cost neither time nor memory. Multiples and
equal sizes need operations: a token is scattered into at index 0 if a constraint holds and
otherwise at 1, which raises. A failing `Reshape` would not do, since the CPU plugin caches the
rejected shape and accepts it on the next call.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops

from truecast.spec import Axis, InputSpec
from truecast.targets import Recipe, ranges
from truecast.targets.hardware import CPU
from truecast.targets.ranges import AxisConstraint, Dimension

_OPERATORS = {"<=": ops.less_equal, ">=": ops.greater_equal, "==": ops.equal, "%": ops.mod}
_END_OF_AXIS = np.iinfo(np.int64).max


def _create_constant(value: int | list[int]) -> Any:
    return ops.constant(np.array(value, np.int64))


def _apply_operator(operator: str, left: Any, right: Any) -> Any:
    return _OPERATORS[operator](left, _create_constant(right) if isinstance(right, int) else right)


def _create_token(parameters: Sequence[Any], constraints: Sequence[AxisConstraint]) -> Any:
    """Return a node that is `[0]`, and raises unless all `constraints` hold."""
    get_shape = cache(lambda index: ops.shape_of(parameters[index]))

    def get_size(dimension: Dimension) -> Any:
        index, axis = _create_constant(dimension.axis_index), _create_constant(0)
        return ops.gather(get_shape(dimension.input_index), index, axis)

    token, zero, one = map(_create_constant, ([0], [0], [1]))
    for constraint in constraints:
        conditions = ranges.build_conditions(constraint, get_size, _apply_operator)
        index = ops.select(reduce(ops.logical_and, conditions), zero, one)
        token = ops.scatter_elements_update(token, index, zero, _create_constant(0))
        token.set_friendly_name(f"range_guard: {constraint.message}")
    return token


def _add_checks(model: Any, constraints: Sequence[AxisConstraint]) -> None:
    """Slice every dynamic axis from the token, so that the checks precede all shape inference.

    A node that has inferred its shape when another raises keeps that shape on the next call.
    """
    parameters = model.get_parameters()
    consumers = [parameter.output(0).get_target_inputs() for parameter in parameters]
    token, is_live = _create_token(parameters, constraints), False
    for parameter, ports in zip(parameters, consumers, strict=True):
        axes = [index for index, dim in enumerate(parameter.get_partial_shape()) if dim.is_dynamic]
        if not (axes and ports):
            continue
        starts = ops.concat([token] * len(axes), axis=0)
        ends, steps = (_create_constant([value] * len(axes)) for value in (_END_OF_AXIS, 1))
        sliced = ops.slice(parameter, starts, ends, steps, _create_constant(axes))
        for port in ports:
            port.replace_source_output(sliced.output(0))
        is_live = True
    if not is_live:  # the graph is static, and nothing else keeps the checks from being removed
        port, zero = model.get_results()[0].input(0), _create_constant(0)
        stacked = ops.unsqueeze(port.get_source_output(), zero)
        port.replace_source_output(ops.gather(stacked, ops.squeeze(token, zero), zero).output(0))


def _bound_parameters(model: Any, inputs: Sequence[InputSpec]) -> None:
    for parameter, spec in zip(model.get_parameters(), inputs, strict=True):
        dims = [(d.low, d.high or -1) if isinstance(d, Axis) else d for d in spec.shape]
        parameter.set_partial_shape(openvino.PartialShape(dims))


def _remove_bounds(constraint: AxisConstraint) -> AxisConstraint:
    axis = Axis(name=constraint.axis.name, multiple=constraint.axis.multiple)
    return replace(constraint, axis=axis)


def add_range_guard(source: Path, destination: Path, recipe: Recipe) -> None:
    model = openvino.Core().read_model(source)
    constraints = ranges.list_graph_constraints(recipe.inputs)
    if recipe.range_guard == "bounds":
        _bound_parameters(model, recipe.inputs)
        constraints = [rule for rule in map(_remove_bounds, constraints) if rule.is_restrictive]
    if constraints and recipe.device == CPU:  # other devices' kernels do not check indices
        _add_checks(model, constraints)
    model.validate_nodes_and_infer_types()
    model.set_rt_info(ranges.serialize_inputs(recipe.inputs), ranges.METADATA_KEY)
    openvino.save_model(model, destination, compress_to_fp16=False)
