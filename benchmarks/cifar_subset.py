"""Twenty classes of CIFAR-100 as a folder of links, and the small network that is trained on them."""

from collections import OrderedDict
from pathlib import Path

import typer
from timm.models.resnet import BasicBlock, downsample_conv
from torch import nn

CLASSES = 20
VALIDATION_IMAGES = 200  # for each class, from the end of the training split


def make_subset(cifar: Path, target: Path, train_images: int) -> Path:
    """Every fifth class by name. `cifar` holds train/CLASS/ and test/CLASS/."""
    for name in sorted(folder.name for folder in (cifar / "train").iterdir())[::5]:
        train, test = (sorted((cifar / split / name).iterdir()) for split in ("train", "test"))
        for split, images in {
            "train": train[:train_images],
            "val": train[-VALIDATION_IMAGES:],
            "test": test,
        }.items():
            (target / split / name).mkdir(parents=True, exist_ok=True)
            for image in images:
                if not (link := target / split / name / image.name).is_symlink():
                    link.symlink_to(image.resolve())
    return target


def small_resnet(num_classes: int = CLASSES, width: int = 36) -> nn.Module:
    """A stride-2 stem, then 1, 2 and 2 blocks, each stage twice as wide: by default 27 MMACs at 32x32."""

    def stage(inputs: int) -> nn.Module:
        outputs = 2 * inputs
        return nn.Sequential(
            BasicBlock(inputs, outputs, 2, downsample_conv(inputs, outputs, 1, 2)),
            BasicBlock(outputs, outputs),
        )

    layers = {
        "stem": nn.Sequential(nn.Conv2d(3, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
        "layer1": BasicBlock(width, width),
        "layer2": stage(width),
        "layer3": stage(2 * width),
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(4 * width, num_classes),
    }
    return nn.Sequential(OrderedDict(layers))


if __name__ == "__main__":
    typer.run(make_subset)
