"""A plain vision transformer that gives an embedding for each patch."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, heads, mlp_ratio, drop_path):
        super().__init__()
        self.heads, self.drop_path = heads, drop_path
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        hidden = int(width * mlp_ratio)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def _sometimes(self, x):
        return (
            x * functional.dropout(x.new_ones(len(x), 1, 1), self.drop_path) if self.training else x
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + self._sometimes(self.proj(mixed))
        return x + self._sometimes(self.mlp(self.norm2(x)))


class Encoder(nn.Module):
    def __init__(
        self, image=448, patch=14, width=2048, depth=48, heads=32, mlp_ratio=4, drop_path=0.1
    ):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.positions = nn.Parameter(0.02 * torch.randn(1, (image // patch) ** 2, width))
        self.blocks = nn.Sequential(
            *(Block(width, heads, mlp_ratio, drop_path) for _ in range(depth))
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(self.blocks(self.patches(x).flatten(2).transpose(1, 2) + self.positions))
