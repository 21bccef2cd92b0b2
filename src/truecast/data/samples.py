"""What every source of data gives."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from truecast.errors import UsageError
from truecast.filenames import escape_surrogates
from truecast.spec import Array, Arrays, Axis, InputSpec, batch_axis

Part = Literal["train", "val"]
_GUESSED = (
    "No pixel range is known, so images were read in 0..1, and the results hold for such "
    "inputs only. If the model wants others, pass --scale, --mean and --std."
)


@dataclass(frozen=True)
class Sample:
    name: str
    read: Callable[[], list[Array]]
    """Called only for the samples that are used."""
    label: int | None = None
    group: str | None = None
    """Samples of one group are not independent, and stay on one side of every split."""
    file: Path | None = None
    """If given, `read` is a `partial` of it alone."""

    def __post_init__(self) -> None:
        # JSON, the report and the terminal cannot encode a file name that is not UTF-8.
        object.__setattr__(self, "name", escape_surrogates(self.name))


@dataclass(frozen=True)
class Padding:
    """How samples of different lengths make one batch."""

    values: tuple[int, ...]
    """The fill value of each input."""
    side: Literal["left", "right"] = "right"

    def pad_arrays(self, arrays: Arrays, length: int) -> list[Array]:
        """Extend one sample's inputs to `length` along axis 1."""
        padded = []
        for array, value in zip(arrays, self.values, strict=True):
            count = max(length - array.shape[1], 0)
            widths = (count, 0) if self.side == "left" else (0, count)
            padded.append(np.pad(array, [(0, 0), widths], constant_values=value))
        return padded


@dataclass(frozen=True)
class Data:
    samples: Iterable[Sample]
    held_out: Sequence[Sample] = ()
    """Those of a `val` folder that has a `train` folder beside it."""
    is_demonstration: bool = False
    note: str | None = None
    padding: Padding | None = None
    guesses_pixels: bool = False
    """They are images, and nothing has said how the model wants them."""

    @property
    def notes(self) -> list[str]:
        return [each for each in (self.note, self.guesses_pixels and _GUESSED) if each]


@dataclass(frozen=True)
class Numbered(Sequence[Sample]):
    """Samples that are made when they are asked for."""

    length: int
    make: Callable[[int], Sample]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, number: Any) -> Any:
        return self.make(range(self.length)[number])


def smallest_batch(specs: Sequence[InputSpec]) -> int:
    first = specs[0].shape[0] if specs[0].shape else 1
    return first.low if isinstance(first, Axis) else first


def as_rows(name: str, arrays: Arrays, labels: Any, specs: Sequence[InputSpec]) -> Sequence[Sample]:
    """One sample, one without its batch axis, a batch of any size, or a stack of samples."""
    pairs = list(zip(arrays, specs, strict=True))
    is_stack = all(array.ndim == len(spec.shape) + 1 for array, spec in pairs)
    arrays = [array[None] if array.ndim == len(spec.shape) - 1 else array for array, spec in pairs]
    lengths = {array.shape[:1] for array in arrays}
    takes_one = smallest_batch(specs) == 1 and (specs[0].shape[:1] == (1,) or batch_axis(specs))
    is_split = len(lengths) == 1 and lengths != {()}
    is_split &= bool(is_stack or takes_one or specs[0].problem_with(arrays[0].shape))
    count = len(arrays[0]) if is_split else 1
    labels = np.ravel(labels) if np.asarray(labels).dtype.kind in "iu" else ()

    def row(number: int) -> Sample:
        where = number if is_stack else slice(number, number + 1)
        part = [array[where] for array in arrays] if is_split else arrays
        label = int(labels[number]) if len(labels) == count and labels[number] >= 0 else None
        return Sample(f"{name}[{number}]" if count > 1 else name, partial(list, part), label)

    return Numbered(count, row)


def read_checked(sample: Sample, specs: Sequence[InputSpec]) -> list[Array]:
    """In the inputs' own types. It may be a single row where the model takes only batches."""
    checked, rows = [], smallest_batch(specs)
    for spec, array in zip(specs, sample.read(), strict=True):
        shape = (rows, *array.shape[1:]) if array.shape[:1] == (1,) and rows > 1 else array.shape
        problem = spec.problem_with(shape)
        if (array.dtype.kind == "f") != spec.dtype.startswith("float"):
            problem = f"{spec.name!r} is {array.dtype}, not {spec.dtype}"
        if problem or np.isnan(array).any():
            raise UsageError(
                f"in the sample {sample.name}, {problem or f'{spec.name!r} holds NaN'}"
            )
        checked.append(_cast_in_range(array, spec, sample.name))
    return checked


def _cast_in_range(array: Array, spec: InputSpec, sample_name: str) -> Array:
    """Return `array` in `spec.dtype`, unless a value would wrap around or overflow."""
    with np.errstate(over="ignore"):
        cast = np.array(array, spec.dtype, copy=None, order="C")
    if not np.can_cast(array.dtype, cast.dtype):
        is_changed = np.isinf(cast) != np.isinf(array) if cast.dtype.kind == "f" else cast != array
        if is_changed.any():
            raise UsageError(
                f"in the sample {sample_name}, {spec.name!r} holds {array[is_changed].flat[0]}, "
                f"which is out of range for {spec.dtype}"
            )
    return cast


def digest(arrays: Arrays) -> str:
    return hashlib.blake2b(b"".join(each.tobytes() for each in arrays), digest_size=8).hexdigest()


def batch_key(shapes: Sequence[Sequence[int]], padding: Padding | None) -> object:
    """Equal for samples that can make one batch."""
    return tuple(tuple(shape[:1] if padding else shape) for shape in shapes)


def batched(members: Sequence[Arrays], padding: Padding | None) -> list[Array]:
    if padding:
        length = max(member[0].shape[1] for member in members)
        members = [padding.pad_arrays(member, length) for member in members]
    return [np.concatenate(column) for column in zip(*members, strict=True)]
