"""A detector that resizes its images, and whose coarsest map is one cell at the example's size."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from support import assert_gives_answers
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import nms

import truecast
from truecast.capture.eager import Eager
from truecast.search import proof
from truecast.settings import Interface


class Anchored(nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = GeneralizedRCNNTransform(32, 64, [0.5] * 3, [0.2] * 3, size_divisible=8)
        self.offsets = nn.Conv2d(3, 4, 3, stride=32, padding=1)
        self.anchors = AnchorGenerator(((8,),), ((1.0,),))

    def forward(self, x):
        images, _ = self.transform(x)
        offsets = self.offsets(images.tensors)
        anchors = torch.stack(self.anchors(images, [offsets]))
        return anchors + offsets.flatten(2).mT


def test_it_is_right_at_every_aspect_ratio(tmp_path):
    model, free = Anchored().eval(), {"x": {2: "height", 3: "width"}}
    bundle = truecast.export(model, (torch.rand(1, 3, 32, 32),), out=tmp_path, dynamic=free)
    sizes = [(32, 32), (30, 47), (51, 33), (9, 70), (90, 11), (1, 20)]
    assert_gives_answers(bundle, model, [(torch.rand(1, 3, *each),) for each in sizes])
    assert not [each for each in bundle.manifest.repairs if each.kind == "branch"]


def test_sizes_that_held_only_while_tracing_are_not_noted_in_the_file(tmp_path, monkeypatch):
    class Grid(nn.Module):
        def forward(self, x):
            rows, columns = (x.sum(axis).sin().cos().exp() for axis in (1, 0))
            return (columns * rows.sum()).sin().cos().exp().sum()

    def noting_one_size(model, opset, finish=proof.finish):
        repairs = finish(model, opset)
        for value in (value for node in model.graph for value in node.outputs):
            if value.shape and len(value.shape) == 1:
                value.shape = ir.Shape(["side"])
        return repairs

    monkeypatch.setattr(proof, "finish", noting_one_size)
    free = {"x": {0: "height", 1: "width"}}
    bundle = truecast.export(Grid(), (torch.rand(6, 6),), out=tmp_path, dynamic=free)
    assert_gives_answers(bundle, Grid(), [(torch.rand(3, 70),)])


def test_a_near_tie_is_seen_to_be_one_and_a_clear_order_is_not():
    class Ranking(nn.Module):
        def __init__(self, gap):
            super().__init__()
            scores = torch.linspace(0.5, 1, 200)
            self.scores = nn.Buffer(torch.stack([scores, scores * (1 + gap)], 1))

        def forward(self, x):
            return (self.scores + 0 * x).topk(1).indices

    def share_turned(gap):
        eager = Eager(Ranking(gap), (torch.ones(1),), None, Interface())
        orders = [order for (order,) in eager.under_rounding([np.ones(1, "float32")])]
        return (np.min(orders, 0) == 0).mean()

    assert share_turned(4e-7) > 0.9
    assert share_turned(1e-5) == 0


class Suppressing(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = ((nn.Conv2d(n, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for n in (3, 8))
        self.backbone = nn.Sequential(*(layer for block in blocks for layer in block))
        self.boxes, self.scores = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 1, 1)
        self.box_scale = 1.0
        for norm in self.backbone[1::3]:
            norm.running_mean.normal_(std=0.1)

    def forward(self, x):
        features = self.backbone(x)
        corners = self.boxes(features)[0].flatten(1).T * 10
        boxes, scores = torch.cat([corners, corners + 1], 1), self.scores(features).flatten()
        kept = nms(boxes, scores, 0.5)
        return boxes[kept] * self.box_scale, scores[kept]


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_verify_blames_no_layer_for_a_difference_after_nms(tmp_path, target):
    model = Suppressing().eval()
    bundle = truecast.export(model, (torch.rand(1, 3, 7, 7),), out=tmp_path, target=target)
    model.box_scale = 2.0
    assert "arises after 'scores'" in truecast.verify(bundle, model).files[0].reason
    model.box_scale = 1.0
    model.boxes.weight.data *= 2
    assert "not in the file is 'boxes'" in truecast.verify(bundle, model).files[0].reason


def test_export_blames_no_layer_for_a_difference_after_nms(tmp_path, monkeypatch):
    def save_with_other_threshold(model, path, save=proof.save):
        for node in model.graph.all_nodes():
            if node.op_type == "NonMaxSuppression":
                threshold = ir.node("Constant", [], {"value": ir.tensor(np.float32([0.01]))})
                node.prepend(threshold)
                node.replace_input_with(3, threshold.outputs[0])
        save(model, path)

    monkeypatch.setattr(proof, "save", save_with_other_threshold)
    with pytest.raises(truecast.CheckError, match="'Suppressing'; that of 'scores' still matches"):
        truecast.export(Suppressing().eval(), (torch.rand(1, 3, 7, 7),), out=tmp_path)
