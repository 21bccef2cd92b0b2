"""The group-wise correlation volume of stereo networks."""

import torch
from torch import Tensor
from torch.nn import functional

from truecast.errors import UsageError
from truecast.ops.plugins import plugin

_EPSILON = 1e-5
_TILE = 16


def _shifted(values: Tensor, levels: int) -> Tensor:
    """[B, H, W] as [B, levels, H, W], each level one more to the right."""
    width, padded = values.shape[-1], functional.pad(values, (levels - 1, 0))[:, None]
    return torch.cat([padded.narrow(3, levels - 1 - d, width) for d in range(levels)], 1)


def _band(left: Tensor, right: Tensor, levels: int) -> Tensor:
    """For one group. Each tile of columns is multiplied with the columns that it can reach."""
    batch, _, height, width = left.shape
    tiles, behind = (width + _TILE - 1) // _TILE, (levels + _TILE - 2) // _TILE
    spare, reach = tiles * _TILE - width, (behind + 1) * _TILE
    left = functional.pad(left, (0, spare)).unflatten(3, (tiles, _TILE)).permute(0, 2, 3, 4, 1)
    right = functional.pad(right, (behind * _TILE, spare)).unflatten(3, (tiles + behind, _TILE))
    right = right.permute(0, 2, 3, 4, 1)
    windows = torch.cat([right.narrow(2, k, tiles) for k in range(behind + 1)], 3)
    products = (left @ windows.transpose(3, 4)).reshape(-1, _TILE * reach)
    column, level = torch.arange(_TILE), torch.arange(levels)[:, None]
    places = (column * (reach + 1) + behind * _TILE - level).flatten().to(left.device)
    band = products.gather(1, places.expand(products.shape[0], -1))
    band = band.reshape(batch, height, tiles, levels, _TILE).permute(0, 3, 1, 2, 4)
    return band.flatten(3)[..., :width]


@plugin("FFSGWCVolume")
def group_correlation(
    left: Tensor, right: Tensor, max_disp: int, cv_group: int = 8, normalize: int = 1
) -> Tensor:
    """Two [B, C, H, W] as [B, cv_group, max_disp, H, W].

    `out[b, g, d, h, w]` sums `left[..., w] * right[..., w - d]` over a run of channels, and is 0
    where `w < d`. With `normalize` it is divided by the product of both norms, plus 1e-5.
    """
    if left.ndim != 4 or max_disp < 1 or cv_group < 1 or left.shape[1] % cv_group:
        raise UsageError(
            f"group_correlation needs [B, C, H, W] with C a multiple of cv_group ({cv_group}), "
            f"and max_disp ({max_disp}) from 1; got {list(left.shape)}"
        )
    volumes = []
    # A group at a time, so that the products stay in the cache.
    for a, b in zip(*(each.float().chunk(cv_group, 1) for each in (left, right)), strict=True):
        volume = _band(a, b, max_disp)
        if normalize:
            a_norm, b_norm = ((each * each).sum(1).sqrt() for each in (a, b))
            volume = volume / (_shifted(b_norm, max_disp) * a_norm[:, None] + _EPSILON)
        volumes.append(volume)
    return torch.stack(volumes, 1).to(left.dtype)
