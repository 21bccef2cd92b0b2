"""Matrix factorizations for any batch and size, each a loop of whole-matrix steps.

Rows and columns are chosen by masks rather than slices, so that every step has the same shapes.
"""

import math

import torch
from torch import Tensor

from truecast.capture.rewrites.sizes import Size, dense
from truecast.targets.onnx.operators.repetition import State, repeat
from truecast.targets.onnx.operators.scans import places_along


def identity(like: Tensor, rows: Size, columns: Size) -> Tensor:
    eye = torch.arange(rows)[:, None] == torch.arange(columns)
    return dense(eye.to(like.dtype).expand(*like.shape[:-2], rows, columns))


def diagonal(a: Tensor) -> Tensor:
    count = torch.sym_min(*a.shape[-2:])
    return a.flatten(-2).index_select(-1, torch.arange(count) * (a.shape[-1] + 1))


def leading(a: Tensor, dim: int, count: Size) -> Tensor:
    """A slice that needs no comparison of free sizes."""
    return a.index_select(dim, torch.arange(count))


def rows_of(a: Tensor, order: Tensor) -> Tensor:
    return a.gather(-2, order[..., None].expand(*order.shape, a.shape[-1]))


def _grid(a: Tensor) -> State:
    return torch.arange(a.shape[-2])[:, None], torch.arange(a.shape[-1])


def _nonzero(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 1, divisor)


def _swapped(places: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(places == first, second, torch.where(places == second, first, places))


def lu(a: Tensor, pivot: bool = True) -> State:
    """Both triangles in one matrix, the row swapped in at each step, and the final row order."""
    rows, columns = _grid(a)
    count = torch.sym_min(*a.shape[-2:])

    def eliminate(k: Tensor, a: Tensor, swaps: Tensor, order: Tensor) -> State:
        if pivot:
            best = torch.where(rows >= k, a.index_select(-1, k).abs(), -1).argmax(-2)
            exchange = _swapped(rows[:, 0], k, best)
            a, order = rows_of(a, exchange), order.gather(-1, exchange)
            swaps = torch.where(rows[:, 0] == k, best, swaps)
        row = a.index_select(-2, k)
        factors = torch.where(
            rows > k, a.index_select(-1, k) / _nonzero(row.index_select(-1, k)), 0
        )
        reduced = a - factors * torch.where(columns > k, row, 0)
        return torch.where((columns == k) & (rows > k), factors, reduced), swaps, order

    order = torch.arange(a.shape[-2]).expand(a.shape[:-1])
    packed, swaps, order = repeat(count, eliminate, a, order, order.clone())
    return packed, leading(swaps, -1, count), order


def order_from_swaps(swaps: Tensor, length: Size) -> Tensor:
    places = torch.arange(length)

    def swap(k: Tensor, order: Tensor) -> State:
        return (order.gather(-1, _swapped(places, k, swaps.index_select(-1, k))),)

    return repeat(swaps.shape[-1], swap, places.expand(*swaps.shape[:-1], length))[0]


def solve_triangular(a: Tensor, b: Tensor, upper: bool, unit_diagonal: bool = False) -> Tensor:
    """Reads only the one triangle of `a`."""
    rows, size = _grid(a)[0], a.shape[-1]

    def substitute(step: Tensor, x: Tensor) -> State:
        k = size - 1 - step if upper else step
        column, solved = a.index_select(-1, k), x.index_select(-2, k)
        if not unit_diagonal:
            solved = solved / column.index_select(-2, k)
        remaining = torch.where(rows < k if upper else rows > k, x - column * solved, x)
        return (torch.where(rows == k, solved, remaining),)

    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return repeat(size, substitute, b.expand(*batch, *b.shape[-2:]))[0]


def cholesky(a: Tensor) -> Tensor:
    """The lower factor, from the lower triangle."""
    rows, columns = _grid(a)

    def eliminate(k: Tensor, a: Tensor) -> State:
        column = torch.where(rows >= k, a.index_select(-1, k), 0)
        column = column / column.index_select(-2, k).sqrt()
        reduced = torch.where(columns > k, a - column * column.mT, a)
        return (torch.where(columns == k, column, reduced),)

    return torch.where(rows >= columns, repeat(a.shape[-1], eliminate, a)[0], 0)


def householder(a: Tensor) -> State:
    """R with the reflectors below it, and their scales: LAPACK's layout and signs."""
    rows, columns = _grid(a)
    count = torch.sym_min(*a.shape[-2:])

    def reflect(k: Tensor, a: Tensor, scales: Tensor) -> State:
        column = a.index_select(-1, k)
        head, tail = column.index_select(-2, k), torch.where(rows > k, column, 0)
        tail_square = (tail * tail).sum(-2, keepdim=True)
        norm = (head * head + tail_square).sqrt()
        new_head = torch.where(tail_square == 0, head, torch.where(head < 0, norm, -norm))
        scale = (new_head - head) / _nonzero(new_head)
        vector = torch.where(rows == k, 1, tail / _nonzero(head - new_head))
        reflected = torch.where(columns >= k, a - scale * vector * (vector.mT @ a), a)
        packed = torch.where((columns == k) & (rows > k), vector, reflected)
        return packed, torch.where(torch.arange(count) == k, scale[..., 0], scales)

    return repeat(count, reflect, a, a.new_zeros(*a.shape[:-2], count))


def reflect_all(packed: Tensor, scales: Tensor, x: Tensor, transposed: bool = False) -> Tensor:
    """Q @ x, for the Q whose reflectors `householder` gave."""
    rows, count = _grid(packed)[0], scales.shape[-1]

    def reflect(step: Tensor, x: Tensor) -> State:
        k = step if transposed else count - 1 - step
        vector = torch.where(rows > k, packed.index_select(-1, k), (rows == k).to(x.dtype))
        return (x - scales.index_select(-1, k)[..., None] * vector * (vector.mT @ x),)

    return repeat(count, reflect, x)[0]


def _jacobi_steps(size: Size) -> Size:
    """A sweep has `size` steps, and larger matrices need more sweeps."""
    return size * (10 if isinstance(size, int) and size <= 8 else 20)


def _partners(step: Tensor, size: Size) -> Tensor:
    """Pairs the indices that sum to the step, so that `size` steps meet every pair once."""
    return torch.remainder(step + size - torch.arange(size), size)


def _rotation(own: Tensor, shared: Tensor, partners: Tensor) -> State:
    """For each index, the turn that zeroes what it shares with its partner."""
    places = torch.arange(partners.shape[0])
    gap = own.index_select(-1, partners) - own
    shared = torch.where(partners == places, 0, shared + shared.index_select(-1, partners))
    tangent = shared / _nonzero(gap.abs() + (gap * gap + shared * shared).sqrt())
    tangent = torch.where((gap > 0) | ((gap == 0) & (places < partners)), tangent, -tangent)
    cosine = (1 + tangent * tangent).rsqrt()
    return cosine[..., None], (cosine * tangent)[..., None]


def _turn_rows(a: Tensor, partners: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    return cosine * a - sine * a.index_select(-2, partners)


def eigh(a: Tensor) -> State:
    """A symmetric matrix's ascending eigenvalues, and its eigenvectors, by Jacobi's method."""
    size = a.shape[-1]

    def rotate(step: Tensor, a: Tensor, vectors: Tensor) -> State:
        partners = _partners(step, size)
        turn = (partners, *_rotation(diagonal(a), diagonal(a.index_select(-1, partners)), partners))
        return _turn_rows(_turn_rows(a, *turn).mT, *turn), _turn_rows(vectors, *turn)

    a, vectors = repeat(_jacobi_steps(size), rotate, a, identity(a, size, size))
    values, order = torch.sort(diagonal(a), -1)
    return values, rows_of(vectors, order).mT


def svd(a: Tensor, full: bool) -> State:
    """U, S and Vh of a matrix with no more columns than rows, by one-sided Jacobi rotations."""
    height, size = a.shape[-2:]

    def rotate(step: Tensor, columns: Tensor, vh: Tensor) -> State:
        partners = _partners(step, size)
        shared = (columns * columns.index_select(-2, partners)).sum(-1)
        turn = (partners, *_rotation((columns * columns).sum(-1), shared, partners))
        return _turn_rows(columns, *turn), _turn_rows(vh, *turn)

    columns, vh = repeat(_jacobi_steps(size), rotate, a.mT, identity(a, size, size))
    values, order = torch.sort((columns * columns).sum(-1).sqrt(), -1, descending=True)
    # Reflections, unlike a division by the singular values, give an orthogonal U at any rank.
    packed, scales = householder(rows_of(columns, order).mT)
    u = reflect_all(packed, scales, identity(a, height, height if full else size))
    signs = torch.where(diagonal(packed) < 0, -1, 1)
    return u, values, rows_of(vh, order) * signs[..., None]


def permutation_sign(swaps: Tensor) -> Tensor:
    return 1 - 2 * ((swaps != places_along(swaps, -1)).sum(-1) % 2)


def exponential(a: Tensor) -> Tensor:
    """A Taylor series of the matrix scaled down, squared back up as often as it was halved."""
    norm = a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    halvings = (norm.nan_to_num(0, 0).clamp(min=1).log() / math.log(2)).ceil()
    small, eye = a / 2**halvings, identity(a, *a.shape[-2:])
    (series,) = repeat(16, lambda k, total: (eye + small @ total / (16 - k),), eye)
    most = torch.cat([halvings.flatten(), halvings.new_zeros(1)]).amax().long()
    return repeat(
        most, lambda k, power: (torch.where(k < halvings, power @ power, power),), series
    )[0]
