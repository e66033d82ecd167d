"""From samples to batches."""

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision import transforms

from branchify import BranchifyError
from branchify.core.preprocessing import Preprocessing
from branchify.data import images
from branchify.data.datasets import open_dataset
from branchify.data.images import Images
from branchify.data.samples import Sample
from branchify.data.sources import Sources
from branchify.data.streaming import ImageReader

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)


def photos(folder, *sizes):
    random = np.random.default_rng(0)
    for index, (width, height) in enumerate(sizes):
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(folder / f"{index}.png")
    return [Sample(file.name, "ab"[i % 2], file) for i, file in enumerate(sorted(folder.iterdir()))]


def assert_prepared_as(reference, preprocessing, folder):
    samples = photos(folder, (37, 23), (9, 31), (16, 16))
    inputs, labels = zip(*Images(samples, "ab", preprocessing, reused=False).normalised(2), strict=True)
    expected = torch.stack([reference(Image.open(sample.image).convert("RGB")) for sample in samples])
    torch.testing.assert_close(torch.cat(inputs), expected)
    assert [each.tolist() for each in labels] == [[0, 1], [0]]
    (streamed,) = ImageReader(preprocessing).batches(Sources([folder]), 3)
    torch.testing.assert_close(preprocessing.normalise(torch.stack([i.pixels for i in streamed])), expected)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"])
@pytest.mark.parametrize(
    ("crop_mode", "crop_pct", "size", "scaled"),
    [
        ("squash", 1, (12, 20), (12, 20)),
        ("squash", 0.875, (14, 14), (16, 16)),
        ("center", 0.875, (14, 14), 16),
    ],
)
def test_pixels_are_torchvisions(crop_mode, crop_pct, size, scaled, interpolation, tmp_path):
    resize = transforms.Resize(scaled, transforms.InterpolationMode(interpolation))
    steps = [resize, transforms.CenterCrop(size), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    preprocessing = Preprocessing((3, *size), MEAN, STD, crop_pct, interpolation, crop_mode)
    assert_prepared_as(transforms.Compose(steps), preprocessing, tmp_path)


@pytest.mark.parametrize("crop_mode", ["center", "border"])
def test_pixels_are_timms(crop_mode, tmp_path):
    options = {"mean": MEAN, "std": STD, "crop_pct": 0.9, "interpolation": "bicubic", "crop_mode": crop_mode}
    reference = timm.data.create_transform((3, 12, 20), **options)
    assert_prepared_as(reference, Preprocessing((3, 12, 20), **options), tmp_path)


@pytest.mark.parametrize("size", [(40_000, 1), (1, 40_000)])
def test_a_strip_is_squashed_or_refused_before_it_is_scaled(size, tmp_path):
    samples = photos(tmp_path, size)
    for crop_mode in ("center", "border"):
        with pytest.raises(BranchifyError, match=r"0\.png is a strip"):
            Images(samples, "ab", Preprocessing((3, 8, 8), MEAN, STD, crop_mode=crop_mode), reused=True)
    squashed = Images(samples, "ab", Preprocessing((3, 8, 8), MEAN, STD, crop_mode="squash"), reused=True)
    assert next(squashed.normalised(1))[0].shape == (1, 3, 8, 8)


@pytest.mark.parametrize("forked", [True, False])
def test_workers_give_the_same_batches(forked, data, monkeypatch):
    dataset = open_dataset(data)
    arguments = dataset.splits["val"], dataset.classes, Preprocessing((3, 8, 8), MEAN, STD), False
    order = torch.randperm(len(arguments[0])).split(4)
    monkeypatch.setattr(images, "_processes_are_forked", lambda: forked)
    alone, helped = (list(Images(*arguments, workers).batches(order)) for workers in (0, 2))
    torch.testing.assert_close(helped, alone)
