"""What the OpenVINO targets share to keep int8 products from saturating.

Without VNNI, x86 kernels multiply a uint8 by an int8 and add each pair of products in 16 bits.
The first operand is shifted to uint8 if it is signed. So the second operand, weight or
activation, must fit in 7 bits. An unsigned second operand is multiplied in floats.
"""

from collections.abc import Callable, Hashable, Iterable

MAX_OPERAND_MAGNITUDE = 64
"""2 * 255 * 64 fits in int16."""


def find_upstream_nodes[Node: Hashable](
    operands: Iterable[Node], get_inputs: Callable[[Node], Iterable[Node]]
) -> list[Node]:
    """Return `operands` and every node that `get_inputs` reaches from them, each once."""
    visited: dict[Node, None] = {}
    worklist = list(operands)
    while worklist:
        if (node := worklist.pop()) not in visited:
            visited[node] = None
            worklist += get_inputs(node)
    return list(visited)
