"""The example input, from the source, `--example` and `--input`."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from truecast import memory
from truecast.data import images
from truecast.data.files import files_in
from truecast.data.tensors import read_tensors
from truecast.errors import UsageError
from truecast.parameters import signature_of
from truecast.settings import ModelSettings, Pixels
from truecast.shapes import USUAL_SIZE, InputShape
from truecast.sources.source import Source
from truecast.spec import Axis, InputSpec, Sizes


def _shape_of(
    shape: InputShape, like: Any, sizes: dict[str, int], rules: Mapping[str, int]
) -> torch.Size:
    hints = like.shape if isinstance(like, Tensor) and like.ndim == len(shape.dims) else None
    for k, (name, low, high, usual) in shape.named.items():
        wanted = hints[k] if hints else 1 if k == 0 and len(shape.dims) > 1 else USUAL_SIZE
        wanted, step = max(low, min(wanted, high or wanted)), rules.get(name, 1)
        ruled = (wanted + -wanted % step, wanted - wanted % step)
        sizes.setdefault(name, usual or next((n for n in ruled if low <= n <= (high or n)), wanted))
    size = torch.Size(dim if isinstance(dim, int) else sizes[dim.name] for dim in shape.dims)
    memory.require_room_for(math.prod(size), f"--input {shape.name}")
    return size


def _tensor(size: torch.Size, dtype_name: str | None, like: Any, white: float, seed: int) -> Tensor:
    """Known values are repeated to the size, so that token ids stay valid."""
    if isinstance(like, Tensor) and like.ndim == len(size) and like.numel():
        places = np.ix_(*(np.arange(n) % m for n, m in zip(size, like.shape, strict=True)))
        return like[places].to(getattr(torch, dtype_name) if dtype_name else like.dtype)
    dtype = getattr(torch, dtype_name or "float32")
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype is torch.uint8:
        return (
            torch.rand(size, generator=generator) * (255 if dtype is torch.uint8 else white)
        ).to(dtype)
    return torch.ones(size, dtype=dtype)


def _free_axes(shapes: Mapping[str, InputShape]) -> dict[str, Any]:
    return {name: {k: each[:3] for k, each in s.named.items()} for name, s in shapes.items()}


def _by_argument(example: Any, parameters: Sequence[str]) -> dict[str, Any]:
    if isinstance(example, Mapping):
        return dict(example)
    given = () if example is None else example if isinstance(example, tuple | list) else [example]
    return dict(zip(parameters, given, strict=False))


def _like_data(path: Path, flags: Pixels) -> Any:
    """The first sample, if that can be read without knowing the model's input."""
    files = files_in(path) if path.is_dir() else [path]
    if photo := next((each for each in files if each.suffix.lower() in images.SUFFIXES), None):
        image = images.open_image(photo)
        sides = tuple(Axis(name=name) for name in ("height", "width"))
        frame = images.Frame(1 if image.mode in ("L", "F") else 3, sides, False, False)
        return torch.from_numpy(
            images.preprocess(image, images.preprocessing_for(frame, None, flags))
        )
    if path.suffix.lower() != ".npy":
        return None
    row = torch.tensor(read_tensors(path)[:1])
    return row.float() if row.is_floating_point() else row


def _like_file(
    specs: Sequence[InputSpec], usual: Sizes, arguments: Sequence[str], renamed: Mapping[str, str]
) -> dict[str, InputShape]:
    """A file's inputs are the arguments of their names, or else those in their places."""
    names = [renamed.get(spec.name, spec.name) for spec in specs]
    names = (
        names if set(names) <= set(arguments) or len(names) > len(arguments) else list(arguments)
    )
    return {n: InputShape.of(n, spec, usual) for n, spec in zip(names, specs, strict=False)}


def with_example(
    source: Source,
    settings: ModelSettings,
    is_given: bool,
    specs: Sequence[InputSpec],
    usual: Sizes,
) -> Source:
    """`specs` are those of a file that the model is to be called like."""
    is_given = is_given or settings.example is not None
    forward = signature_of(source.model.forward)
    parameters, kinds = list(forward.parameters), {p.kind for p in forward.parameters.values()}
    arguments = dict(
        zip(
            settings.input_names,
            _by_argument(source.example, parameters) or parameters,
            strict=False,
        )
    )
    example = source.example
    if settings.example:
        example = tree_map_only(np.ndarray, torch.tensor, read_tensors(settings.example))
        if isinstance(example, Mapping):
            example = {arguments.get(key, key): value for key, value in example.items()}
            is_unnamed = len(example) == 1 or all(key.startswith("arr_") for key in example)
            if is_unnamed and not example.keys() <= set(parameters):
                example = tuple(example.values())
    if example is None and not (settings.inputs or specs) and isinstance(settings.data, Path):
        example = _like_data(settings.data, settings)
    known = _by_argument(example, parameters)
    if not (settings.inputs or specs):
        dynamic = {name: axes for name, axes in source.dynamic.items() if name in known}
        return replace(source, example=example, dynamic=dynamic)
    shapes = {arguments.get(s.name, s.name): s for s in map(InputShape.parse, settings.inputs)}
    if specs:
        tensors = [name for name, each in known.items() if isinstance(each, Tensor)]
        places = tensors if is_given else [*tensors, *(p for p in parameters if p not in known)]
        shapes = _like_file(specs, {} if is_given else usual, places, arguments)
        if is_given:
            return replace(source, example=example, dynamic=_free_axes(shapes))
        known = {
            name: each for name, each in known.items() if name in shapes or name not in tensors
        }
    is_open = kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
    if not is_open and (unknown := shapes.keys() - set(parameters)):
        raise UsageError(
            f"--input {min(unknown)} does not fit forward{forward}; use the argument's own name, "
            "or rename it with --input-names"
        )
    for name, like in known.items():  # a mask follows the ids that have its shape
        twins = (
            s
            for n, s in shapes.items()
            if isinstance(known.get(n), Tensor)
            and isinstance(like, Tensor)
            and known[n].shape == like.shape
        )
        if name not in shapes and not settings.example and (twin := next(twins, None)):
            shapes[name] = replace(twin, name=name, dtype=None)
    completed, sizes = dict(known), dict[str, int]()
    for number, (name, shape) in enumerate(shapes.items()):
        like = known.get(name)
        size = _shape_of(shape, like, sizes, settings.multiple_of)
        if settings.example and like is not None and getattr(like, "shape", None) != size:
            raise UsageError(f"{name!r} in {settings.example} has another shape than in --input")
        completed[name] = _tensor(size, shape.dtype, like, settings.scale or 1, number)
    dynamic = _free_axes(shapes)
    if inspect.Parameter.VAR_POSITIONAL in kinds and not completed.keys() <= set(parameters[:-1]):
        return _positional(source, completed, dynamic, parameters[0])
    return replace(source, example=completed, dynamic=dynamic)


def _positional(
    source: Source, example: dict[str, Any], dynamic: dict[str, Any], star: str
) -> Source:
    """For `forward(*inputs)`, whose tensors are numbered."""
    numbered = {f"{star}_{k}": dynamic.get(name, {}) for k, name in enumerate(example)}
    return replace(source, example=tuple(example.values()), dynamic=numbered)
