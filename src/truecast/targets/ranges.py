"""The constraints on input shapes that a range guard enforces, for every runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from truecast.spec import Axis, InputSpec

type GuardMethod = Literal["bounds", "checks"]
"""How a file enforces `low` and `high`: by the bounds of its inputs' types, or by operations."""

METADATA_KEY = "truecast_inputs"
"""Under this key a guarded ONNX or OpenVINO file stores its input specs, as JSON."""
_INPUT_SPECS = TypeAdapter(list[InputSpec])


class Dimension(NamedTuple):
    input_index: int
    axis_index: int


@dataclass(frozen=True)
class AxisConstraint:
    """All `dimensions` have one size, which `axis` allows."""

    axis: Axis
    dimensions: tuple[Dimension, ...]
    message: str

    @property
    def is_restrictive(self) -> bool:
        """Whether any positive size violates it."""
        return self.axis != Axis(name=self.axis.name) or len(self.dimensions) > 1


def serialize_inputs(inputs: Sequence[InputSpec]) -> str:
    return _INPUT_SPECS.dump_json(list(inputs)).decode()


def restore_axes(inputs: Sequence[InputSpec], metadata: str | None) -> list[InputSpec]:
    """Return a file's `inputs` with the axes of its `metadata`, unless it was reshaped since."""
    stored = {spec.name: spec for spec in _INPUT_SPECS.validate_json(metadata or "[]")}

    def mask_axes(spec: InputSpec) -> list[int | None]:
        return [dim if isinstance(dim, int) else None for dim in spec.shape]

    return [
        spec.model_copy(update={"shape": match.shape})
        if (match := stored.get(spec.name)) and mask_axes(match) == mask_axes(spec)
        else spec
        for spec in inputs
    ]


def list_dynamic_constraints(inputs: Sequence[InputSpec]) -> list[AxisConstraint]:
    """Return one constraint for each named axis."""
    dimensions: dict[Axis, list[Dimension]] = {}
    for input_index, spec in enumerate(inputs):
        for axis_index, axis in enumerate(spec.shape):
            if isinstance(axis, Axis):
                dimensions.setdefault(axis, []).append(Dimension(input_index, axis_index))
    constraints = []
    for axis, shared in dimensions.items():
        equality = " and one size in all inputs" if len(shared) > 1 else ""
        constraints.append(AxisConstraint(axis, tuple(shared), f"expected {axis}{equality}"))
    return constraints


def _list_static_constraints(inputs: Sequence[InputSpec]) -> list[AxisConstraint]:
    return [
        AxisConstraint(
            Axis(name=f"{spec.name}[{axis_index}]", low=size, high=size),
            (Dimension(input_index, axis_index),),
            f"expected {spec.name}.shape[{axis_index}]={size}",
        )
        for input_index, spec in enumerate(inputs)
        for axis_index, size in enumerate(spec.shape)
        if isinstance(size, int)
    ]


def list_all_constraints(inputs: Sequence[InputSpec]) -> list[AxisConstraint]:
    """Return the constraints on every dimension, for runtimes that do not check static ones."""
    return list_dynamic_constraints(inputs) + _list_static_constraints(inputs)


def list_graph_constraints(inputs: Sequence[InputSpec]) -> list[AxisConstraint]:
    """Return the constraints that ONNX Runtime and OpenVINO do not check themselves."""
    return [rule for rule in list_dynamic_constraints(inputs) if rule.is_restrictive]


def build_conditions[Value](
    constraint: AxisConstraint,
    get_size: Callable[[Dimension], Value],
    apply_operator: Callable[[str, Value, Value | int], Value],
    checks_minimum_of_one: bool = False,
) -> list[Value]:
    """Return the booleans that are all true if `constraint` holds.

    `apply_operator` takes "<=", ">=", "==" or "%", and its two operands.
    """
    axis = constraint.axis
    size, *other_sizes = map(get_size, constraint.dimensions)
    conditions = [apply_operator("==", size, other_size) for other_size in other_sizes]
    if axis.high is not None:
        conditions.append(apply_operator("<=", size, axis.high))
    if axis.low > 1 or checks_minimum_of_one:
        conditions.append(apply_operator(">=", size, axis.low))
    if axis.multiple > 1:
        conditions.append(apply_operator("==", apply_operator("%", size, axis.multiple), 0))
    return conditions
