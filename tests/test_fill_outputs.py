"""An output that only ever holds the padding of an empty selection verifies nothing."""

import pytest
import torch
import torch.nn.functional as F
from networks import Function

import truecast
from truecast.capture.eager import Eager
from truecast.capture.probing import Prober
from truecast.search.probes import probe_values
from truecast.settings import Interface


def copy_selection(x, keep):
    padded, selected = x.new_zeros(x.shape), x[keep]
    padded[: len(selected)] = selected
    return padded


def overwrite_rejected(x, keep):
    x = x.clone()
    x[~keep] = -1
    return x


def describe_outputs(compute_output, directory, threshold=2.0):
    model = Function(lambda _, x: (x + 1, compute_output(x, x[:, 0].sigmoid() > threshold)))
    eager = Eager(model, (torch.linspace(-1, 1, 24).view(6, 4),), None, Interface())
    prober = Prober(eager, directory, 0)
    return probe_values(eager, prober, None)[0].describe_empty_outputs(prober.probes)


@pytest.mark.parametrize(
    "compute_output",
    [
        copy_selection,
        overwrite_rejected,
        lambda x, keep: F.pad(x[keep], (0, 0, 0, 6 - len(x[keep]))),
        lambda x, keep: torch.cat([x[keep], torch.zeros(6, 4)])[:6] * x.abs().max(),
        lambda x, keep: torch.where(keep[:, None], x, 0).clamp(0, 9),
        lambda x, keep: torch.where(keep, x.argmax(1), -1),
        lambda x, keep: x.masked_fill(~keep[:, None], -1),
        lambda x, keep: x * keep[:, None].float(),
    ],
)
def test_padding_is_refused_unless_something_is_selected(compute_output, tmp_path):
    assert "only its fill value" in describe_outputs(compute_output, tmp_path)
    assert describe_outputs(compute_output, tmp_path, threshold=0.5) is None


@pytest.mark.parametrize(
    "compute_output",
    [
        lambda x, keep: torch.arange(4.0) + x.new_zeros(4),
        lambda x, keep: (x[keep], torch.zeros(3))[1],
        lambda x, keep: (x.masked_fill(keep[:, None], 0).tanh() + torch.arange(4) * 9).argmax(1),
        lambda x, keep: (torch.cat([x[keep], x]).tanh() + torch.arange(4) * 9).argmax(1),
        lambda x, keep: keep,
    ],
)
def test_constants_and_constant_predictions_are_accepted(compute_output, tmp_path):
    assert describe_outputs(compute_output, tmp_path) is None


def test_export_refuses_detections_that_are_always_padding(tmp_path):
    def forward(_, x):
        keep = x[:, 0].sigmoid() > 2
        return {"features": x + 1, "boxes": copy_selection(x, keep), "count": keep.sum()}

    with pytest.raises(truecast.TruecastError, match="'boxes' holds only its fill value"):
        truecast.export(Function(forward), torch.randn(6, 4), out=tmp_path)


def test_export_refuses_a_buffer_that_a_loop_never_fills(tmp_path):
    def forward(_, x):
        boxes = torch.zeros(6, 4)
        for index, row in enumerate(x[x[:, 0].sigmoid() > 2]):
            boxes[index] = row * 2
        return {"features": x + 1, "boxes": boxes}

    with pytest.raises(truecast.TruecastError, match="'boxes' holds only its fill value"):
        truecast.export(Function(forward), torch.randn(6, 4), out=tmp_path)


def test_nms_of_no_candidates_is_padding(tmp_path):
    nms = pytest.importorskip("torchvision.ops").nms

    def suppress_boxes(x, keep):
        boxes = x[keep]
        return torch.cat([boxes[nms(boxes, boxes[:, 0], 0.5)], torch.zeros(6, 4)])[:6]

    assert "only its fill value" in describe_outputs(suppress_boxes, tmp_path)
