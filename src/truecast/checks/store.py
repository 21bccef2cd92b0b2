"""Lists of arrays in files, which is how they pass between processes."""

from pathlib import Path

import numpy as np

from truecast.spec import Array, Arrays


def save_arrays(stem: Path, arrays: Arrays) -> Path:
    path = stem.with_name(f"{stem.name}.npz")
    np.savez(path, *arrays)
    return path


def load_arrays(path: Path) -> list[Array]:
    with np.load(path) as archive:
        return [archive[name] for name in archive.files]
