"""Plugin nodes: one named node, whose body is the PyTorch maths."""

import itertools

import onnx
import onnx_ir as ir
import pytest
import torch
from networks import Function
from support import assert_gives_answers, stock_runner
from torch import nn

import truecast
from truecast.ops import group_correlation, plugin
from truecast.targets.tensorrt.rules import violations


def by_loop(left, right, levels, groups, normalize):
    left, right = (each.double().unflatten(1, (groups, -1)) for each in (left, right))
    batch, _, _, height, width = left.shape
    volume = torch.zeros(batch, groups, levels, height, width, dtype=torch.float64)
    for d, w in itertools.product(range(levels), range(width)):
        if w >= d:
            a, b = left[..., w], right[..., w - d]
            divisor = a.norm(dim=2) * b.norm(dim=2) + 1e-5 if normalize else 1
            volume[:, :, d, :, w] = (a * b).sum(2) / divisor
    return volume


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize(("levels", "width"), [(1, 1), (5, 16), (17, 37), (18, 9), (48, 50)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_the_cost_volume_against_a_plain_loop(levels, width, normalize, dtype, tolerance):
    left, right = (torch.randn(2, 2, 12, 3, width) * 0.05).to(dtype)
    actual = group_correlation(left, right, levels, 4, normalize)
    expected = by_loop(left, right, levels, 4, normalize)
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=1e-6)


def custom_nodes(path):
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.domain]
    values = onnx.helper.get_attribute_value
    return [(node.op_type, {a.name: values(a) for a in node.attribute}) for node in nodes]


USUAL = {"plugin_version": b"1", "plugin_namespace": b""}


class Stereo(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv3d(2, 1, 1)

    def forward(self, left, right):
        volume = group_correlation(self.features(left), self.features(right), 5, 2, True)
        return self.head(volume)


def test_the_node_is_there_once_and_every_file_matches(tmp_path):
    model, free = Stereo().eval(), {0: ("batch", 1, 3), 3: ("width", 8, 90)}
    bundle = truecast.export(
        model,
        tuple(torch.rand(2, 1, 3, 8, 40)),
        out=tmp_path,
        dynamic={"left": free, "right": free},
        target="onnx,tensorrt,openvino",
        opset=17,
    )
    expected = [("FFSGWCVolume", {"max_disp": 5, "cv_group": 2, "normalize": 1} | USUAL)]
    for name in ("model.onnx", "model.tensorrt.onnx"):
        assert custom_nodes(tmp_path / name) == expected
    for artifact in bundle.manifest.artifacts:
        assert_gives_answers(bundle, model, [tuple(torch.rand(2, 3, 3, 8, 71))], artifact.id)


def test_the_node_survives_a_search(tmp_path):
    def forward(m, x):
        return m.b(clipped(m.a(x), 0.5))

    model = Function(forward, a=nn.Linear(32, 64), b=nn.Linear(64, 8)).eval()
    data = [(torch.rand(1, 32),) for _ in range(64)]
    settings = {"out": tmp_path, "data": data, "judge_as": "embedding"}
    bundle = truecast.export(model, data[0], target="tensorrt", precision="int8,fp16", **settings)
    for artifact in bundle.manifest.artifacts:
        assert custom_nodes(tmp_path / artifact.path)[0][0] == "Clipped"
        actual = torch.from_numpy(stock_runner(bundle, artifact.id)(*data[0])[0])
        assert torch.cosine_similarity(actual, model(*data[0])) > 0.99
    bundle = truecast.optimize(model, data[0], out=tmp_path, target="onnx")
    assert custom_nodes(bundle.best_path)[0][1]["limit"] == 0.5
    assert all(candidate.passed for candidate in bundle.manifest.rejected)


@plugin("Clipped", version="2")
def clipped(x, limit):
    return x.clamp(-limit, limit)


def test_calls_with_other_attributes_keep_their_own_maths(tmp_path):
    model, x = Function(lambda m, x: clipped(x, 1.0) + clipped(3 * x, 2.0)), torch.randn(2, 9)
    assert_gives_answers(truecast.export(model, x, out=tmp_path), model, [(torch.randn(2, 9),)])
    assert [each["limit"] for _, each in custom_nodes(tmp_path / "model.onnx")] == [1, 2]
    with pytest.raises(truecast.CheckError, match="Clipped with different maths"):
        truecast.export(model, x, out=tmp_path, target="tensorrt")


CODE = """
import torch
def halves(x, gain=2):
    return x[:, :2] * gain, x[:, 2:]
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    def forward(self, x):
        a, b = halves(self.block(x))
        return a - b
"""


def test_a_submodule_and_a_function_of_an_unmodified_model(cli, tmp_path):
    (tmp_path / "plain.py").write_text(CODE)
    line = "export plain.py:Net --random-weights --input x:batch,4 -o out"
    flags = "--plugin block=Block:sizes=[4,4],namespace=own --plugin plain:halves=Halves"
    assert cli(f"{line} {flags}").exit_code == 0
    assert custom_nodes("out/model.onnx") == [
        ("Block", USUAL | {"sizes": [4, 4], "plugin_namespace": b"own"}),
        ("Halves", USUAL | {"gain": 2}),
    ]
    assert_gives_answers("out", __import__("plain").Net(), [(torch.randn(5, 4),)])
    assert "no submodule" in cli(f"{line} --plugin blok=Block").stderr


def with_symbolic(maths, name="Scaled"):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            return maths(x, gain)

        @staticmethod
        def symbolic(g, x, gain):
            return g.op(name, x, gain_f=gain, plugin_version_s="3")

    return Function(lambda m, x: Scaled.apply(m.a(x), 2) + x, a=nn.Linear(4, 4)).eval()


@pytest.mark.parametrize(("name", "count"), [("Scaled", 1), ("own::Scaled", 1), ("Tanh", 0)])
def test_a_node_from_symbolic_is_kept_unless_it_is_standard(tmp_path, name, count):
    model = with_symbolic(lambda x, gain: (gain * x).tanh(), name)
    bundle = truecast.export(model, torch.rand(2, 4), out=tmp_path, dynamic={"x": {0: "batch"}})
    expected = ("Scaled", USUAL | {"gain": 2.0, "plugin_version": b"3"})
    assert custom_nodes(bundle.best_path) == [expected] * count
    assert_gives_answers(bundle, model, [(torch.randn(3, 4),)])


@pytest.mark.parametrize(
    "placeholder",
    [lambda x, _: torch.zeros(x.shape), lambda x, _: x.new_ones(2, 4), lambda x, _: x * 0],
)
def test_a_placeholder_never_becomes_a_constant(tmp_path, placeholder):
    with pytest.raises(truecast.ExportError, match="write its maths"):
        truecast.export(with_symbolic(placeholder), torch.rand(2, 4), out=tmp_path)


@pytest.mark.parametrize("has_plugins", [False, True])
def test_tensorrt_rejects_a_plugin_with_the_name_of_a_standard_operator(has_plugins):
    model = ir.from_onnx_text(
        """<ir_version: 9, opset_import: ["": 20, "trt.plugins": 1]>
        main (float[2] x) => (float[2] y) { y = trt.plugins.Clip(x) }
        <domain: "trt.plugins", opset_import: ["": 20]>
        Clip (a) => (b) { b = Tanh(a) }"""
    )
    (violation,) = violations(model, has_plugins)
    assert "a plugin named Clip" in violation
