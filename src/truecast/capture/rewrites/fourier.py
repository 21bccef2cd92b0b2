"""The inverse short-time Fourier transform, for any number of frames."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truecast.capture.rewrites.sizes import Size, ceil_divide
from truecast.capture.rewrites.table import rewrites


@rewrites(torch.istft, Tensor.istft)
def inverse_stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Any:
    """istft is an inverse transform of each frame, then an overlap-add by convolution."""
    if return_complex:
        return NotImplemented
    hop, win_length = hop_length or n_fft // 4, win_length or n_fft
    spectra = (input if input.ndim == 3 else input[None]).transpose(1, 2)
    frames = torch.fft.irfft(spectra, n_fft, norm="ortho" if normalized else "backward")
    window = frames.new_ones(win_length) if window is None else window
    margin = (n_fft - win_length) // 2
    window = F.pad(window, (margin, n_fft - win_length - margin))

    signal = _overlap_add(frames * window, hop)
    envelope = _overlap_add((window * window).expand(1, frames.shape[1], n_fft), hop)
    start = n_fft // 2 if center else 0
    end = n_fft + hop * (frames.shape[1] - 1)
    wanted = end - 2 * start if length is None else length
    kept = torch.sym_min(wanted, end - start)
    places = torch.arange(kept) + start
    result = signal.index_select(1, places) / envelope.index_select(1, places)
    if length is not None:
        result = F.pad(result, (0, wanted - kept))
    return result if input.ndim == 3 else result[0]


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Each frame is cut into pieces of one hop, and the k-th pieces are added k frames later."""
    batch, count, width = frames.shape
    pieces = ceil_divide(width, hop)
    cut = F.pad(frames, (0, pieces * hop - width)).reshape(batch, count, pieces, hop)
    delays = torch.eye(pieces, dtype=frames.dtype).view(pieces, 1, pieces, 1)
    return F.conv_transpose2d(cut.transpose(1, 2), delays).flatten(1)
