"""The types that ONNX Runtime's CPU kernels take. Run this module to write them out anew.

They are stored because onnxruntime-gpu crashes when it is asked, unless TensorRT is installed.
"""

import json
from functools import cache
from pathlib import Path

from truecast.targets.onnx.opset import LOWEST_OPSET

_FILE = Path(__file__).with_suffix(".jsonl")
Kernel = tuple[str, int, int, dict[str, list[str]]]
"""The operator, its first and last opset, and the types of each of its type variables."""


@cache
def stored() -> list[Kernel]:
    return [tuple(json.loads(line)) for line in _FILE.read_text().splitlines()]


def installed() -> list[Kernel]:
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    found: dict[tuple[str, int, int], dict[str, set[str]]] = {}
    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        if not kernel.domain and kernel.provider == "CPUExecutionProvider" and last >= LOWEST_OPSET:
            types = found.setdefault((kernel.op_name, first, last), {})
            for variable, names in kernel.type_constraints.items():
                types.setdefault(variable, set()).update(tensor_types(names))
    return [
        (*key, {variable: sorted(found[key][variable]) for variable in sorted(found[key])})
        for key in sorted(found)
    ]


def tensor_types(names: list[str]) -> list[str]:
    return [each[len("tensor(") : -1] for each in names if each.startswith("tensor(")]


if __name__ == "__main__":
    _FILE.write_text("".join(json.dumps(each) + "\n" for each in installed()))
