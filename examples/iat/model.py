"""The Illumination Adaptive Transformer (Cui et al., 2022), for its published checkpoints.

The loop over the batch, the `tensordot`s and the reshapes are kept on purpose: they are what the
stock exporters get wrong. Input is RGB in 0..1.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 16
GLOBAL_WIDTH = 64
HEADS = 4
QUERIES = 10


def _depthwise(channels: int, size: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels)


class ColorNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, 1, WIDTH))
        self.beta = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.color = nn.Parameter(torch.eye(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        pixels = x.flatten(2).transpose(1, 2)
        pixels = torch.tensordot(pixels, self.color, dims=([-1], [-1])) * self.alpha + self.beta
        return pixels.view(batch, height, width, channels).permute(0, 3, 1, 2)


class Mlp(nn.Module):
    def __init__(self, widen: nn.Module, narrow: nn.Module) -> None:
        super().__init__()
        self.fc1, self.fc2 = widen, narrow

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(functional.gelu(self.fc1(x)))


class LocalBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pos_embed = _depthwise(WIDTH, 3)
        self.norm1, self.norm2 = ColorNorm(), ColorNorm()
        self.conv1, self.conv2 = nn.Conv2d(WIDTH, WIDTH, 1), nn.Conv2d(WIDTH, WIDTH, 1)
        self.attn = _depthwise(WIDTH, 5)
        self.mlp = Mlp(nn.Conv2d(WIDTH, 4 * WIDTH, 1), nn.Conv2d(4 * WIDTH, WIDTH, 1))
        self.gamma_1 = nn.Parameter(torch.full((1, WIDTH, 1, 1), 0.1))
        self.gamma_2 = nn.Parameter(torch.full((1, WIDTH, 1, 1), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.pos_embed(x)
        x = x + self.gamma_1 * self.conv2(self.attn(self.conv1(self.norm1(x))))
        return x + self.gamma_2 * self.mlp(self.norm2(x))


class LocalNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.mul_blocks = nn.Sequential(*(LocalBlock() for _ in range(3)))
        self.add_blocks = nn.Sequential(*(LocalBlock() for _ in range(3)))
        self.mul_end = nn.Sequential(nn.Conv2d(WIDTH, 3, 3, padding=1), nn.ReLU())
        self.add_end = nn.Sequential(nn.Conv2d(WIDTH, 3, 3, padding=1), nn.Tanh())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = functional.leaky_relu(self.conv1(x), 0.2)
        mul = self.mul_end(self.mul_blocks(features) + features)
        return mul, self.add_end(self.add_blocks(features) + features)


class QueryAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Parameter(torch.ones(1, QUERIES, GLOBAL_WIDTH))
        self.k = nn.Linear(GLOBAL_WIDTH, GLOBAL_WIDTH, bias=False)
        self.v = nn.Linear(GLOBAL_WIDTH, GLOBAL_WIDTH, bias=False)
        self.proj = nn.Linear(GLOBAL_WIDTH, GLOBAL_WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = (
            each.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for each in (self.q.expand(tokens.shape[0], -1, -1), self.k(tokens), self.v(tokens))
        )
        weights = (q @ k.transpose(-2, -1) * (GLOBAL_WIDTH // HEADS) ** -0.5).softmax(-1)
        return self.proj((weights @ v).transpose(1, 2).flatten(2))


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pos_embed = _depthwise(GLOBAL_WIDTH, 3)
        self.norm1, self.norm2 = nn.LayerNorm(GLOBAL_WIDTH), nn.LayerNorm(GLOBAL_WIDTH)
        self.attn = QueryAttention()
        hidden = 4 * GLOBAL_WIDTH
        self.mlp = Mlp(nn.Linear(GLOBAL_WIDTH, hidden), nn.Linear(hidden, GLOBAL_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        tokens = (x + self.pos_embed(x)).flatten(2).transpose(1, 2)
        tokens = self.attn(self.norm1(tokens))
        return tokens + self.mlp(self.norm2(tokens))


class GlobalNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        half = GLOBAL_WIDTH // 2
        downsample = nn.Sequential(
            nn.Conv2d(3, half, 3, stride=2, padding=1),
            nn.BatchNorm2d(half),
            nn.GELU(),
            nn.Conv2d(half, GLOBAL_WIDTH, 3, stride=2, padding=1),
            nn.BatchNorm2d(GLOBAL_WIDTH),
        )
        self.conv_large = nn.ModuleDict({"proj": downsample})
        self.generator = Generator()
        self.gamma_linear, self.color_linear = (
            nn.Linear(GLOBAL_WIDTH, 1),
            nn.Linear(GLOBAL_WIDTH, 1),
        )
        self.gamma_base = nn.Parameter(torch.ones(1))
        self.color_base = nn.Parameter(torch.eye(3))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.generator(self.conv_large["proj"](x))
        gamma = self.gamma_linear(tokens[:, 0]) + self.gamma_base
        return gamma, self.color_linear(tokens[:, 1:]).view(-1, 3, 3) + self.color_base


class IAT(nn.Module):
    def __init__(self, with_global: bool = True, type: str = "lol") -> None:
        """`type` is `exp` or `lol`, and only ever affected training."""
        super().__init__()
        self.local_net = LocalNet()
        self.global_net = GlobalNet() if with_global else None

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mul, add = self.local_net(input)
        lit = input * mul + add
        if self.global_net is None:
            return mul, add, lit
        gamma, color = self.global_net(input)
        pixels = lit.permute(0, 2, 3, 1)
        images = [_recolored(pixels[i], color[i]) ** gamma[i] for i in range(pixels.shape[0])]
        return mul, add, torch.stack(images).permute(0, 3, 1, 2)


def _recolored(image: Tensor, color: Tensor) -> Tensor:
    mixed = torch.tensordot(image.reshape(-1, 3), color, dims=([-1], [-1]))
    return mixed.view(image.shape).clamp(1e-8, 1.0)
