"""LSTM, GRU and RNN layers over a free or packed time axis, each traced as one operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.utils.weak import WeakIdKeyDictionary

from truecast.capture.rewrites.sizes import Size, is_free
from truecast.capture.rewrites.table import rewrites

_LENGTHS = WeakIdKeyDictionary()
"""The lengths that each traced `batch_sizes` was made from, which keep the batch's own size."""


@torch.library.custom_op("truecast::recurrent_layer", mutates_args=())
def recurrent_layer(
    x: Tensor, lengths: Tensor | None, state: list[Tensor], weights: list[Tensor], kind: str
) -> list[Tensor]:
    """One layer: the outputs, zero beyond each sample's length, followed by the last state.

    `x` is [time, batch, features] and each state [directions, batch, hidden]. `weights` has four
    tensors for each direction, in PyTorch's order. `kind` is lstm, gru, rnn_tanh or rnn_relu.
    """
    steps, batch, _ = x.shape
    lengths = torch.full((batch,), steps) if lengths is None else lengths
    packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    first = [tensor[:, packed.sorted_indices] for tensor in state]
    options = (weights, True, 1, 0.0, False, len(weights) == 8)
    data, *last = getattr(torch, kind)(*packed[:2], first if kind == "lstm" else first[0], *options)
    outputs, _ = rnn.pad_packed_sequence(packed._replace(data=data), total_length=steps)
    return [outputs, *(tensor[:, packed.unsorted_indices].contiguous() for tensor in last)]


@recurrent_layer.register_fake
def _shapes(
    x: Tensor, lengths: Tensor | None, state: list[Tensor], weights: list[Tensor], kind: str
) -> list[Tensor]:
    directions, hidden = len(weights) // 4, weights[1].shape[1]
    last = [x.new_empty(directions, x.shape[1], hidden) for _ in state]
    return [x.new_empty(*x.shape[:2], directions * hidden), *last]


@rewrites(torch.lstm, kind="lstm")
@rewrites(torch.gru, kind="gru")
@rewrites(torch.rnn_tanh, kind="rnn_tanh")
@rewrites(torch.rnn_relu, kind="rnn_relu")
def _recurrent(x: Tensor, *args: Any, kind: str) -> Any:
    """A recurrent layer is kept as one operator, for any length of sequence."""
    if isinstance(args[2], bool):
        state, weights, has_bias, layers, dropout, training, _, batch_first = args
        lengths = None
    else:
        batch_sizes, state, weights, has_bias, layers, dropout, training, _ = args
        lengths, batch_first = _lengths_of(batch_sizes), False
    state = list(state) if kind == "lstm" else [state]
    is_plain = kind in ("lstm", "gru") and weights[1].shape[1] == state[-1].shape[2]
    if (dropout and training) or (is_plain and lengths is None and not is_free(x.shape)):
        return NotImplemented

    if lengths is not None:
        present = _present(lengths, batch_sizes.shape[0])
        x = _unpack(x, present, 0.0)
        state = [tensor.index_select(1, torch.arange(lengths.shape[0])) for tensor in state]
    x, *last = _stack(
        x.transpose(0, 1) if batch_first else x, lengths, state, weights, has_bias, layers, kind
    )
    if lengths is not None:
        x = _pack(x, present)
    return (x.transpose(0, 1) if batch_first else x, *last)


def _stack(
    x: Tensor,
    lengths: Tensor | None,
    state: list[Tensor],
    weights: Sequence[Tensor],
    has_bias: bool,
    layers: int,
    kind: str,
) -> list[Tensor]:
    directions = state[0].shape[0] // layers
    each = len(weights) // (layers * directions)
    cells = [list(weights[start : start + each]) for start in range(0, len(weights), each)]
    if not has_bias:
        for cell in cells:
            cell[2:2] = [cell[0].new_zeros(cell[0].shape[0])] * 2
    lasts = []
    for layer in range(layers):
        own = slice(layer * directions, (layer + 1) * directions)
        first = [tensor[own] for tensor in state]
        if len(cells[0]) == 5:
            x, *last = _projected_layer(x, lengths, first, cells[own])
        else:
            flat = [weight for cell in cells[own] for weight in cell]
            x, *last = recurrent_layer(x, lengths, first, flat, kind)
        lasts.append(last)
    return [x, *(torch.cat(tensors) for tensors in zip(*lasts, strict=True))]


def _projected_layer(
    x: Tensor, lengths: Tensor | None, state: list[Tensor], cells: list[list[Tensor]]
) -> list[Tensor]:
    """An LSTM with `proj_size`, as a plain one whose recurrent weights hold the projection.

    The first hidden state is not the projection of anything, so it enters as extra features of
    each direction's first step.
    """
    hidden, memory = state
    time = torch.arange(x.shape[0]).view(-1, 1, 1)
    firsts = (time == 0, time == (x.shape[0] if lengths is None else lengths[:, None]) - 1)
    x = torch.cat([x, *(firsts[i] * hidden[i] for i in range(len(cells)))], 2)
    weights = []
    for direction, (entry, recurrent, *biases, projection) in enumerate(cells):
        extra = [recurrent * (i == direction) for i in range(len(cells))]
        weights += [torch.cat([entry, *extra], 1), recurrent @ projection, *biases]
    first = [torch.zeros_like(memory), memory]
    x, hidden, memory = recurrent_layer(x, lengths, first, weights, "lstm")
    projections = [cell[4].T for cell in cells]
    outputs = [part @ p for part, p in zip(x.chunk(len(cells), 2), projections, strict=True)]
    return [torch.cat(outputs, 2), hidden @ torch.stack(projections), memory]


@rewrites(torch._pack_padded_sequence)
def _pack_padded(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """A packed sequence is a selection of the padded one, by each sample's length."""
    x = input.transpose(0, 1) if batch_first else input
    longest = lengths.amax().item()
    torch._check(longest >= 1)
    torch._check(longest <= x.shape[0])
    present = _present(lengths, longest)
    batch_sizes = present.sum(1)
    _LENGTHS[batch_sizes] = lengths
    return _pack(x, present), batch_sizes


@rewrites(torch._pad_packed_sequence)
def _pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: Size
) -> tuple[Tensor, Tensor]:
    """A packed sequence is padded by looking up each step's row."""
    lengths = _lengths_of(batch_sizes)
    padded = _unpack(data, _present(lengths, total_length), padding_value)
    return padded.transpose(0, 1) if batch_first else padded, lengths.clone()


def _lengths_of(batch_sizes: Tensor) -> Tensor:
    if batch_sizes not in _LENGTHS:
        samples = torch.arange(batch_sizes[0].item())
        _LENGTHS[batch_sizes] = (batch_sizes > samples[:, None]).sum(1)
    lengths: Tensor = _LENGTHS[batch_sizes]
    return lengths


def _present(lengths: Tensor, steps: Size) -> Tensor:
    """[time, batch]: whether the sample has that step."""
    return torch.arange(steps)[:, None] < lengths


def _pack(padded: Tensor, present: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, present.flatten().nonzero()[:, 0])


def _unpack(data: Tensor, present: Tensor, padding_value: float) -> Tensor:
    rows = data.index_select(0, present.flatten().cumsum(0) - 1)
    padded = rows.view(*present.shape, *data.shape[1:])
    return padded.masked_fill(~present.view(*present.shape, *[1] * (data.ndim - 1)), padding_value)
