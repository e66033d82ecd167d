"""The source model for a data set, and the preprocessing that suits the two."""

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from branchify.errors import BranchifyError
from branchify.introspect import default_input_size, private_copy
from branchify.limits import InputSize
from branchify.training.datasets import Dataset, Sample
from branchify.training.images import Images, Preprocessing, open_image

SMALL_SIDE = 128
_SURVEYED = 512


def _survey(dataset: Dataset, count: int) -> list[Sample]:
    samples = dataset.splits["train"]
    return samples[:: max(len(samples) // count, 1)]


def choose_input_size(model: nn.Module, dataset: Dataset, pretrained: bool) -> InputSize:
    """The model's own, unless it starts from scratch on small images of one size."""
    channels, *own = default_input_size(model)
    (width, height), *others = {open_image(sample, 1).size for sample in _survey(dataset, 32)}
    if pretrained or others or max(width, height) > SMALL_SIDE:
        height, width = own
    return channels, height, width


def choose_preprocessing(
    model: nn.Module, dataset: Dataset, size: InputSize, pretrained: bool, crop: str
) -> Preprocessing:
    """Pretrained weights keep the statistics that they were trained with. Otherwise the data gives them."""
    channels = size[0]
    if channels not in (1, 3):
        raise BranchifyError(f"Images are read with 1 or 3 channels, and the input size has {channels}.")
    if pretrained:
        config = getattr(model, "pretrained_cfg", {})
        known = config.get("mean", IMAGENET_DEFAULT_MEAN), config.get("std", IMAGENET_DEFAULT_STD)
        mean, std = (torch.tensor(v).double() for v in known)
        if len(mean) != channels:
            mean, std = mean.mean().repeat(channels), std.mean().repeat(channels)
    else:
        thumbnail = Preprocessing((channels, *(min(side, 64) for side in size[1:])), (0,), (1,))  # type: ignore[arg-type]
        images = Images(_survey(dataset, _SURVEYED), dataset.classes, thumbnail, reused=False)
        pixels, _ = next(images.batches([torch.arange(len(images))]))
        std, mean = torch.std_mean(pixels.double() / 255, (0, 2, 3))
    return Preprocessing(
        size,
        tuple(round(value, 4) for value in mean.tolist()),
        tuple(max(round(value, 4), 1 / 255) for value in std.tolist()),
        crop_pct=0.875 if crop == "resized" else 1.0,
    )


def labelled_copy(model: nn.Module, dataset: Dataset, preprocessing: Preprocessing) -> nn.Module:
    """A float32 copy on the CPU that carries what `evaluate`, and the user, need to apply it."""
    model = private_copy(model, "cpu").float()
    vars(model).update(
        class_names=list(dataset.classes),
        preprocessing=dict(vars(preprocessing)),
        data_fingerprint=dataset.fingerprint(),
    )
    # timm's own tools read these.
    for name in ("pretrained_cfg", "default_cfg"):
        if isinstance(config := vars(model).get(name), dict):
            kept = {key: value for key, value in config.items() if not key.startswith("test_")}
            vars(model)[name] = kept | vars(preprocessing) | {"num_classes": len(dataset.classes)}
    return model
