"""A file's image outputs beside PyTorch's, for the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL.Image import Image

from truecast.bundle.report import Pictures
from truecast.capture.eager import Eager
from truecast.checks.store import load_arrays
from truecast.data.images import as_picture
from truecast.search.candidates import Entry, Workshop
from truecast.spec import Array, OutputSpec


def _compared(reference: Array, actual: Array, name: str) -> list[tuple[str, Image]]:
    if not (before := as_picture(reference[:1])):
        return []
    errors = np.abs(actual[:1] - reference[:1])
    largest = float(errors.max())
    after, difference = as_picture(actual[:1], before[1]), as_picture(errors, (0, largest or 1))
    assert after and difference
    captions = ("PyTorch", name, f"difference; white is {largest:.2g}")
    return list(zip(captions, (before[0], after[0], difference[0]), strict=True))


def pictures(
    entry: Entry,
    samples: Mapping[str, Path],
    outputs: Sequence[OutputSpec],
    eager: Eager,
    shop: Workshop,
) -> Pictures:
    found = {}
    for (name, file), actual in zip(
        samples.items(), shop.run(entry, list(samples.values())), strict=True
    ):
        for k, reference in enumerate(eager(load_arrays(file))):
            if outputs[k].kind == "image" and not isinstance(actual, str):
                found[f"{name}: {outputs[k].name}"] = _compared(reference, actual[k], entry.id)
    return found
