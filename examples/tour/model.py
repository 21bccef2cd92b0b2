"""A small classifier, for the commands in the docs."""

from torch import nn


class Net(nn.Module):
    def __init__(self, width=8, classes=3):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, width, 3, 2, 1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, 2, 1),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.encoder(x).mean((2, 3)))


def embed(model, x):
    return nn.functional.normalize(model.encoder(x).mean((2, 3)))


def error(output, label):
    return output.argmax() != label
