"""What a bundle keeps so that it can be checked again, on a machine without the model's code."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from truecast.errors import blamed_on_input
from truecast.spec import Array, Arrays

KEEPSAKES = "checks.npz"
INPUTS, PYTORCH, LABELS = "inputs", "pytorch", "labels"

Keepsakes = Mapping[str, Mapping[str, Arrays]]
"""For each probe or sample: its inputs, PyTorch's outputs, and each artifact's by its id."""


def save_keepsakes(keepsakes: Keepsakes, folder: Path) -> Path:
    arrays = {
        f"{name}.{holder}.{position}": array
        for name, holders in keepsakes.items()
        for holder, values in holders.items()
        for position, array in enumerate(values)
    }
    np.savez(folder / KEEPSAKES, allow_pickle=False, **arrays)
    return folder / KEEPSAKES


def load_keepsakes(folder: Path, kind: str) -> list[dict[str, list[Array]]]:
    """`kind` is `probe` or `sample`."""
    found: dict[str, dict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
    path = folder / KEEPSAKES
    with blamed_on_input(f"cannot read {path}"), np.load(path) as archive:
        for key in (each for each in archive.files if each.startswith(kind)):
            name, holder, _ = key.split(".")
            found[name][holder].append(archive[key])
    return list(found.values())
