"""Finding the positions of an output that belong to padding, from the inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from truecast.spec import Array, Arrays, Axis, InputSpec, OutputSpec

_VALID_MASK_NAMES = ("attention_mask", "decoder_attention_mask", "pixel_mask")


@dataclass(frozen=True)
class Positions:
    """Boolean masks that broadcast to one output of one sample."""

    valid: Array | None = None
    """False for what a mask input marks as padding."""
    subsets: Sequence[Array] = ()
    """Each leaves out what may be padding. The loss is the worst of these and the whole."""


def decode_padding_mask(spec: InputSpec, values: Array) -> Array | None:
    """Return True for each real position if the input is certainly a padding mask, else None."""
    name = spec.name.lower()
    if values.ndim < 2 or not values.size or not ((values == 0) | (values == 1)).all():
        return None
    if name in _VALID_MASK_NAMES:
        return np.asarray(values == 1)
    # PyTorch's key_padding_mask marks the padding, which follows the values.
    is_right_padded = not values[..., 0].any() and (values[..., 1:] >= values[..., :-1]).all()
    return np.asarray(values == 0) if name.endswith("padding_mask") and is_right_padded else None


def _align(
    mask: Array, dims: Sequence[int | Axis], spec: OutputSpec, output: Array
) -> Array | None:
    """Reshape a [batch, *positions] `mask` to the leading or else the trailing axes of `output`."""
    if output.ndim != len(spec.shape) or output.ndim < mask.ndim or len(mask) != len(output):
        return None
    for start in (1, output.ndim - mask.ndim + 1):
        axes = slice(start, start + mask.ndim - 1)
        is_dynamic = [isinstance(dim, Axis) for dim in dims[1 : mask.ndim]]
        if (
            output.shape[axes] == mask.shape[1:]
            and [size is None for size in spec.shape[axes]] == is_dynamic
        ):
            return np.expand_dims(mask, (*range(1, start), *range(axes.stop, output.ndim)))
    return None


def _find_unrepeated_positions(values: Array) -> Iterator[Array]:
    """Yield, for either end of axis 1 whose value repeats, the positions with another value."""
    rows = values.reshape(*values.shape[:2], -1)
    for end, neighbor in ((0, 1), (-1, -2)):
        if (rows[:, end] == rows[:, neighbor]).all(-1).any():
            yield (rows != rows[:, [end]]).any(-1)


def _is_axis_certain(
    spec: InputSpec, mask: Array, specs: Sequence[InputSpec], inputs: Arrays, output: Array
) -> bool:
    """Return False if the mask's length may equal the output's by chance."""
    dim, length = spec.shape[1], mask.shape[1]
    for other, values in zip(specs, inputs, strict=True):
        is_other_axis = other.shape[1:2] != (dim,) or ("decoder" in other.name) != (
            "decoder" in spec.name
        )
        if values.shape[1:2] == (length,) and is_other_axis:
            return False
    return isinstance(dim, Axis) or (
        output.ndim > mask.ndim and output.shape[1:].count(length) == 1
    )


def find_positions(
    input_specs: Sequence[InputSpec], inputs: Arrays, spec: OutputSpec, output: Array
) -> Positions:
    """Return the padding of `output`, as far as `inputs` show it."""
    valid, subsets = None, list[Array | None]()
    for input_spec, values in zip(input_specs, inputs, strict=True):
        dims = input_spec.shape
        if (mask := decode_padding_mask(input_spec, values)) is not None:
            aligned = _align(mask, dims, spec, output)
            if aligned is None:
                continue
            if _is_axis_certain(input_spec, mask, input_specs, inputs, output):
                valid = aligned if valid is None else valid & aligned
            else:
                subsets += [aligned, ~aligned]
        elif values.ndim in (2, 3) and values.size and values.shape[1] > 1:
            masks = _find_unrepeated_positions(values)
            subsets += [_align(mask, dims, spec, output) for mask in masks]
        elif values.dtype.kind == "i" and output.ndim > 1 and values.shape == output.shape[:1]:
            is_length = "len" in input_spec.name.lower()
            for axis in {1, output.ndim - 1}:
                if not (is_length or spec.shape[axis : axis + 1] == (None,)):
                    continue
                mask = np.arange(output.shape[axis]) < values[:, None]
                other_axes = tuple(index for index in range(1, output.ndim) if index != axis)
                subsets.append(np.expand_dims(mask, other_axes))
    return Positions(valid, [mask for mask in subsets if mask is not None])
