"""A file's outputs as tensor files or an image."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import numpy as np
import safetensors.numpy

from truecast.data import images, tensors
from truecast.errors import UsageError
from truecast.scratch import scratch
from truecast.spec import Array

SUFFIXES = tensors.SUFFIXES | images.SUFFIXES


def _save(outputs: Mapping[str, Array], path: Path, name: Path) -> str | None:
    suffix, (first, *others) = path.suffix.lower(), outputs.values()
    if suffix in images.SUFFIXES:
        pictures = {
            key: found for key, each in outputs.items() if (found := images.as_picture(each))
        }
        if not pictures:
            shapes = [list(each.shape) for each in outputs.values()]
            raise UsageError(
                f"{name} needs an output that is one image, but the shapes are {shapes}"
            )
        key, (picture, (black, white)) = pictures.popitem()
        picture.save(path)
        return (
            f"The image is the output {key!r}, with {black:.4g} as black and {white:.4g} as white."
        )
    if suffix == ".npy" and others:
        raise UsageError(f"{name} cannot hold all of {list(outputs)}; use .npz, or --keep-outputs")
    with path.open("wb") as file:
        if suffix == ".npy":
            np.save(file, first)
        elif suffix == ".npz":
            np.savez(file, allow_pickle=False, **outputs)
        elif suffix == ".safetensors":
            file.write(
                safetensors.numpy.save({key: np.array(e, order="C") for key, e in outputs.items()})
            )
        else:
            torch = import_module("torch")
            named = {key: torch.tensor(each) for key, each in outputs.items()}
            torch.save(named if others else torch.tensor(first), file)
    return None


def write_outputs(outputs: Mapping[str, Array], path: Path) -> str | None:
    """Whole or not at all. Gives a note on how an image was made."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch(path.parent) as folder:
            note = _save(outputs, staged := folder / path.name, path)
            staged.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None
    return note
