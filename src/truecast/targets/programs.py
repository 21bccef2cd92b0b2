"""`torch.export` programs, for the targets that start from one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Node
from torch.fx.experimental import _config as shape_config

from truecast.passes.network import Network, aten, constant
from truecast.spec import Axis, InputSpec, Sizes


def exported(
    module: nn.Module, inputs: Sequence[InputSpec], sizes: Sizes, device: str = "cpu"
) -> ExportedProgram:
    """Over the inputs' ranges. A size of 1 would be taken for fixed, so another is traced."""
    axes = {dim.name: dim for spec in inputs for dim in spec.shape if isinstance(dim, Axis)}
    sizes = {name: axes[name].at_least(max(size, 2)) for name, size in sizes.items()}
    examples = tuple(
        torch.zeros(spec.shape_at(sizes), dtype=getattr(torch, spec.dtype), device=device)
        for spec in inputs
    )
    free = torch.export.ShapesCollection()
    for spec, example in zip(inputs, examples, strict=True):
        dims = enumerate(spec.shape)
        free[example] = {
            k: Dim.DYNAMIC(min=d.low, max=d.high) for k, d in dims if isinstance(d, Axis)
        }
    with shape_config.patch(backed_size_oblivious=True), torch.no_grad():  # type: ignore[attr-defined]
        return torch.export.export(module, examples, dynamic_shapes=free, strict=False)


_RESHAPES = (aten.reshape.default, aten.view.default)


def _without_sizes(shape: Sequence[Any]) -> Sequence[Any]:
    """Delegates keep int8 across a reshape only if its target is a constant."""
    unknown = [not isinstance(size, int) or size == -1 for size in shape]
    return (
        [-1 if each else n for n, each in zip(shape, unknown, strict=True)]
        if sum(unknown) == 1
        else shape
    )


class Replay(nn.Module):
    """A network as a module, in PyTorch's own operators."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = network
        held = {
            node: tensor for node in network.graph.nodes if (tensor := constant(node)) is not None
        }
        self._names = {node: f"weight_{k}" for k, node in enumerate(held)}
        for node, tensor in held.items():
            if tensor.is_floating_point():  # quantizers and delegates look for parameters
                self.register_parameter(
                    self._names[node], nn.Parameter(tensor, requires_grad=False)
                )
            else:
                self.register_buffer(self._names[node], tensor)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        def observe(node: Node, operator: Callable[..., Any], args: Sequence[Any]) -> Any:
            if node.target in _RESHAPES:
                args = (args[0], _without_sizes(args[1]))
            return operator(*args)

        weights = {node: getattr(self, name) for node, name in self._names.items()}
        return tuple(self._network.run(inputs, observe, weights))
