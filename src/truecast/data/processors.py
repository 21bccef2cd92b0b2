"""Images and sound as a Hugging Face processor prepares them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from truecast.data.images import convert_to_8_bits
from truecast.errors import UsageError, blamed_on_input
from truecast.extras import require
from truecast.quiet import quiet
from truecast.spec import Array, Preprocessing


@dataclass(frozen=True)
class Processor:
    definition: str
    """The content of a `preprocessor_config.json`."""

    @classmethod
    def of(cls, backend: Any) -> Processor:
        processor = cls(backend.to_json_string())
        vars(processor)["_backend"] = backend  # its class may be the repository's own
        return processor

    @cached_property
    def _backend(self) -> Any:
        require("transformers", "this model's own preprocessing")
        with blamed_on_input("the bundle's processor cannot be loaded, so pass tensors"), quiet():
            library = import_module("transformers")
            settings = json.loads(self.definition)
            name = settings.get("image_processor_type") or settings["feature_extractor_type"]
            kind = getattr(library, name)
            if not issubclass(kind, (library.ImageProcessingMixin, library.FeatureExtractionMixin)):
                raise UsageError(f"{name} is not a processor")
            return kind.from_dict(settings)

    def image(self, image: Image.Image) -> Array:
        found = self._backend(convert_to_8_bits(image).convert("RGB"), return_tensors="pt")
        return np.asarray(found["pixel_values"], np.float32)

    def estimate_normalization(self) -> Preprocessing | None:
        """Return the mean and std that map black and white as the processor does, if any do."""
        outputs = [self.image(Image.new("RGB", (224, 224), color)) for color in ("black", "white")]
        if outputs[0].ndim != 4 or outputs[0].shape[1] != 3:
            return None
        # The center is never padding.
        black, white = (x[0, :, x.shape[2] // 2, x.shape[3] // 2].astype(float) for x in outputs)
        if not (white > black).all():
            return None
        std = 1 / (white - black)
        return Preprocessing(mean=tuple(-black * std), std=tuple(std))

    @property
    def rate(self) -> int:
        return int(self._backend.sampling_rate)

    def features(self, sound: Array) -> dict[str, Any]:
        return dict(self._backend(sound, sampling_rate=self.rate, return_tensors="pt"))

    def sound(self, path: Path, names: Sequence[str]) -> list[Array]:
        """For the inputs of these names, or for as many in order."""
        require("soundfile")
        with blamed_on_input(f"cannot read the sound {path}"):
            samples, rate = import_module("soundfile").read(path, dtype="float32", always_2d=True)
        found = self.features(import_module("soxr").resample(samples.mean(1), rate, self.rate))
        keys = names if set(names) <= found.keys() else list(found)[: len(names)]
        for name in (
            name for index, name in enumerate(names) if "decoder" in name or index >= len(keys)
        ):
            raise UsageError(f"audio does not give the input {name!r}; pass tensor files")
        return [found[key].numpy() for key in keys]
