"""Image files as model inputs."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from truecast.errors import UsageError, summarize
from truecast.settings import Pixels
from truecast.spec import Array, Axis, InputSpec, Preprocessing

_PHOTOS = (".jpg", ".jpeg", ".jfif", ".webp", ".avif")
SUFFIXES = frozenset((*_PHOTOS, ".png", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"))
MOST_PIXELS = 150_000_000
_TIFF_UNSIGNED, _TIFF_SIGNED = 1, 2


def _convert_to_float_image(image: Image.Image, bit_count: int, is_signed: bool) -> Image.Image:
    """Return a greyscale `image` in mode F, with 0 as black and 255 as white.

    White depends on the sample type and never on the content, so all images of a data set share
    one scale. 32-bit integers share that of 16 bits. Values below black or above white
    are not clipped.
    """
    values = np.asarray(image)
    if image.mode == "F":
        white = 1
    else:
        # Pillow reads int8 as uint8, and uint32 as int32.
        values = values.view(np.int8) if bit_count == 8 else values
        values = values.view(np.uint32) if bit_count == 32 and not is_signed else values
        white = 2 ** min(bit_count, 16) - 1
    with np.errstate(over="ignore"):
        pixels = (values / (white / 255)).astype(np.float32)
    if not np.isfinite(pixels).all():
        raise ValueError("it has pixels that are NaN, infinite or too large for float32")
    return Image.fromarray(pixels)


def convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Round an image of mode F, for a consumer of bytes. Other modes have 8 bits already."""
    if image.mode != "F":
        return image
    values = np.asarray(image).round()
    if values.min() < 0 or values.max() > 255:
        raise UsageError(
            "an image has pixels below black or above white, which the model's 8-bit input "
            "cannot represent; convert the images to 8 bits as for training"
        )
    return Image.fromarray(values.astype(np.uint8))


def open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            if stored.width * stored.height > MOST_PIXELS:
                raise ValueError(f"{stored.width}×{stored.height} is over {MOST_PIXELS} pixels")
            image = ImageOps.exif_transpose(stored)
            tags = getattr(stored, "tag_v2", {})
            is_signed = tags.get(SAMPLEFORMAT, (_TIFF_UNSIGNED,))[0] == _TIFF_SIGNED
            if is_signed or image.mode.startswith(("I", "F")):  # Pillow would clip to 8 bits
                return _convert_to_float_image(image, tags.get(BITSPERSAMPLE, (16,))[0], is_signed)
            return image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the image {path}: {summarize(error)}") from None


def _resized(image: Image.Image, size: tuple[int, int], how: Preprocessing) -> Image.Image:
    height, width = size
    outer = [math.floor(side / how.crop_fraction + 1e-9) for side in (width, height)]
    if how.crop_mode != "squash":
        pick = max if how.crop_mode == "center" else min
        scale = pick(outer[0] / image.width, outer[1] / image.height)
        outer = [max(int(side * scale + 1e-6), 1) for side in image.size]
    if outer[0] * outer[1] > MOST_PIXELS:
        raise UsageError(f"an image of {image.width}×{image.height} is too thin to be resized")
    image = image.resize((outer[0], outer[1]), Image.Resampling[how.interpolation.upper()])
    border = tuple(round(255 * mean / how.scale) for mean in np.resize(how.mean, how.channels))
    canvas = Image.new(image.mode, (width, height), border[0] if image.mode == "F" else border)
    canvas.paste(image, (-round((outer[0] - width) / 2), -round((outer[1] - height) / 2)))
    return canvas


def preprocess(image: Image.Image, how: Preprocessing) -> Array:
    """A batch of one."""
    if image.mode != "F":
        image = image.convert("L" if how.channels == 1 else "RGB")
    if how.size:
        image = _resized(image, how.size, how)
    pixels = np.atleast_3d(np.asarray(image, np.float32))[..., :: -1 if how.bgr else 1]
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], how.channels))
    pixels = pixels / np.float32(255 / how.scale)
    normalised = (pixels - np.array(how.mean, np.float32)) / np.array(how.std, np.float32)
    order = (0, 1, 2) if how.channels_last else (2, 0, 1)
    return np.ascontiguousarray(normalised.transpose(order)[None])


@dataclass(frozen=True)
class Frame:
    """An input that can take an image."""

    channels: int
    sides: tuple[int | Axis, ...]
    channels_last: bool
    in_bytes: bool

    @classmethod
    def of(cls, spec: InputSpec) -> Frame | None:
        for axis in (1, 3) if len(spec.shape) == 4 else ():
            if isinstance(channels := spec.shape[axis], int) and channels in (1, 3):
                sides = spec.shape[2:] if axis == 1 else spec.shape[1:3]
                return cls(channels, sides, axis == 3, spec.dtype == "uint8")
        return None

    def nearest(self, image: Image.Image, longest: float) -> tuple[int, ...]:
        """The size that it takes which is closest to the image's own."""
        pairs = list(zip(self.sides, image.size[::-1], strict=True))
        tops = (side if isinstance(side, int) else side.high or math.inf for side, _ in pairs)
        scale = min(
            1, longest / max(image.size), *(t / n for t, (_, n) in zip(tops, pairs, strict=True))
        )
        return tuple(s if isinstance(s, int) else s.at_most(int(n * scale)) for s, n in pairs)


def _geometry(frame: Frame, known: Preprocessing, resize: str | None) -> dict[str, object]:
    wanted = [int(each) for each in re.findall("[0-9]+", resize or "")]
    free = (wanted * 2)[:2] or known.size or (None, None)
    size = [s if isinstance(s, int) else n for s, n in zip(frame.sides, free, strict=True)]
    if None in size:
        return {"size": None}
    sides = [side for side in size if side]
    if not wanted:
        return {"size": tuple(sides)}
    fractions = {side / n for side, n in zip(sides, wanted, strict=False)}
    fraction = min(sides) / wanted[0] if len(wanted) == 1 else fractions.pop()
    if fraction > 1 or (len(wanted) == 2 and fractions):
        raise UsageError(
            f"--resize {resize} cannot be cropped to the input's {sides[0]}x{sides[1]}"
        )
    mode = "center" if len(wanted) == 1 else "squash"
    return {"size": tuple(sides), "crop_fraction": fraction, "crop_mode": mode}


def preprocessing_for(frame: Frame, known: Preprocessing | None, flags: Pixels) -> Preprocessing:
    """The source's own, or RGB or grey in 0..1, with what the flags and the input change."""
    known = known or Preprocessing(scale=255 if frame.in_bytes else 1)
    changes = {"scale": flags.scale, "mean": flags.mean, "std": flags.std, "bgr": flags.bgr}
    how = known.model_copy(
        update={key: value for key, value in changes.items() if value}
        | {"channels": frame.channels, "channels_last": frame.channels_last}
        | _geometry(frame, known, flags.resize)
    )
    for flag, values in (("--mean", how.mean), ("--std", how.std)):
        if len(values) not in (1, how.channels):
            raise UsageError(f"{flag} has {len(values)} values for {how.channels} channels")
    if max(how.mean) > how.scale:
        raise UsageError(f"--mean is above white, which is {how.scale:g}; pass --scale 255")
    return how


def as_picture(
    array: Array, ends: tuple[float, float] | None = None
) -> tuple[Image.Image, tuple[float, float]] | None:
    """With the values that became black and white: a usual pair, or else the array's own ends."""
    pixels = np.squeeze(array)
    pixels = np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 and len(pixels) == 3 else pixels
    if array.ndim < 3 or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] == 3)):
        return None
    pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    if not ends:
        low, high = np.percentile(pixels, (1, 99))
        usual = [(0, 1), (-1, 1), (0, 255)] if pixels.ndim == 3 else [(0, 1)]
        fitting = ((a, b) for a, b in usual if a - (b - a) / 5 <= low and high <= b + (b - a) / 2)
        ends = next(fitting, (float(pixels.min()), float(pixels.max())))
    levels = (pixels - ends[0]) * (255 / (ends[1] - ends[0] or 1))
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8)), ends
