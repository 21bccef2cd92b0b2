"""`--data sample`: crops of the photos inside scikit-image, for a demonstration."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL.Image import Image

from truecast.data.images import open_image
from truecast.data.samples import Data, Sample
from truecast.extras import require
from truecast.spec import Array

# Those that its documentation gives as CC0, public domain or free of known restrictions.
_PHOTOS = (
    "astronaut.png",
    "brick.png",
    "camera.png",
    "cell.png",
    "chelsea.png",
    "clock_motion.png",
    "coffee.png",
    "coins.png",
    "grass.png",
    "gravel.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "microaneurysms.png",
    "retina.jpg",
    "rocket.jpg",
    "text.png",
)
_CROPS = 12


def _crop(path: Path, number: int, prepare: Callable[[Image], list[Array]]) -> list[Array]:
    image = open_image(path)
    rng = np.random.default_rng(number)
    side = int(min(image.size) * rng.uniform(0.5, 1))
    left, top = (int(rng.integers(extent - side + 1)) for extent in image.size)
    return prepare(image.crop((left, top, left + side, top + side)))


def sample_photos(prepare: Callable[[Image], list[Array]]) -> Data:
    require("skimage")
    package = find_spec("skimage")
    assert package is not None and package.origin is not None
    folder = Path(package.origin).with_name("data")
    samples = [
        Sample(
            f"{photo} crop {number}", partial(_crop, folder / photo, number, prepare), group=photo
        )
        for photo in _PHOTOS
        for number in range(_CROPS)
    ]
    return Data(samples, is_demonstration=True)
