"""C++ that makes an AOTInductor package raise for inputs that it was not compiled for.

Its kernels assume the traced dtypes, strides and ranges. Inductor's own checks run only under
`AOTI_RUNTIME_CHECK_INPUTS`, and it simplifies an assertion of a known range to true.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V

from truecast.spec import InputSpec
from truecast.targets import ranges
from truecast.targets.ranges import Dimension


def _format_check(condition: str, message: str) -> str:
    literal = "".join(f"\\{byte:03o}" for byte in f"range guard: {message}".encode())
    return f'if (!({condition})) throw std::runtime_error("{literal}");'


def _format_size(dimension: Dimension) -> str:
    return f"inputs[{dimension.input_index}].sizes()[{dimension.axis_index}]"


def _generate_checks(inputs: Sequence[InputSpec]) -> Iterator[str]:
    for index, spec in enumerate(inputs):
        yield "{ int64_t rank; int32_t dtype; bool is_contiguous;"
        for query, variable in (
            ("get_dim", "rank"),
            ("get_dtype", "dtype"),
            ("is_contiguous", "is_contiguous"),
        ):
            yield f"AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_{query}(inputs[{index}], &{variable}));"
        yield _format_check(
            f"rank == {len(spec.shape)} && dtype == aoti_torch_dtype_{spec.dtype}()",
            f"expected {spec}",
        )
        yield _format_check("is_contiguous", f"expected {spec.name} to be contiguous")
        yield "}"
    for constraint in ranges.list_all_constraints(inputs):
        conditions = ranges.build_conditions(
            constraint, _format_size, lambda op, a, b: f"({a} {op} {b})", checks_minimum_of_one=True
        )
        yield _format_check(" && ".join(conditions), constraint.message)


def emit_range_guard(inputs: Sequence[InputSpec]) -> AbstractContextManager[Any]:
    """Return a context in which AOTInductor starts the model's entry point with the checks."""
    write_preamble = CppWrapperCpu._write_input_preamble

    def write_preamble_and_checks(wrapper: Any) -> None:
        write_preamble(wrapper)  # type: ignore[no-untyped-call]
        if not V.graph.is_const_graph:
            wrapper.prefix.splice_aot("\n".join(_generate_checks(inputs)))

    return patch.object(CppWrapperCpu, "_write_input_preamble", write_preamble_and_checks)
