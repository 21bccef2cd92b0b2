import math

import pytest
import torch
import torch.nn.functional as F
from operators.harness import assert_matches, normal
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchvision.ops import batched_nms, roi_align, roi_pool

SEQUENCES = [(2, 6, 8), (1, 1, 8), (3, 11, 8)]
LENGTHS = [torch.tensor(lengths) for lengths in ([4, 6], [1], [3, 9, 3])]
RECURRENT = {
    "lstm": lambda **options: nn.LSTM(8, 4, 2, bidirectional=True, **options),
    "projected": lambda **options: nn.LSTM(8, 4, 2, bidirectional=True, proj_size=3, **options),
    "gru": lambda **options: nn.GRU(8, 4, bias=False, **options),
    "rnn": lambda **options: nn.RNN(8, 4, 2, "relu", bidirectional=True, **options),
}


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer.eval(), call

    def forward(self, *inputs):
        return self.call(self.layer, *inputs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_layers_over_free_time(kind):
    model = Calling(RECURRENT[kind](batch_first=True), lambda layer, x: layer(x, layer(x)[1]))
    assert "Loop" not in assert_matches(model, *normal(*SEQUENCES)).op_types


@pytest.mark.parametrize("kind", RECURRENT)
def test_packed_sequences(kind):
    def call(layer, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, state = layer(packed, layer(packed)[1])
        whole = pad_packed_sequence(output, padding_value=-1, total_length=x.shape[1])
        return pad_packed_sequence(output, batch_first=True), whole, output.data, state

    assert_matches(Calling(RECURRENT[kind](), call), *zip(normal(*SEQUENCES), LENGTHS, strict=True))


@pytest.mark.parametrize("as_float", [False, True])
def test_fully_masked_attention_rows(as_float):
    def attend(x, lengths):
        present = torch.arange(x.shape[1]) < lengths[:, None]
        mask = present[:, :, None] & present[:, None]
        mask = torch.where(mask, 0.0, -math.inf) if as_float else mask
        heads = x.unflatten(2, (4, 2)).transpose(1, 2)
        shared = heads[:, :2]
        return (
            F.scaled_dot_product_attention(x, x, x, mask),
            F.scaled_dot_product_attention(x, x, x, is_causal=True),
            F.scaled_dot_product_attention(heads, shared, shared, mask[:, None], enable_gqa=True),
        )

    assert_matches(attend, *zip(normal(*SEQUENCES), LENGTHS, strict=True))


def test_transformer_encoder_masks():
    def call(encoder, x, lengths):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        padding = torch.arange(x.shape[1]) >= lengths[:, None]
        padded = [encoder(x, src_key_padding_mask=mask) for mask in (padding, padding.flip(1))]
        return encoder(x, causal), padded

    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1, norm)
    assert_matches(Calling(encoder, call), *zip(normal(*SEQUENCES), LENGTHS, strict=True))


def test_convolutions_grouped_by_the_batch():
    (weight,) = normal((4, 3, 3, 2))

    def modulate(x):
        batch, _, height, width = x.shape
        kernels = weight * x.mean((2, 3))[:, None, :, None, None]
        images, bias = x.reshape(1, -1, height, width), kernels.sum((2, 3, 4)).flatten()
        forward, backward = kernels.flatten(0, 1), kernels.transpose(1, 2).flatten(0, 1)
        return (
            F.conv2d(images, forward, bias, 2, 1, groups=batch),
            F.conv2d(images, forward, padding="same", dilation=(2, 1), groups=batch),
            F.conv_transpose2d(images, backward, bias, 2, (1, 2), 1, groups=batch),
            F.conv1d(images.flatten(2), x.flatten(2).flatten(0, 1)[:, None, :3], groups=batch * 3),
        )

    assert_matches(modulate, *normal((2, 3, 6, 8), (1, 3, 2, 3), (3, 3, 7, 5)))


def test_batched_nms():
    def detect(x):
        x = x[x[:, 4] > 0]
        boxes = torch.cat([x[:, :2], x[:, :2] + x[:, 2:4].exp()], 1)
        return batched_nms(boxes, x[:, 4], (x[:, 5] > 0).long(), 0.3)

    assert_matches(detect, *normal((20, 6), (1, 6), (2500, 6)), -torch.ones(3, 6))


def test_regions():
    def crop(x):
        corners = x[0, 0, :, :2].abs()
        regions = [torch.cat([corners, corners + 3], 1)]
        return roi_pool(x, regions, 2), roi_align(x, regions, 2, 0.5, aligned=True)

    assert_matches(crop, *normal((1, 2, 8, 6), (1, 2, 5, 9)))


@pytest.mark.parametrize(
    "options",
    [{"hop_length": 4}, {"hop_length": 5, "normalized": True, "length": 30}, {"center": False}],
)
def test_istft(options):
    def synthesize(x):
        return torch.istft(torch.view_as_complex(x), 16, window=torch.hamming_window(16), **options)

    assert_matches(synthesize, *normal((2, 9, 6, 2), (1, 9, 2, 2), (3, 9, 11, 2)))


def test_spectral_layer():
    weight = torch.view_as_complex(*normal((3, 3, 2, 2, 2)))

    def mix(x):
        spectrum = torch.fft.rfft2(x)
        mixed = torch.zeros_like(spectrum)
        mixed[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :2, :2], weight)
        correlation = spectrum * spectrum.flip(1).conj() / (1 + spectrum.abs())
        phase = torch.exp(1j * x).unsqueeze(0).angle()
        return torch.fft.irfft2(mixed + correlation, x.shape[2:]), phase

    assert_matches(mix, *(x / 2 for x in normal((2, 3, 8, 6), (1, 3, 5, 7), (3, 3, 4, 4))))


def test_complex_numbers_beside_integers_and_booleans():
    def mix(x):
        z, whole = torch.complex(x.relu(), x), (3 * x).long()
        written = z.clone()
        written[0] = whole[0]
        return torch.view_as_real(torch.cat([z, whole, written])), z.bool()

    assert_matches(mix, *normal((2, 3), (4, 5)))
