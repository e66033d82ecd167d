"""The user's own code behind the fixtures. Pickles name it, so it must not move or change."""

import torch
from torch import nn


@torch.fx.wrap
def soften(x):
    return x / (1 + x.abs())


class ClampedConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).clamp(min=-0.5)


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class OwnNet(nn.Module):
    """It leaves a class and a function in its ensemble, and has another forward in train mode."""

    def __init__(self):
        super().__init__()
        self.stem, self.stage, self.mix = block(3, 6), block(6, 24, 2), ClampedConv(24, 24, 1)
        self.gain = nn.Parameter(torch.rand(1, 24, 1, 1))
        self.fc = nn.Linear(24, 3)

    def forward(self, x):
        x = self.stage(soften(self.stem(x)))
        x = (x + self.gain * self.mix(x))[..., 1:, :].mean((2, 3))
        return self.fc(nn.functional.dropout(x, 0.3, self.training))


def tiny(num_classes=3):
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(block(3, 6), block(6, 12, 2), block(12, 12, 2), *pool, nn.Linear(12, num_classes))
