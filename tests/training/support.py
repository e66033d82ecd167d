"""Images whose colour gives their class away, and a network small enough to learn that in a second."""

import numpy as np
import pytest
import torch
from PIL import Image

import branchify
from tests.support import UNet, small_net

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
FACTORY = "tests.training.support:tiny_net"
QUICK = {"epochs": 3, "batch_size": 12, "lr": 0.02}

on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's mixed precision is not repeatable")


def tiny_net(num_classes=3):
    return small_net(classes=num_classes, widths=(12, 24, 48))


def tiny_unet():
    return UNet(2, widths=(8, 16, 32), auxiliary=True)


def make_folder(root, images, classes=COLOURS, seed=0):
    random = np.random.default_rng(seed)
    for name, colour in classes.items():
        (root / name).mkdir(parents=True)
        for index in range(images):
            pixels = random.normal(colour, 30, (16, 16, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def make_masks(root, images, seed=0):
    """A bright square on noise."""
    random = np.random.default_rng(seed)
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for index in range(images):
        mask, (row, column) = np.zeros((16, 16), np.uint8), random.integers(0, 9, 2)
        mask[row : row + 7, column : column + 7] = 1
        pixels = random.normal(60 + 130 * mask[..., None], 15, (16, 16, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(root / f"images/{index}.png")
        Image.fromarray(mask).save(root / f"masks/{index}.png")
    return root


def train(data, out, model=FACTORY, **options):
    return branchify.train(model, data, out, **QUICK | options)
