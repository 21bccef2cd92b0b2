"""What both back ends share: from a program to a `.pte`."""

from pathlib import Path
from typing import Any

import torch
from executorch.devtools.backend_debug import get_delegation_info
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config

from truecast.checks.store import load_arrays
from truecast.targets import Details

_NO_KERNELS = ("getitem", "sym_size", "alloc", "_assert", "sym_constrain")


def load_tensors(file: Path) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, load_arrays(file)))


def write(program: ExportedProgram, partitioner: Any, destination: Path) -> Details:
    config = EdgeCompileConfig(_check_ir_validity=False)  # the delegates take more than it allows
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        edge = to_edge_transform_and_lower(
            program, partitioner=[partitioner], compile_config=config
        )
        operators = get_delegation_info(edge.exported_program().graph_module).delegation_by_operator
        with destination.open("wb") as file:
            edge.to_executorch().write_to_file(file)
    counted = [each for name, each in operators.items() if not any(n in name for n in _NO_KERNELS)]
    delegated = sum(each.delegated for each in counted)
    portable = {each.op_type: each.non_delegated for each in counted if each.non_delegated}
    return {
        "delegated": delegated / max(delegated + sum(portable.values()), 1),
        "portable_operators": portable,
    }
