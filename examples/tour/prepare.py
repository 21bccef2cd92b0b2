"""Draws striped pictures, and trains the classifier on them for a moment."""

from pathlib import Path

import numpy as np
import torch
from model import Net
from PIL import Image

CLASSES = {"across": (1, 0), "down": (0, 1), "slanted": (1, 1)}
here, rng = Path(__file__).parent, np.random.default_rng(0)
rows, columns = np.indices((32, 32))
pictures, labels = [], []
for label, (name, (a, b)) in enumerate(CLASSES.items()):
    (folder := here / "images" / name).mkdir(parents=True, exist_ok=True)
    for number in range(60):
        wave = np.sin((a * rows + b * columns) * rng.uniform(0.6, 1.2) + rng.uniform(0, 6))
        pixels = 128 + wave[..., None] * rng.uniform(50, 100, 3) + rng.uniform(-25, 25, (32, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        pictures.append(pixels.transpose(2, 0, 1) / 255)
        labels.append(label)

torch.manual_seed(0)
model, x = Net(width=32), torch.tensor(np.array(pictures), dtype=torch.float32)
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _ in range(60):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), torch.tensor(labels)).backward()
    optimizer.step()

(weights := here / "weights").mkdir(exist_ok=True)
torch.save({"state_dict": model.state_dict(prefix="module."), "epoch": 1}, weights / "last.ckpt")
(weights / "train.yaml").write_text("model:\n  width: 32\n  learning_rate: 0.005\n")
(weights / "classes.txt").write_text("\n".join(CLASSES) + "\n")
