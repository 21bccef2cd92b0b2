"""Functions that would otherwise freeze a size at the example's."""

import pytest
import torch
import torch.nn.functional as F
from operators.harness import assert_matches, normal

USES = {
    "ramps": lambda x: (
        torch.linspace(-1, x.shape[1], x.shape[0]),
        torch.logspace(0, 1, x.shape[0]),
        torch.linspace(0.5, x.shape[1] / 2, x.shape[0] + 3, dtype=torch.int64),
        torch.logspace(0.5, x.shape[1] / 2, x.shape[0], base=2, dtype=torch.int64),
        torch.fft.fftfreq(x.shape[0]),
        torch.fft.rfftfreq(x.shape[1], 0.5),
    ),
    "windows": lambda x: (
        torch.hamming_window(x.shape[0], periodic=False),
        torch.blackman_window(x.shape[0]),
        torch.bartlett_window(x.shape[0]),
        torch.kaiser_window(x.shape[0], True, beta=5.0),
    ),
    "grids": lambda x: (
        F.affine_grid(x[0, :3].expand(1, 2, 3), (1, 1, *x.shape), align_corners=False),
        torch.triu_indices(*x.shape, 1),
        torch.kron(x, x[0]),
        x.clone().fill_diagonal_(0),
    ),
    "splits": lambda x: (x.chunk(2, 1), x.tensor_split(4, 1), x.split([1, x.shape[1] - 1], 1)),
    "gathers": lambda x: (
        x.take_along_dim(x.argmax(1, keepdim=True), 1),
        x.unfold(1, x.shape[1] // 2, 2),
        F.unfold(x[None], (1, x.shape[1] // 2), padding=1),
        x.narrow(1, x[0, :3].argmax(), 2),
        x.repeat_interleave(x.shape[0], 1),
        torch.gradient(x, dim=1),
    ),
    "counts": lambda x: (
        F.one_hot(x.argmax(1)),
        x.argmax(1).bincount(x[:, 0], 3),
        x.round().unique_consecutive(return_inverse=True, return_counts=True),
        x[x[:, 0] > 9][:, None, :, None].flatten(1, 2),
    ),
    "statistics": lambda x: (
        x.cov(),
        torch.linalg.lstsq(x.T[:, :1], x.T.square()).solution,
    ),
}


@pytest.mark.parametrize("name", USES)
def test_sizes_stay_free(name):
    smallest = 2 if name == "statistics" else 1  # The covariance of one row is a scalar.
    assert_matches(USES[name], *normal((3, 6), (smallest, 5), (4, 11)))
