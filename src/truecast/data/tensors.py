"""Files of tensors, read without running any code from them."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np

from truecast.data.samples import Sample, as_rows
from truecast.errors import UsageError, blamed_on_input
from truecast.filenames import link_as_utf8
from truecast.spec import Array, InputSpec

SUFFIXES = frozenset((".npy", ".npz", ".pt", ".pth", ".safetensors"))
_LABELS = ("label", "labels", "y", "target", "targets")


def read_tensors(path: Path) -> Any:
    """Arrays or tensors, in whatever dicts and lists the file has. Only PyTorch's need torch."""
    if not path.is_file():
        raise UsageError(f"the file {path} does not exist")
    with blamed_on_input(f"cannot read tensors from {path}"), link_as_utf8(path) as link:
        match path.suffix.lower():
            case ".npy":
                return np.load(path, mmap_mode="r")
            case ".npz":
                return dict(np.load(path))
            case ".safetensors":
                return import_module("safetensors.torch").load_file(link)
            case _:
                load = import_module("torch").load
                return load(link, "cpu", weights_only=True, mmap=is_zipfile(path))


def as_array(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)
    return np.asarray(value)


def inputs_in(
    content: Any, specs: Sequence[InputSpec], path: Path | str
) -> tuple[list[Array], Any]:
    """An array for each input, and the labels if there are any."""
    names = [spec.name for spec in specs]
    labels = None
    if isinstance(content, Mapping):
        by_name = {str(key).casefold(): value for key, value in content.items()}
        label = next((key for key in _LABELS if key in by_name and key not in names), None)
        labels = by_name.pop(label) if label else None
        if all(name.casefold() in by_name for name in names):
            content = [by_name[name.casefold()] for name in names]
        elif len(by_name) == 1 or all(key.startswith("arr_") for key in by_name):
            content = list(by_name.values())
        else:
            raise UsageError(f"{path} holds {list(content)[:10]}, but the inputs are {names}")
    values = list(content) if isinstance(content, tuple | list) else [content]
    if len(values) == len(specs) + 1 and labels is None:
        labels = values.pop()
    if len(values) != len(specs) or not all(hasattr(each, "dtype") for each in values):
        raise UsageError(f"{path} does not hold one tensor for each of the inputs {names}")
    arrays = list(map(as_array, values))
    if any(each.dtype.kind not in "fiub" for each in arrays):
        raise UsageError(f"{path} holds something other than real numbers")
    return arrays, None if labels is None else as_array(labels)


def tensor_samples(path: Path, name: str, specs: Sequence[InputSpec]) -> Sequence[Sample]:
    content = read_tensors(path)
    if isinstance(content, list | tuple) and (
        len(content) > len(specs) + 1 or any(isinstance(e, Mapping | list | tuple) for e in content)
    ):
        parts = (inputs_in(each, specs, path) for each in content)
        return list(chain(*(as_rows(f"{name}[{k}]", *p, specs) for k, p in enumerate(parts))))
    return as_rows(name, *inputs_in(content, specs, path), specs)
