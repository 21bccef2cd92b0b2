import pytest
import torch
from operators.harness import assert_matches, normal
from torch import linalg

SQUARE = {"small": [(2, 3, 3), (1, 3, 3)], "free": [(2, 4, 4), (1, 1, 1), (3, 2, 2), (1, 13, 13)]}


def square(x):
    return x @ x.mT + x + torch.eye(x.shape[1])


def positive(x):
    return x @ x.mT + torch.eye(x.shape[1])


@pytest.mark.parametrize("sizes", SQUARE)
def test_solving(sizes):
    def solve(x):
        a, root = square(x), linalg.cholesky(positive(x))
        return linalg.inv(a), linalg.solve(a, x), linalg.slogdet(a), torch.cholesky_solve(x, root)

    assert_matches(solve, *normal(*SQUARE[sizes]))


def test_a_zero_on_the_diagonal_is_pivoted_away():
    assert_matches(linalg.inv, torch.eye(3).flip(0), torch.eye(3).roll(1, 0))


@pytest.mark.parametrize("sizes", SQUARE)
def test_spectra(sizes):
    def spectra(x):
        values, vectors = linalg.eigh(positive(x))
        whitening = vectors * values.rsqrt()[:, None] @ vectors.mT
        return values, whitening, linalg.matrix_exp(3 * x)

    first, *others = normal(*SQUARE[sizes])
    assert_matches(spectra, first, *others, torch.zeros_like(first), torch.ones_like(first))


@pytest.mark.parametrize(
    "shapes", [[(2, 3, 3)], [(3, 7)], [(2, 40, 32)], [(2, 5, 3), (1, 1, 3), (3, 2, 3), (1, 30, 3)]]
)
def test_rectangular_factorizations(shapes):
    def factor(x):
        u, values, vh = linalg.svd(x, full_matrices=False)
        return values, u @ vh, linalg.qr(x)

    assert_matches(factor, *normal(*shapes))


def test_pseudo_inverse_at_any_rank():
    assert_matches(linalg.pinv, *normal((2, 5, 3), (1, 9, 3)), torch.ones(1, 4, 3))


def test_the_nearest_rotation_to_a_flat_cloud():
    def rotation(points):
        u, _, vh = linalg.svd(points.mT @ points.roll(1, -1))
        flip = torch.cat([torch.ones(2), linalg.det(u @ vh)[None]])
        return u * flip @ vh

    assert_matches(rotation, *(x * torch.tensor([1.0, 1, 0]) for x in normal((9, 3), (4, 3))))


def test_distances():
    def distances(x):
        return torch.cdist(x, x[:2]), torch.cdist(x, x, p=1), torch.pdist(x)

    assert_matches(distances, *normal((5, 4), (2, 4), (20, 4)))
