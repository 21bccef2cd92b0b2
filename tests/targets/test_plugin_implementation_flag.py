"""`--plugin-implementation`, from the command line to the file."""

import onnx
import torch
from support import assert_gives_answers

import truecast
from truecast.ops import group_correlation

MODEL_CODE = """
import torch

class VolumeOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right, groups, levels):
        return left.new_zeros(left.shape[0], groups, levels, *left.shape[2:])

    @staticmethod
    def symbolic(g, left, right, groups, levels):
        volume = g.op("FFSGWCVolume", left, right, max_disp_i=levels, cv_group_i=groups)
        batch, _, height, width = left.type().sizes()
        return volume.setType(left.type().with_sizes([batch, groups, levels, height, width]))

build_volume = VolumeOp.apply

class Net(torch.nn.Module):
    def forward(self, x):
        return build_volume(x, x.tanh(), 2, 3) + x.mean()
"""


def test_the_reference_and_the_node_body_use_the_implementation(cli, tmp_path):
    (tmp_path / "wrapper.py").write_text(MODEL_CODE)
    command = "export wrapper.py:Net --random-weights --input x:batch,4,2,8 -o out"
    flag = "--plugin-implementation FFSGWCVolume=truecast.ops:group_correlation"
    assert "--plugin-implementation FFSGWCVolume=" in cli(command).stderr
    assert cli(f"{command} {flag}").exit_code == 0
    nodes = onnx.load("out/model.onnx").graph.node
    assert [node.op_type for node in nodes if node.domain] == ["FFSGWCVolume"]
    inputs = [(torch.randn(3, 4, 2, 8),)]
    assert_gives_answers("out", lambda x: group_correlation(x, x.tanh(), 3, 2) + x.mean(), inputs)
    verify = "verify out --against wrapper.py:Net --random-weights"
    assert cli(f"{verify} {flag}").exit_code == 0
    assert "placeholder" in cli(verify).stderr


def test_a_declared_plugin_may_depend_on_shapes_alone(tmp_path):
    @truecast.ops.plugin("PriorBox")
    def compute_centers(x):
        return (torch.arange(x.shape[1]) + 0.5) / x.shape[1]

    class Net(torch.nn.Module):
        def forward(self, x):
            return x + compute_centers(x)

    bundle = truecast.export(Net(), (torch.rand(1, 4),), out=tmp_path)
    assert truecast.load(bundle)(torch.zeros(1, 4)).tolist() == [[0.125, 0.375, 0.625, 0.875]]
