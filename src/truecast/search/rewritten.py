"""The capture after the exact rewrites, and the drafts and plans that are made from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path as FilePath

import numpy as np
import torch

from truecast.capture.program import Branch, Path
from truecast.passes.draft import drafted, name_layers
from truecast.passes.exact import rewrite
from truecast.passes.layers import Layer, layers
from truecast.passes.lossy.quantize import Quantized
from truecast.passes.network import Network, Unsupported
from truecast.search.candidates import Workshop
from truecast.search.evidence import Stored
from truecast.search.proof import Proof
from truecast.spec import InputSpec, Sizes, clamp_sizes, sizes_of
from truecast.targets.plan import Weights, save_plan
from truecast.targets.programs import Replay, exported


@dataclass(frozen=True)
class Draft:
    """An ONNX graph with stand-ins for its layers and the file of their weights; or a program."""

    graph: FilePath
    plan: FilePath | None
    steps: tuple[str, ...]


def _weights(layer: Layer, quantized: Quantized | None) -> Weights:
    if quantized is None:
        return Weights(layer.weight.numpy(), layer.bias.numpy())
    grid = quantized.grid
    tensors = (quantized.integers, quantized.bias, quantized.scale, grid.step, grid.origin)
    weight, bias, scale, step, origin = (each.numpy() for each in tensors)
    zero_point, is_shared = np.array(grid.zero_point, np.uint8), np.array(grid.is_shared)
    limit = np.array(quantized.output_limit, np.float32) if quantized.output_limit else None
    return Weights(weight, bias, scale, step, origin, zero_point, is_shared, limit)


def write_plan(
    networks: Mapping[Path, Network], quantized: Mapping[str, Quantized], folder: FilePath
) -> FilePath:
    found = (layer for network in networks.values() for layer in layers(network))
    plan = {layer.key: _weights(layer, quantized.get(layer.key)) for layer in found}
    return save_plan(plan, folder / "plan.safetensors")


class Rewritten:
    def __init__(self, proof: Proof, shop: Workshop) -> None:
        self._proof = proof
        self._shop = shop
        self._programs: dict[tuple[InputSpec, ...], Draft] = {}
        self.networks = {path: Network(path.program) for path in proof.capture.paths}
        steps = [step for network in self.networks.values() for step in rewrite(network)]
        for network in self.networks.values():
            name_layers(network)
        self.steps = tuple(dict.fromkeys(steps))

    @cached_property
    def draft(self) -> Draft:
        """In floats."""
        return self.drafted(self.networks, {}, self.steps)

    def get_program(self, inputs: Sequence[InputSpec]) -> Draft:
        """The usual path alone. The probes of the other paths show whether it serves them too."""
        if not self.runs_in_pytorch or self._proof.reach.missed(self._proof.prober.probes):
            raise Unsupported("the model has loops, conditions on values, or unchecked branches")
        if (key := tuple(inputs)) not in self._programs:
            sizes = clamp_sizes(inputs, self._proof.prober.for_tracing().sizes)
            program = exported(Replay(self.network_at(sizes)), inputs, sizes)
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)
            torch.export.save(program, file := self._shop.new_folder() / "program.pt2")
            self._programs[key] = Draft(file, None, self.steps)
        return self._programs[key]

    def drafted(
        self,
        networks: Mapping[Path, Network],
        quantized: Mapping[str, Quantized],
        steps: tuple[str, ...],
    ) -> Draft:
        folder = self._shop.new_folder()
        programs = {path: drafted(network) for path, network in networks.items()}
        graph = self._proof.write_draft(programs, folder / "draft.onnx")
        return Draft(graph, write_plan(networks, quantized, folder), steps)

    @property
    def runs_in_pytorch(self) -> bool:
        """Not if it has loops, or conditions on values."""
        capture = self._proof.capture
        by_size = all(branch.decision.condition for branch in capture.branches)
        return by_size and not any(path.has_markers for path in capture.paths)

    def network_for(self, sample: Stored) -> Network:
        return self.network_at(sizes_of(self._proof.eager.inputs, sample.shapes))

    def network_at(self, sizes: Sizes) -> Network:
        node = self._proof.capture.root
        while isinstance(node, Branch):
            assert node.decision.condition is not None
            node = node.if_true if node.decision.condition.holds(sizes) else node.if_false
        return self.networks[node]
