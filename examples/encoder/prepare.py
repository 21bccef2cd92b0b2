"""Write a seeded training checkpoint and its config: small, or 9.7 GB with --full."""

import argparse
from pathlib import Path

import torch
from model import Encoder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--full", action="store_true")
parser.add_argument("--folder", type=Path, default=Path(__file__).with_name("weights"))
parser.add_argument("--image", type=int, default=448)
arguments = parser.parse_args()

sizes = {"image": arguments.image}
sizes |= {} if arguments.full else {"width": 128, "depth": 2, "heads": 4}
section = sizes | {"drop_path": 0.1, "gradient_checkpointing": True}
torch.manual_seed(0)
parts = torch.nn.ModuleDict({"x_encoder": Encoder(**sizes), "predictor": torch.nn.Linear(64, 64)})
arguments.folder.mkdir(parents=True, exist_ok=True)
torch.save({"epoch": 3, "model_state_dict": parts.state_dict()}, arguments.folder / "checkpoint.pt")
lines = [
    "encoder:",
    *(f"  {key}: {value}" for key, value in section.items()),
    "train:",
    "  lr: 1e-4",
]
(arguments.folder / "config.yaml").write_text("\n".join(lines) + "\n")
