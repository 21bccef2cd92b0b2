"""A placeholder `forward` is rejected, or replaced by the supplied implementation."""

import random

import pytest
import torch
from networks import Function
from torch import nn
from torch.onnx import symbolic_helper

import truecast
from truecast.errors import ExportError, UsageError
from truecast.ops import plugin
from truecast.ops.adopting import adopted
from truecast.ops.implementations import register_implementations, require_called_implementations
from truecast.ops.symbolic import summarize_symbolic
from truecast.settings import Plugin


def write_one_node(g, x):
    return g.op("Volume", x)


def write_typed_node(g, x):
    return g.op("Volume", x).setType(x.type().with_sizes(x.type().sizes()))


@symbolic_helper.parse_args("v")
def write_node_with_helpers(g, x):
    return g.op("own::Volume", x, rank_i=len(symbolic_helper._get_tensor_sizes(x)))


def write_several_nodes(g, x):
    return g.op("Volume", g.op("Cast", x, to_i=1), g.op("Constant", value_t=torch.ones(1)))


def read_the_graph(g, x):
    return g.op("Volume", x, kind_s=x.node().kind())


def write_standard_node(g, x):
    return g.op("Softmax", x)


SYMBOLICS = [
    write_one_node,
    write_typed_node,
    write_node_with_helpers,
    write_several_nodes,
    read_the_graph,
    write_standard_node,
]
PLACEHOLDERS = {
    "zeros": lambda x: x.new_zeros(x.shape),
    "empty": torch.empty_like,
    "ones": torch.ones_like,
    "torch random": torch.rand_like,
    "python random": lambda x: torch.ones(random.randint(1, 100)),
    "zeroed copy": lambda x: x.clone().zero_(),
    "zero product": lambda x: x.half().sum() * 0 + torch.arange(4),
    "integer zero product": lambda x: (x * 0).long(),
    "difference": lambda x: x - x,
    "second output": lambda x: (x.tanh(), torch.zeros(2)),
    "identity": lambda x: x,
    "reshaped copy": lambda x: x.double()[None] + 0,
}


def create_op(implementation, symbolic=write_one_node):
    methods = {"forward": lambda _, *args: implementation(*args), "symbolic": symbolic}
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type("VolumeOp", (torch.autograd.Function,), members)


def call_patched(function, *args, implementations=None, plugins=None):
    with register_implementations(implementations or {}), adopted(function, plugins or {}):
        result = function(*args)
        require_called_implementations()
    return result


@pytest.mark.parametrize("symbolic", SYMBOLICS)
def test_every_placeholder_is_rejected(symbolic):
    for placeholder in PLACEHOLDERS.values():
        with pytest.raises(ExportError, match=r"--plugin-implementation \w+=FILE"):
            call_patched(create_op(placeholder, symbolic).apply, torch.randn(2, 4))


@pytest.mark.parametrize("symbolic", SYMBOLICS)
def test_the_implementation_replaces_the_placeholder(symbolic):
    op, x = create_op(torch.zeros_like, symbolic), torch.randn(2, 4)
    name = "Softmax" if symbolic is write_standard_node else "Volume"
    assert call_patched(op.apply, x, implementations={name: lambda x: x * 3}).equal(x * 3)
    assert not op.apply(x).any()


@pytest.mark.parametrize(
    ("implementation", "arguments"),
    [
        (lambda x: x.clamp(-65504, 65504), [torch.rand(4)]),
        (lambda x: x > 100, [torch.rand(4)]),
        (lambda x: x.relu(), [torch.zeros(4)]),
        (lambda x: x == 101, [torch.tensor([101, 7])]),
        (lambda x, shift: x.roll(shift), [torch.rand(4), 0]),
        (lambda x, weight: x @ weight, [torch.rand(4), torch.zeros(4, 4)]),
        (lambda x: x.t().contiguous(), [torch.rand(1, 4)]),
        (lambda x: x.view(1, 4).t(), [torch.rand(1, 4)]),
        (lambda x: x.sum(0), [torch.rand(1, 4)]),
        (lambda x: x.mean(0, keepdim=True), [torch.rand(1, 4)]),
        (lambda x: x.softmax(0), [torch.rand(1, 4)]),
        (torch.nan_to_num, [torch.rand(4)]),
        (lambda x: x.where(x == x, 0), [torch.rand(4)]),
        (torch.isinf, [torch.rand(4)]),
        (lambda x: x.clamp(max=511), [torch.arange(8)]),
        (lambda x: x.clamp(min=0), [torch.arange(8, dtype=torch.int16)]),
        (lambda x: x // 100_000, [torch.arange(8)]),
    ],
)
def test_a_real_implementation_is_accepted(implementation, arguments):
    op = create_op(implementation, lambda g, x, *_: g.op("Volume", x))
    assert call_patched(op.apply, *arguments).equal(implementation(*arguments))


def test_forward_may_be_as_trivial_as_its_symbolic():
    x = torch.rand(2, 4)
    assert call_patched(create_op(torch.clone, lambda g, x: g.op("Identity", x)).apply, x).equal(x)
    op = create_op(lambda x: torch.tensor(x.shape), lambda g, x: g.op("Shape", x))
    assert call_patched(op.apply, x).tolist() == [2, 4]


@pytest.mark.parametrize("op_type", ["Flatten", "Reshape", "Cast", "Identity", None])
def test_a_symbolic_that_copies_values_allows_no_constant(op_type):
    op = create_op(torch.zeros_like, lambda g, x: g.op(op_type, x) if op_type else x)
    with pytest.raises(ExportError, match="does not depend on the values"):
        call_patched(op.apply, torch.rand(1, 4))


def test_placeholders_are_rejected_at_batch_size_1():
    for placeholder in [*PLACEHOLDERS.values(), torch.flatten]:
        with pytest.raises(ExportError, match="placeholder"):
            call_patched(create_op(placeholder).apply, torch.randn(1, 4))


def compute_priors(x):
    return torch.arange(x.shape[1]) + 0.5


def test_a_supplied_implementation_may_depend_only_on_shapes():
    op, x = create_op(compute_priors), torch.rand(1, 3)
    with pytest.raises(ExportError, match="placeholder"):
        call_patched(op.apply, x)
    result = call_patched(op.apply, x, implementations={"Volume": compute_priors})
    assert result.tolist() == [0.5, 1.5, 2.5]
    for placeholder in (torch.rand_like, torch.empty_like, lambda x: compute_priors(x) / 0):
        with pytest.raises(ExportError, match="placeholder"):
            call_patched(op.apply, x, implementations={"Volume": placeholder})


def test_a_supplied_implementation_may_be_an_identity_but_no_constant():
    op, x = create_op(torch.clone), torch.rand(2, 4)
    assert call_patched(op.apply, x, implementations={"Volume": torch.clone}).equal(x)
    with pytest.raises(ExportError, match="placeholder"):
        call_patched(op.apply, x, implementations={"Volume": torch.zeros_like})
    with pytest.raises(UsageError, match="calls no plugin"):
        call_patched(torch.relu, x, implementations={"Volume": torch.clone})
    with pytest.raises(UsageError, match="does not accept 1 positional"):
        call_patched(op.apply, x, implementations={"Volume": lambda x, y: x + y})


@pytest.mark.parametrize(
    "implementation", [lambda x, offset=0, gain=1: x * gain + offset, lambda x, a, b: x * a + b]
)
def test_attributes_are_passed_by_name_or_else_in_order(implementation):
    op = create_op(lambda x, *_: x, lambda g, x, a, b: g.op("Volume", x, gain_i=a, offset_i=b))
    result = call_patched(op.apply, torch.ones(1), 3, 4, implementations={"Volume": implementation})
    assert result.item() == 7


def test_submodules_and_declared_functions_take_an_implementation():
    model, x = nn.Sequential(nn.Identity()), torch.rand(3)
    plugins = {"0": Plugin(op="Scale", attributes={"gain": 3})}
    with pytest.raises(ExportError, match="returns its input unchanged"):
        call_patched(model, x, plugins=plugins)
    implementations = {"Scale": lambda x, gain: x * gain}
    assert call_patched(model, x, plugins=plugins, implementations=implementations).equal(x * 3)
    declared = plugin("Scale")(lambda x, gain=2: torch.zeros_like(x))
    assert call_patched(declared, x, implementations=implementations).equal(x * 2)


@pytest.mark.parametrize("symbolic", SYMBOLICS[:3])
def test_a_symbolic_that_reads_types_keeps_its_node(symbolic):
    x = torch.rand(2, 4)
    summary = summarize_symbolic(create_op(torch.tanh, symbolic), (x,), {})
    assert summary.node.op == "Volume"
    assert summary.inputs[0] is x


def test_a_placeholder_on_a_branch_that_no_probe_takes_is_rejected(tmp_path):
    apply = create_op(torch.zeros_like, write_several_nodes).apply
    model = Function(lambda _, x: x + apply(x) if x.sum() == 12345 else x.relu())
    with pytest.raises(ExportError, match="--plugin-implementation Volume="):
        truecast.export(model, torch.rand(2, 4), out=tmp_path)
