import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from operators.harness import assert_matches, export, normal, tied
from torch import nn

from truecast.errors import ExportError, UsageError
from truecast.targets.onnx import kernel_table

IMAGES = [(2, 4, 8, 6), (1, 4, 5, 7)]


def ordinary(x):
    tokens = F.layer_norm(x.flatten(2).mT, (4,))[:, None]
    integers = (x * 100).long()
    return (
        F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True),
        [F.mish(x), F.hardswish(x), F.gelu(x), F.group_norm(x, 2), F.rms_norm(tokens, (4,))],
        [x.mean((2, 3)), x.amax(1), x.norm(dim=1), x.logsumexp(0), x.cummax(2).values],
        [*x.chunk(3, 1), *x.split([1, 3], 1), F.pad(x, (1, 2), value=3), x.triu(1)],
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.fold(F.unfold(x, 3, padding=1, stride=2), x.shape[2:], 3, padding=1, stride=2),
        [integers & 6, integers | -9, integers.int() ^ 77, ~integers, (x > 0).any(1)],
    )


@pytest.mark.parametrize("opset", [13, 17, 28])
def test_the_opset_asked_for_is_written(opset):
    assert_matches(ordinary, *normal(*IMAGES), opset=opset)


@pytest.mark.parametrize("opset", [17, 20])
def test_operators_that_changed_in_opset_20(opset):
    def sample(x):
        return F.grid_sample(x, x[..., :2], align_corners=False), torch.fft.rfft(x, dim=2).abs()

    assert_matches(sample, *normal(*IMAGES), opset=opset)


def test_an_operator_too_new_is_named():
    def warp(x):
        return F.grid_sample(x, x[..., :3], align_corners=False)

    with pytest.raises(ExportError, match=r"GridSample.* opset 17; the lowest .* is 20"):
        export(warp, tuple(normal((1, 2, 4, 4, 4))), opset=17)


def test_an_impossible_opset_is_bad_usage():
    with pytest.raises(UsageError, match="from 13 to 28"):
        export(torch.relu, tuple(normal((2,))), opset=9)


def test_types_without_a_kernel():
    (weight,) = normal((4, 4, 3, 3))

    def compute(x):
        mask = x > 0
        return (
            F.conv2d(x.double(), weight.double()).erf(),
            torch.where(mask, x < 2, x < -1),
            x.long().relu(),
            x.short().amax(1),
            mask.cummax(2).values,
        )

    exported = assert_matches(compute, *tied(*IMAGES))
    assert any("Conv: computed in float32" in repair.detail for repair in exported.repairs)


def test_batch_norm_is_folded_into_the_convolution():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU()).eval()
    nn.init.normal_(model[1].running_mean)
    assert assert_matches(model, *normal(*IMAGES), opset=17).op_types == ["Conv", "Relu"]


@pytest.mark.skipif(onnxruntime.get_device() != "CPU", reason="a GPU build crashes when asked")
def test_the_table_of_kernels_is_the_runtimes_own():
    assert kernel_table.stored() == kernel_table.installed()
