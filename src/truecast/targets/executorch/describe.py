"""What a `.pte` holds. A delegate's own operators and weights are opaque."""

from collections import Counter
from pathlib import Path
from typing import Any

from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type

from truecast.spec import InputSpec, OutputSpec
from truecast.targets.description import Description


def _tensor(plan: Any, number: int, name: str) -> dict[str, Any]:
    tensor = plan.values[number].val
    dtype = str(get_scalar_type(tensor.scalar_type)).removeprefix("torch.")
    return {"name": name, "dtype": dtype, "shape": tensor.sizes}


def describe(path: Path) -> Description:
    """A free axis shows as its upper end."""
    plans = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    plan = next(each for each in plans if each.name == "forward")
    steps = [each.instr_args for chain in plan.chains for each in chain.instructions]
    kernels = Counter(
        plan.operators[each.op_index].name for each in steps if hasattr(each, "op_index")
    )
    delegates = Counter(
        plan.delegates[e.delegate_index].id for e in steps if hasattr(e, "delegate_index")
    )
    return Description(
        runtime="executorch",
        inputs=[InputSpec(**_tensor(plan, n, f"input_{k}")) for k, n in enumerate(plan.inputs)],
        outputs=[OutputSpec(**_tensor(plan, n, f"output_{k}")) for k, n in enumerate(plan.outputs)],
        size_bytes=path.stat().st_size,
        operators=dict((kernels + delegates).most_common()),
        custom_nodes=delegates,
    )
