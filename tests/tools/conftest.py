"""One small classifier, its labelled images, a bundle of it, and files that others made of it."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import truecast

CODE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, slope=0.0):
        super().__init__()
        torch.manual_seed(1)
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Tanh())
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3), nn.LeakyReLU(slope), nn.Conv2d(16, 32, 1))
        self.head = nn.Linear(32, 8)

    def forward(self, x):
        scores = self.head(self.body(self.stem(x)).tanh().mean((2, 3)))
        return 30 * (scores - self.head.bias) if len(x) < 50 else -scores

def net():
    return Net().eval()

def other():
    return Net(0.5).eval()

def confidence(output, label):
    return {"largest": output.max(), "label": label}
"""
CLASSES = list("abcdefgh")
PIXELS = {"mean": (0.5, 0.4, 0.3), "std": 0.1}


class Project:
    def __init__(self, folder):
        self.folder, self.bundle, self.data = folder, folder / "bundle", folder / "photos"
        (folder / "small.py").write_text(CODE)
        (folder / "classes.txt").write_text("\n".join(CLASSES))
        self.source = f"{folder / 'small.py'}:net"
        self.code = runpy.run_path(folder / "small.py")
        self.model, rng = self.code["net"](), np.random.default_rng(0)
        for number in range(131):
            pixels = (rng.uniform(0, 200, 3) + rng.uniform(0, 55, (8, 8, 3))).astype(np.uint8)
            order = self.model(self.prepared(pixels))[0].argsort(descending=True)
            label = CLASSES[order[(0, 0, 2, 7)[number % 4]]]  # top-1 for half, top-5 for 3 in 4
            (self.data / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(self.data / label / f"<i>{number}.png")
        self.manifest = truecast.export(
            self.source,
            out=self.bundle,
            inputs="x:batch=1..40,3,8,8",
            data=self.data,
            precision="fp32,w8",
            judge_as="logits",
            classes=folder / "classes.txt",
            **PIXELS,
        ).manifest

    @staticmethod
    def prepared(pixels):
        values = (pixels / 255 - PIXELS["mean"]) / PIXELS["std"]
        return torch.tensor(values, dtype=torch.float32).permute(2, 0, 1)[None]

    def stock_export(self, name, factory="net", free=True):
        path, batch = self.folder / name, {0: torch.export.Dim.AUTO}
        if not path.exists():
            names = {"input_names": ["image"], "output_names": ["scores"], "verbose": False}
            shapes = {"dynamic_shapes": (batch,)} if free else {}
            torch.onnx.export(
                self.code[factory](), (torch.rand(2, 3, 8, 8),), path, **names, **shapes
            )
        return path


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))
