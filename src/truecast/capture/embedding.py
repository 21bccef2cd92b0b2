"""An image input that takes bytes, channels last, and does its own normalisation."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from truecast.spec import Array, Preprocessing


@dataclass(frozen=True)
class Embedding:
    how: Preprocessing
    """What the model itself expects."""

    @property
    def order(self) -> tuple[int, ...]:
        """For each axis of the bytes, the model's."""
        return (0, 1, 2, 3) if self.how.channels_last else (0, 2, 3, 1)

    @property
    def remaining(self) -> Preprocessing:
        """What is left to do before the file."""
        plain = {"scale": 255.0, "mean": (0.0,), "std": (1.0,), "bgr": False, "channels_last": True}
        return self.how.model_copy(update=plain)

    def _figures(self) -> tuple[Array, Array]:
        unit = self.how.scale / 255
        mean, std = (np.resize(each, self.how.channels) for each in (self.how.mean, self.how.std))
        return -mean / unit, unit / std

    def applied(self, pixels: Tensor) -> Tensor:
        """The gain comes last, so that it folds into a first layer even where the shift cannot."""
        x = pixels.float().flip(3) if self.how.bgr else pixels.float()
        x, sizes = (x, (-1,)) if self.how.channels_last else (x.permute(0, 3, 1, 2), (-1, 1, 1))
        shift, gain = (x.new_tensor(each.tolist()).reshape(sizes) for each in self._figures())
        return ((x + shift if any(self.how.mean) else x) * gain).contiguous()

    def undone(self, values: Array) -> Array:
        """The bytes that come closest to these values of the model's own input."""
        if values.dtype == np.uint8:
            return values
        shift, gain = self._figures()
        pixels = (values[None] if values.ndim == 3 else values).transpose(self.order) / gain - shift
        rounded = pixels[..., :: -1 if self.how.bgr else 1].round().clip(0, 255)
        return np.ascontiguousarray(rounded, np.uint8)
