"""Models whose answers can be worked out by hand, and images for them."""

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import MeanHead

COLOURS = ("red", "green", "blue")  # in the order of the channels, which is not that of the alphabet
PREPROCESSING = Preprocessing((3, 8, 8), (0.4, 0.5, 0.6), (0.2, 0.25, 0.3), 0.8, "bicubic")


def described(model, names=COLOURS, task=None, preprocessing=PREPROCESSING):
    return ModelInfo(class_names=names, task=task, preprocessing=preprocessing).attach_to(model.eval())


def pixel_net(outputs=3, noise=0.0):
    """Each output is a channel of the input, plus `noise` times some mix of them all."""
    conv = nn.Conv2d(3, outputs, 1, bias=False)
    conv.weight.data = 4 * (torch.eye(outputs, 3) + noise * torch.randn(outputs, 3))[..., None, None]
    return nn.Sequential(conv)


def colour_net(outputs=3, noise=0.0, *last):
    return nn.Sequential(*pixel_net(outputs, noise), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *last)


def ensemble_of(net, outputs=3, head=None):
    branches = [net(outputs, 0.3) for _ in range(3)]
    return Ensemble(nn.Identity(), branches, head or MeanHead(), None, outputs)


def write_photo(path, colour, random, size=(10, 14), doubt=0):
    """Mostly of one colour. With `doubt`, some come out as another."""
    mean = 110 + 60 * np.eye(3)[colour] + random.normal(0, doubt, 3)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.normal(mean, 20, (*size, 3)).clip(0, 255).astype(np.uint8)).save(path)
    return path


def prepared(files, preprocessing=PREPROCESSING):
    """By timm alone."""
    transform = timm.data.create_transform(**preprocessing.timm_arguments())
    return torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
