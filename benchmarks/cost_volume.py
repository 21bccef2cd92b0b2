"""The body of `group_correlation` on ONNX Runtime, beside a form with one step a disparity.

uv run python benchmarks/cost_volume.py
"""

from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

import truecast

# isort: split
import torch
from torch.nn import functional

from truecast.checks.statistics import speed_ratio
from truecast.search.timing import interleaved
from truecast.workers.tasks import time_calls

GROUPS, LEVELS, SHAPE = 8, 48, (1, 224, 152, 240)


def per_disparity(left, right, levels, groups, normalize):
    left, right = (each.unflatten(1, (groups, -1)) for each in (left, right))
    left_norm, right_norm = (each.square().sum(2).sqrt() for each in (left, right))
    width, planes = left.shape[-1], []
    for d in range(levels):
        plane = (left[..., d:] * right[..., : width - d]).sum(2)
        if normalize:
            plane = plane / (left_norm[..., d:] * right_norm[..., : width - d] + 1e-5)
        planes.append(functional.pad(plane, (d, 0)))
    return torch.stack(planes, 2)


class Volume(torch.nn.Module):
    def __init__(self, function, normalize):
        super().__init__()
        self.function, self.normalize = function, normalize

    def forward(self, left, right):
        return self.function(left, right, LEVELS, GROUPS, self.normalize)


def main():
    pair = torch.randn(2, *SHAPE).unbind()
    arrays = [each.numpy() for each in pair]
    for normalize in (1, 0):
        timers = {}
        with TemporaryDirectory() as folder:
            for function in (truecast.ops.group_correlation, per_disparity):
                model = Volume(function, normalize).eval()
                run = truecast.load(truecast.export(model, pair, out=f"{folder}/out"))
                timers[function.__name__] = partial(time_calls, partial(run, *arrays))
            times = interleaved(timers)
        figures = ", ".join(f"{name} {1e3 * median(each):.0f} ms" for name, each in times.items())
        print(f"normalize={normalize}: {figures}: {speed_ratio(*times.values()):.2f}×")


if __name__ == "__main__":
    main()
