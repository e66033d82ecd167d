"""What INT8 costs in accuracy, on pretrained networks and ImageNet's photos."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader

import branchify
from benchmarks.fit import images_of
from benchmarks.record import Row

MODELS = ("resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k")


def measure(folder: Path) -> Iterator[Row]:
    """Any drop is allowed, so that those which the default refuses are shown too."""
    for name in MODELS:
        _, photos = images_of(folder, "imagenet", name)
        batches = DataLoader(photos, 32, shuffle=True, generator=torch.Generator().manual_seed(0))
        model, example = timm.create_model(name, pretrained=True), photos[0][0][None]
        fast = branchify.optimize(model, example, engine="onnxruntime", int8=batches, max_drop=1)
        yield {"model": name} | asdict(fast.int8)
