"""truecast's own operators as the PyTorch code that they stand for."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from truecast.capture import markers
from truecast.ops.plugins import PLUGIN
from truecast.passes.attention import ATTENTION, attend

_MEANINGS: dict[Any, Callable[..., Any]] = {
    ATTENTION: attend,
    PLUGIN: lambda inputs, results, number: results,
    markers.same_values: lambda tensor, sizes, renamed: tensor,
}


def in_plain_pytorch(node: Node, operator: Callable[..., Any]) -> Callable[..., Any]:
    return _MEANINGS.get(node.target, operator)
