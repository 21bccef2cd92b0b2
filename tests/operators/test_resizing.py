import pytest
import torch
import torch.nn.functional as F
from operators.harness import assert_matches, normal

IMAGES = [(2, 3, 16, 12), (1, 3, 4, 5), (3, 3, 7, 30), (1, 3, 90, 10)]


@pytest.mark.parametrize(
    ("mode", "corners", "antialias"),
    [
        ("bilinear", False, False),
        ("bilinear", True, True),
        ("bicubic", False, True),
        ("bicubic", True, False),
    ],
)
def test_filtered(mode, corners, antialias):
    options = {"mode": mode, "align_corners": corners, "antialias": antialias}

    def resize(x):
        return (
            F.interpolate(x, (7, 9), **options),
            F.interpolate(x, (1, 12), **options),
            F.interpolate(x, scale_factor=(0.7, 1.15), **options),
        )

    assert_matches(resize, *normal(*IMAGES))


def test_lanczos():
    assert_matches(
        lambda x: F.interpolate(x, (7, 9), mode="lanczos", antialias=True), *normal(*IMAGES)
    )


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_the_same_pixels_at_every_size(mode):
    def resize(x, like):
        return (
            F.interpolate(x, like.shape, mode=mode),
            F.interpolate(x, scale_factor=(1.3, 3), mode=mode),
            F.interpolate(x.flatten(2), like.shape[0], mode=mode),
        )

    pairs = [(6, 4), (1, 1), (14, 46), (26, 22), (28, 82), (2, 82), (62, 14), (3, 3)]
    inputs = [(*normal((1, 2, n, n + 2)), torch.zeros(m, m + 4)) for n, m in pairs]
    assert_matches(resize, *inputs)


def test_scale_from_a_size():
    def resize(x):
        scale = 12 / torch.sym_max(*x.shape[2:])
        return (
            F.interpolate(x, scale_factor=scale, mode="bilinear"),
            F.interpolate(x, scale_factor=scale, mode="nearest"),
            F.interpolate(x, scale_factor=scale, mode="bilinear", recompute_scale_factor=True),
        )

    assert_matches(resize, *normal(*IMAGES, *[(1, 3, n, 20) for n in (47, 49, 94, 147)]))


@pytest.mark.parametrize("factor", [2, 0.25])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_ordinary_factors_stay_one_resize(mode, factor):
    exported = assert_matches(
        lambda x: F.interpolate(x, scale_factor=factor, mode=mode), *normal(*IMAGES)
    )
    assert (exported.op_types, exported.repairs) == (["Resize"], [])
