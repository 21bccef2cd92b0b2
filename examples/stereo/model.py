"""A small stereo network: features, a cost volume, and refinement. Images are in 0..255."""

import torch
from torch import nn
from torch.nn import functional

from truecast.ops import group_correlation


@torch.compile
def normalised(image):
    return image / 127.5 - 1


class Stereo(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args = args
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 5, 2, 2), nn.GELU(), nn.Conv2d(16, 64, 5, 2, 2), nn.InstanceNorm2d(64)
        )
        self.refine = nn.Sequential(nn.Conv2d(65, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 1, 1))

    def forward(self, left, right):
        levels = self.args.max_disp // 4
        with torch.autocast("cuda", enabled=self.args.mixed_precision):
            a, b = self.features(normalised(left)), self.features(normalised(right))
            volume = group_correlation(a, b, levels, self.args.cv_group, self.args.normalize)
            chances = (40 * functional.avg_pool2d(volume.mean(1), 5, 1, 2)).softmax(1)
            disp = (chances * torch.arange(levels, device=left.device)[:, None, None]).sum(1, True)
            for _ in range(self.args.valid_iters):
                disp = disp + 0.05 * self.refine(torch.cat([a, disp / levels], 1))
        return 4 * functional.interpolate(disp, scale_factor=4, mode="bilinear")
