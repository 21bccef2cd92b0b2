"""Each exact pass fires and keeps the result, and leaves a near miss alone."""

import pytest
import torch
from networks import Function, Transformer, network_of
from torch import nn
from torch.nn import functional

from truecast.passes.exact import rewrite

IMAGE, TOKENS = (2, 8, 6, 5), (2, 7, 32)


def conv(size=1, channels=(8, 8), **options):
    return nn.Conv2d(*channels, size, **{"padding": size // 2} | options)


def batch_norm():
    norm = nn.BatchNorm2d(8)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return norm


def attention(softmax_axis=-1, mask=None):
    def forward(_, x):
        q, k, v = (each.unflatten(-1, (4, 8)).transpose(1, 2) for each in (x, x.sin(), x.cos()))
        if mask:
            return functional.scaled_dot_product_attention(q, k, v, mask(x))
        return (q @ k.transpose(2, 3) / 3).softmax(softmax_axis) @ v

    return Function(forward)


def per_pixel(order, back, *layers):
    return Function(lambda m, x: m.f(x.permute(order)).permute(back), f=nn.Sequential(*layers))


LAST, FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

# For each pass: the input's shape, a model that it changes, and a like one that it must not.
CASES = {
    "precompute": (
        TOKENS,
        lambda: Function(lambda m, x: x * m.w.exp(), w=torch.rand(32)),
        lambda: Function(lambda m, x: (x * m.w).exp(), w=torch.rand(32)),
    ),
    "share repeats": (
        TOKENS,
        lambda: Function(lambda _, x: x.softmax(1) * x.softmax(1)),
        lambda: Function(lambda _, x: x.softmax(1) * x.softmax(2)),
    ),
    "cancel moves": (
        IMAGE,
        lambda: Function(
            lambda _, x: x.flatten(2).transpose(1, 2).transpose(2, 1).view(x.shape) * 2
        ),
        lambda: Function(lambda _, x: x.transpose(2, 3).reshape(x.shape) * 2),
    ),
    "drop idle masks": (
        TOKENS,
        lambda: attention(mask=lambda x: (torch.arange(x.shape[1]) >= 0)[None]),
        lambda: attention(mask=lambda x: (torch.arange(x.shape[1]) >= 1)[None]),
    ),
    "fuse attention": (TOKENS, attention, lambda: attention(softmax_axis=-2)),
    "fold scales": (
        IMAGE,
        lambda: nn.Sequential(batch_norm(), conv(), nn.ReLU(), conv(3), batch_norm()),
        lambda: nn.Sequential(
            nn.ReLU(), Function(lambda m, x: x + m.b, b=torch.rand(8, 1, 1)), conv(3)
        ),
    ),
    "fold chains": (
        IMAGE,
        lambda: nn.Sequential(conv(3), conv()),
        lambda: nn.Sequential(conv(), conv(3)),  # the padding must not get the first one's bias
    ),
    "fold branches": (
        IMAGE,
        lambda: Function(lambda m, x: x + m.f(x), f=conv(3, groups=8)),
        lambda: Function(lambda m, x: x + m.f(x), f=conv(3, groups=8, padding_mode="reflect")),
    ),
    "convolve pixels": (
        IMAGE,
        lambda: per_pixel(LAST, FIRST, nn.Linear(8, 4)),
        lambda: per_pixel((0, 3, 2, 1), FIRST, nn.Linear(8, 4)),
    ),
    "flatten pixels": (
        IMAGE,
        lambda: per_pixel(
            LAST, FIRST, nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)
        ),
        lambda: Function(
            lambda _, x: functional.layer_norm(x.permute(LAST), x.permute(LAST).shape[2:])
        ),
    ),
    "vectorise powers": (
        TOKENS,
        lambda: Function(lambda _, x: x.clamp(1e-8, 1.0) ** x.mean().exp()),
        lambda: Function(lambda _, x: x.clamp(0.0, 1.0) ** x.mean().relu()),
    ),
    "join siblings": (
        TOKENS,
        lambda: Function(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(32, 4), b=nn.Linear(32, 4)),
        lambda: Function(
            lambda m, x: m.a(x) * m.b(x.sin()), a=nn.Linear(32, 4), b=nn.Linear(32, 4)
        ),
    ),
    "skip unread": (
        TOKENS,
        Transformer,
        lambda: Transformer(pool=lambda x: x[:, 0] + x.mean(1)),
    ),
}


def fired(build, shape):
    """The passes that changed it, once its answers are seen to hold at other sizes too."""
    torch.manual_seed(0)
    model = build().eval()
    free = (0, 2) if shape == IMAGE else (0, 1)
    network = network_of(model, torch.randn(shape), free)
    with torch.no_grad():
        names = rewrite(network)
        for growth in (0, 3):
            x = torch.randn([size + growth * (k in free) for k, size in enumerate(shape)])
            torch.testing.assert_close(network.run([x])[0], model(x), rtol=1e-4, atol=1e-5)
    return names


@pytest.mark.parametrize("name", CASES)
def test_it_fires_and_keeps_the_result(name):
    shape, build, _ = CASES[name]
    assert name in fired(build, shape)


@pytest.mark.parametrize("name", CASES)
def test_it_leaves_a_near_miss_alone(name):
    shape, _, build = CASES[name]
    assert name not in fired(build, shape)


def test_a_query_that_sees_no_key_still_gives_zeros():
    blind = attention(mask=lambda x: (torch.arange(x.shape[1]) > 0)[:, None].expand(-1, x.shape[1]))
    assert "fuse attention" in fired(lambda: blind, TOKENS)


def test_booleans_added_to_the_scores_are_no_mask():
    def forward(_, x):
        heads = x[:, None]
        return (heads @ heads.sin().transpose(2, 3) + (x[0, :, 0] > 0)).softmax(-1) @ heads

    fired(lambda: Function(forward), TOKENS)


def test_numbers_and_sizes_may_stand_where_tensors_usually_do():
    def forward(_, x):
        return torch.div(1, x.exp()) + torch.sub(1, x) + (torch.zeros(32) + x.shape[1])

    fired(lambda: Function(forward), TOKENS)


def test_the_models_own_weights_are_not_written_to():
    model = nn.Sequential(conv(3), batch_norm()).eval()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    assert rewrite(network_of(model, torch.randn(IMAGE)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
