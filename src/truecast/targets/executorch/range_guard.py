"""Instructions that make a `.pte` fail for input shapes outside its range.

The runtime checks upper bounds only, and lowering removes every
assertion, so the checks are added to the serialized program.
"""

from pathlib import Path
from typing import Any, NamedTuple

from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

from truecast.targets import Recipe, ranges
from truecast.targets.ranges import AxisConstraint, Dimension

_OPERATORS = {"<=": "le", ">=": "ge", "==": "eq", "%": "mod"}


class _Slot(NamedTuple):
    """A position in the plan's table of values, as opposed to an integer literal."""

    value_index: int


class _GuardBuilder:
    """Collects instructions, and adds their operands and operators to `plan`."""

    def __init__(self, plan: Any) -> None:
        self.instructions: list[Any] = []
        self._plan = plan

    def _add_value(self, value: Any) -> _Slot:
        self._plan.values.append(schema.EValue(value))
        return _Slot(len(self._plan.values) - 1)

    def _call_kernel(self, name: str, overload: str, *slots: _Slot) -> _Slot:
        """Return the last of `slots`, which receives the result."""
        operators = self._plan.operators
        if (operator := schema.Operator(name, overload)) not in operators:
            operators.append(operator)
        call = schema.KernelCall(operators.index(operator), [slot.value_index for slot in slots])
        self.instructions.append(schema.Instruction(call))
        return slots[-1]

    def _get_size(self, dimension: Dimension) -> _Slot:
        tensor = _Slot(self._plan.inputs[dimension.input_index])
        axis, size = (self._add_value(schema.Int(n)) for n in (dimension.axis_index, 0))
        return self._call_kernel("aten::sym_size", "int", tensor, axis, size)

    def _apply_operator(self, operator: str, left: _Slot, right: _Slot | int) -> _Slot:
        right = self._add_value(schema.Int(right)) if isinstance(right, int) else right
        result = self._add_value(schema.Int(0) if operator == "%" else schema.Bool(False))
        name = f"executorch_prim::{_OPERATORS[operator]}"
        return self._call_kernel(name, "Scalar", left, right, result)

    def _add_jump_if_false(self, condition: _Slot, destination: int) -> None:
        self.instructions.append(
            schema.Instruction(schema.JumpFalseCall(condition.value_index, destination))
        )

    def _add_failure(self, message: str) -> None:
        """No instruction takes a message, but GELU fails and logs an unknown `approximate`."""
        tensor = schema.Tensor(
            scalar_type=schema.ScalarType.FLOAT,
            storage_offset=0,
            sizes=[0],
            dim_order=[0],
            requires_grad=False,
            layout=0,
            data_buffer_idx=0,
            allocation_info=None,
            shape_dynamism=schema.TensorShapeDynamism.STATIC,
        )
        empty, text = self._add_value(tensor), self._add_value(schema.String(message))
        self._call_kernel("aten::gelu", "out", empty, text, empty, empty)

    def add_check(self, constraint: AxisConstraint) -> None:
        conditions = ranges.build_conditions(
            constraint, self._get_size, self._apply_operator, checks_minimum_of_one=True
        )
        failure_index = len(self.instructions) + len(conditions) + 1
        for condition in conditions:
            self._add_jump_if_false(condition, failure_index)
        self._add_jump_if_false(self._add_value(schema.Bool(False)), failure_index + 1)
        self._add_failure(f"(range guard: {constraint.message})")


def add_range_guard(source: Path, destination: Path, recipe: Recipe) -> None:
    file = deserialize_pte_binary(source.read_bytes())
    plan = next(plan for plan in file.program.execution_plan if plan.name == "forward")
    builder = _GuardBuilder(plan)
    for constraint in ranges.list_all_constraints(recipe.inputs):
        builder.add_check(constraint)
    chain = plan.chains[0]
    for instruction in chain.instructions:
        if isinstance(jump := instruction.instr_args, schema.JumpFalseCall):
            jump.destination_instruction += len(builder.instructions)
    chain.instructions[:0] = builder.instructions
    with destination.open("wb") as stream:
        serialize_pte_binary(file, extract_delegate_segments=True).write_to_file(stream)
