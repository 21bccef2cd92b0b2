"""Small models as networks, for the tests of the passes."""

import torch
from torch import nn

from truecast.checks.budgets import Budget
from truecast.checks.losses import OutputMetric
from truecast.passes.draft import name_layers
from truecast.passes.exact import rewrite
from truecast.passes.lossy.sensitivity import visits
from truecast.passes.lossy.survey import survey
from truecast.passes.network import Network

RELATIVE = OutputMetric(Budget(output="y", kind="tensor", limit=0.01))


class Function(nn.Module):
    """`forward(self, x)` with these modules and tensors as attributes."""

    def __init__(self, forward, **parts):
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self._forward(self, x)


class Transformer(nn.Module):
    def __init__(self, depth=3, pool=lambda x: x[:, 0]):
        super().__init__()
        self.pool = pool
        self.blocks = nn.ModuleList(
            Function(
                self.block,
                norm=nn.LayerNorm(32),
                qkv=nn.Linear(32, 96),
                out=nn.Linear(32, 32),
                mlp=nn.Sequential(
                    nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)
                ),
            )
            for _ in range(depth)
        )

    @staticmethod
    def block(m, x):
        q, k, v = m.qkv(m.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + m.out(mixed.transpose(1, 2).flatten(2))
        return x + m.mlp(x)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.pool(x)


def network_of(model, x, free=()):
    sizes = {"x": dict.fromkeys(free, torch.export.Dim.DYNAMIC)}
    with torch.no_grad():
        wrapped = Function(lambda m, x: m.model(x), model=model).eval()
        return Network(torch.export.export(wrapped, (x,), dynamic_shapes=sizes))


def rewritten(model, x, free=()):
    network = network_of(model, x, free)
    rewrite(network)
    name_layers(network)
    return network


def surveyed(network, samples, budget=RELATIVE):
    generator = torch.Generator().manual_seed(0)
    return survey((visits(network, [x], [budget], generator) for x in samples), generator)


class Residual(nn.Module):
    """One channel of its stream is far larger than the others."""

    def __init__(self, activation=torch.relu):
        super().__init__()
        self.activation = activation
        self.stem, self.head = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 32, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 1))
            for _ in range(2)
        )
        with torch.no_grad():
            self.stem.weight[0] *= 200
            for reader in (self.head, *(block[0] for block in self.blocks)):
                reader.weight[:, 0] /= 200

    def forward(self, x):
        x = self.activation(self.stem(x))
        for block in self.blocks:
            x = self.activation(x + block(x))
        return self.head(x).flatten(1)
