"""A captured program in a form that is easy to edit: no mutation, and weights at hand."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._export.non_strict_utils import _override_builtin_ops
from torch.export import ExportedProgram
from torch.export import graph_signature as signatures
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import tree_map_only

from truecast import memory
from truecast.errors import summarize
from truecast.passes.plain_pytorch import in_plain_pytorch

aten = torch.ops.aten
_ORIGIN = ("stack_trace", "nn_module_stack", "torch_fn")

Observer = Callable[[Node, Callable[..., Any], Sequence[Any]], Any]
"""Is given a node, its operator and its arguments, and gives the node's value."""


class Unsupported(Exception):
    """The program holds something that the passes cannot reason about."""


def reason_for(error: Exception) -> str:
    """Why a network could not be made or changed. PyTorch's own passes raise all sorts."""
    if memory.ran_out(error):
        return "memory ran out"
    return str(error) if isinstance(error, Unsupported) else summarize(error)


def constant(node: Any) -> Tensor | None:
    return node.meta.get("constant") if isinstance(node, Node) else None


def shape(node: Node) -> list[Any]:
    """Each size is an int or a `SymInt`."""
    return list(node.meta["val"].shape)


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def arguments(node: Node) -> dict[str, Any]:
    """By their names in the operator's schema, defaults included."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((each.name for each in declared), node.args, strict=False))
    return {each.name: each.default_value for each in declared} | given | dict(node.kwargs)


@contextmanager
def _symbolic_sizes() -> Iterator[None]:
    with shape_config.patch(backed_size_oblivious=True), _override_builtin_ops():  # type: ignore[attr-defined]
        yield


def _copied(graph: Graph) -> Graph:
    other = Graph()
    other.output(tuple(other.graph_copy(graph, {})))  # type: ignore[arg-type]
    return other


class Network:
    """Weights are shared with the model, so a pass replaces them and never writes to them."""

    def __init__(self, program: ExportedProgram) -> None:
        with _symbolic_sizes():
            self._program = program.run_decompositions({})
        self.graph = _copied(self._program.graph)
        held = {**self._program.state_dict, **self._program.constants}
        signature = self._program.graph_signature
        for node, spec in zip(self.graph.nodes, signature.input_specs, strict=False):
            if spec.target is not None:
                node.meta["constant"] = held[spec.target].detach()
        if len(signature.user_outputs) != len(signature.output_specs) or any(
            node.op == "get_attr" or node.target is aten.as_strided.default
            for node in self.graph.nodes
        ):
            raise Unsupported("it changes its own state, holds subgraphs or reads strides")
        self._fake_mode = self.inputs[0].meta["val"].fake_mode
        self._origin: dict[str, Any] = {}

    def copy(self) -> Network:
        other = copy.copy(self)
        other.graph = _copied(self.graph)
        return other

    @property
    def inputs(self) -> list[Node]:
        return [n for n in self.graph.nodes if n.op == "placeholder" and constant(n) is None]

    @property
    def outputs(self) -> list[Node]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    def calls(self, *operators: Any) -> Iterator[Node]:
        """Those of these operators, or all, in order. Nodes may be replaced meanwhile."""
        for node in list(self.graph.nodes):
            is_wanted = node.target in operators if operators else node.op == "call_function"
            if is_wanted and not node._erased:
                yield node

    def hold(self, tensor: Tensor) -> Node:
        with self.graph.inserting_before(None):
            node = self.graph.placeholder("weight")
        node.target = node.name
        tensor = tensor.contiguous()
        node.meta["constant"] = tensor
        node.meta["val"] = self._fake_mode.from_tensor(tensor, static_shapes=True)
        return node

    @contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """Where `call` inserts."""
        self._origin = {key: node.meta[key] for key in _ORIGIN if key in node.meta}
        with self.graph.inserting_before(node):
            yield

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Tensors among the arguments become constants."""
        node = self.graph.call_function(target, *tree_map_only(Tensor, self.hold, (args, kwargs)))
        node.meta.update(self._origin)
        self.infer(node)
        return node

    def size(self, node: Node, axis: int) -> Node | int:
        size = shape(node)[axis]
        return size if isinstance(size, int) else self.call(aten.sym_size.int, node, axis)

    def item(self, node: Node, position: int) -> Node:
        return self.call(operator.getitem, node, position)

    def infer(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        with self._fake_mode, _symbolic_sizes():
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]

    def replace(self, node: Node, by: Node | Tensor) -> None:
        node.replace_all_uses_with(self.hold(by) if isinstance(by, Tensor) else by)
        self.drop_if_unused(node)

    def drop_if_unused(self, node: Node) -> None:
        waiting = [node]
        while waiting:
            node = waiting.pop()
            is_input = node.op == "placeholder" and constant(node) is None
            if not (node.users or node._erased or is_input or node.op == "output"):
                waiting += node.all_input_nodes
                node.meta.pop("constant", None)
                self.graph.erase_node(node)

    def run(
        self,
        inputs: Sequence[Tensor],
        observer: Observer | None = None,
        weights: Mapping[Node, Tensor] | None = None,
    ) -> list[Tensor]:
        """In PyTorch, for a network without loops or choices."""
        values: dict[Node, Any] = dict(zip(self.inputs, inputs, strict=True))
        last_use = {source: node for node in self.graph.nodes for source in node.all_input_nodes}
        for node in self.graph.nodes:
            if (tensor := constant(node)) is not None:
                values[node] = weights[node] if weights else tensor
            elif node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                function = partial(in_plain_pytorch(node, node.target), **kwargs)
                values[node] = observer(node, function, args) if observer else function(*args)
                for source in node.all_input_nodes:
                    if last_use[source] is node:
                        del values[source]
        return [values[node] for node in self.outputs]

    def program(self) -> ExportedProgram:
        graph = _copied(self.graph)
        weights = {}
        specs = []
        for node in (each for each in graph.nodes if each.op == "placeholder"):
            node.target = node.name
            name = signatures.TensorArgument(node.name)
            if (tensor := node.meta.pop("constant", None)) is None:
                specs.append(signatures.InputSpec(signatures.InputKind.USER_INPUT, name, None))
            else:
                weights[node.name] = tensor
                kind = signatures.InputKind.BUFFER
                specs.append(signatures.InputSpec(kind, name, node.name, persistent=True))
        outputs: Any = graph.output_node().args[0]
        names = (signatures.TensorArgument(node.name) for node in outputs)
        results = [signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, n, None) for n in names]
        return ExportedProgram(
            GraphModule({}, graph),
            graph,
            signatures.ExportGraphSignature(specs, results),
            weights,
            self._program.range_constraints,
            self._program.module_call_graph[:1],
            self._program.example_inputs,
        )
