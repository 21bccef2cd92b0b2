import math

import pytest
import torch.nn.functional as F
from operators.harness import assert_matches, normal, tied

SHAPES = {
    1: [(2, 3, 12), (1, 3, 1), (3, 3, 7), (1, 3, 50)],
    2: [(2, 3, 12, 6), (1, 3, 1, 1), (3, 3, 7, 2), (1, 3, 19, 24)],
    3: [(2, 3, 4, 6, 8), (1, 3, 1, 1, 1), (3, 3, 7, 2, 5)],
}
IMAGES = [(2, 3, 12, 10), (1, 3, 4, 5), (3, 3, 19, 24)]


@pytest.mark.parametrize("rank", SHAPES)
@pytest.mark.parametrize("free", [True, False])
def test_adaptive_pooling(rank, free):
    average = getattr(F, f"adaptive_avg_pool{rank}d")
    maximum = getattr(F, f"adaptive_max_pool{rank}d")

    def pool(x):
        sizes = (1, 2, (5, 1, 3)[:rank])
        return [(average(x, size), maximum(x, size, return_indices=True)) for size in sizes]

    assert_matches(pool, *tied(*SHAPES[rank][: None if free else 1]))


def test_adaptive_pooling_to_a_free_size():
    def pool(x):
        half = (x.shape[2] // 2, x.shape[3] // 2)
        return (
            F.adaptive_avg_pool2d(x, half),
            F.adaptive_max_pool2d(x, half),
            F.adaptive_avg_pool2d(x, (None, 1)),
            F.adaptive_avg_pool1d(x.flatten(2), half[0]),
            F.interpolate(x, scale_factor=0.3, mode="area"),
        )

    assert_matches(pool, *normal(*IMAGES))


def test_an_infinity_stays_in_its_own_window():
    inputs = normal(*IMAGES)
    inputs[2][0, 0, 0, 0] = math.inf
    assert_matches(lambda x: F.adaptive_avg_pool2d(x, 3), *inputs)


def test_kernel_from_a_size():
    def pool(x):
        height, width = x.shape[2:]
        kernel, stride = ((height + 2) // 3, (width + 2) // 3), (height // 3, width // 3)
        return (
            F.avg_pool2d(x, x.shape[2:]),
            F.max_pool2d(x, kernel_size=(height, 1)),
            F.max_pool1d(x.flatten(2), height * width),
            F.lp_pool2d(x, 2, (height, width)),
            F.lp_pool2d(x, 1, (height, width)),
            F.max_pool2d(x, kernel, stride, 1, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, kernel, stride, 1, ceil_mode=True),
            F.avg_pool2d(x, kernel, None, 1, count_include_pad=False),
        )

    assert_matches(pool, *tied(*IMAGES))


def test_fixed_kernels_over_free_sizes():
    def pool(x):
        return (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            F.max_pool1d(x.flatten(2), 3, 2),
            F.avg_pool1d(x.flatten(2), 3, 2),
        )

    assert_matches(pool, *normal(*IMAGES))


def test_ordinary_pooling_keeps_its_plain_form():
    overall = assert_matches(lambda x: F.adaptive_avg_pool2d(x, 1), *normal(*IMAGES))
    even = assert_matches(
        lambda x: (F.adaptive_avg_pool2d(x, 2), F.adaptive_max_pool2d(x, 2)),
        *normal((2, 3, 8, 8), (1, 3, 8, 8)),
    )
    assert (overall.op_types, overall.repairs) == (["ReduceMean"], [])
    assert even.op_types == ["AveragePool", "MaxPool"]
