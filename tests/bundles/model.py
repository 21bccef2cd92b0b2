"""The model of the stored bundles."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return (2 * x + 1).relu()
