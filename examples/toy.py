"""A model and data that take seconds on a CPU. Put your own in their place."""

import timm
import torch
from torch import nn
from torch.utils.data import TensorDataset

INPUT_SIZE = (3, 32, 32)


def backbone() -> nn.Module:
    return timm.create_model("resnet10t", num_classes=3, channels=(16, 24, 48, 96))


def dataset(size: int, seed: int) -> TensorDataset:
    """Noise, with one colour channel raised. That channel is the class."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (size,), generator=generator)
    images = torch.randn(size, *INPUT_SIZE, generator=generator) + torch.eye(3)[labels, :, None, None]
    return TensorDataset(images, labels)
