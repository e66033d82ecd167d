"""The models for a data set, and the preprocessing that suits them."""

import hashlib
from functools import partial
from statistics import median_high
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from branchify._utils.checks import InputSize
from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import default_input_size, private_copy, unwrap
from branchify.data.datasets import LabelledData, Sample
from branchify.data.images import Images, open_image
from branchify.errors import BranchifyError
from branchify.models.spec import build_for_training
from branchify.nn.ensemble import Ensemble
from branchify.nn.info import ModelInfo
from branchify.nn.preprocessing import Preprocessing
from branchify.rewrite.transform import transform
from branchify.serialization.files import to_bytes

SMALL_SIDE = 128
_SURVEYED = 512


def _survey(dataset: LabelledData, count: int) -> list[Sample]:
    samples = dataset.splits["train"]
    return samples[:: max(len(samples) // count, 1)]


def make_source(
    model: str | nn.Module, dataset: LabelledData, size: InputSize | None, pretrained: bool, seed: int
) -> nn.Module:
    if not isinstance(model, str):
        return unwrap(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build_for_training(model, len(dataset.classes), size[0] if size else None, pretrained)


def shapes_fingerprint(model: nn.Module) -> str:
    shapes = [tuple(parameter.shape) for parameter in model.parameters()]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


def checked_teacher(teacher: nn.Module, dataset: LabelledData, size: InputSize) -> nn.Module:
    try:
        shape = dry_run(unwrap(teacher), size, lambda model, image: model(image).shape)
    except RunFailed as failure:
        raise BranchifyError(f"The teacher does not run on the student's inputs: {failure}.") from failure
    if shape != (1, len(dataset.classes)):
        raise BranchifyError(
            f"The teacher has {shape[-1]} outputs, and the data {len(dataset.classes)} classes."
        )
    return private_copy(unwrap(teacher)).float().eval()


def choose_input_size(model: nn.Module, dataset: LabelledData, pretrained: bool) -> InputSize:
    """The model's own, unless it starts from scratch on small images."""
    channels, *own = default_input_size(model)
    sizes = (open_image(sample, 1).size for sample in _survey(dataset, 32))
    width, height = map(median_high, zip(*sizes, strict=True))
    if pretrained or max(width, height) > SMALL_SIDE:
        height, width = own
    return channels, height, width


def last_stage(model: nn.Module, groups: tuple[int, ...], size: InputSize) -> str | None:
    """Where inherited branches start, so that most trained layers stay whole. None if they do not fit."""
    planned = partial(transform, private_copy(model, "meta"), input_size=size, seed=0)
    stages = [stage.name for stage in planned(n=1).plan.stages if stage.name != "classifier"]
    try:
        return planned(groups=groups, split=stages[-1]).plan.split
    except BranchifyError:
        return None


def choose_preprocessing(
    model: nn.Module, dataset: LabelledData, size: InputSize, pretrained: bool, crop: str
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


def labelled_copy(model: Ensemble, dataset: LabelledData, preprocessing: Preprocessing) -> Ensemble:
    """A float32 copy on the CPU that carries what `evaluate`, and the user, need to apply it."""
    if model.num_classes != len(dataset.classes):
        raise BranchifyError(
            f"The model has {model.num_classes} outputs, and the data {len(dataset.classes)} classes. "
            f"Build it with num_classes={len(dataset.classes)}."
        )
    model = private_copy(model, "cpu").float()
    info, classes = ModelInfo.of(model), len(dataset.classes)
    info.with_changes(
        class_names=dataset.classes,
        preprocessing=preprocessing,
        held_out_from=dataset.fingerprint if dataset.was_divided else None,
        pretrained_cfg=_timm_config(info.pretrained_cfg, preprocessing, classes),
        default_cfg=_timm_config(info.default_cfg, preprocessing, classes),
    ).attach_to(model)
    to_bytes(model)  # a model that cannot be saved is refused now, not after an epoch
    return model


def _timm_config(
    config: dict[str, Any] | None, preprocessing: Preprocessing, classes: int
) -> dict[str, Any] | None:
    """timm's own tools read this, so it must describe the model as it is now."""
    if config is None:
        return None
    kept = {key: value for key, value in config.items() if not key.startswith("test_")}
    return (
        kept | preprocessing.timm_arguments() | {"crop_mode": preprocessing.crop_mode, "num_classes": classes}
    )
