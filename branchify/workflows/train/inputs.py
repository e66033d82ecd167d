"""The input size and the preprocessing that suit a model and its data."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_high

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from branchify._utils.checks import InputSize, check_image_size, check_sequence
from branchify._utils.introspect import default_input_size, format_size
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.data.datasets import LabelledData, Sample
from branchify.data.depth import find_pixel_range
from branchify.data.images import Images
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.source import Source

SMALL_SIDE = 128
_LONGEST_MASK_SIDE = 512
_MASK_STRIDE = 32  # an encoder halves the image up to five times, and its decoder must meet the same sizes
_SURVEYED = 512
_LEAST_CROP = 0.01  # images are first scaled to the input size over this
_ASSUMED = (
    "The weights do not record how their images were prepared. If they learned with other values, "
    "pass --input-size, --mean, --std or --crop-pct."
)


def spread_over(samples: Sequence[Sample], count: int) -> list[Sample]:
    """About `count` of them, from every class."""
    return list(samples[:: max(len(samples) // count, 1)])


def choose_input_size(source: Source, dataset: LabelledData, pretrained: bool) -> InputSize:
    """A trained model's own. From scratch, small images and images with masks keep their size."""
    info = ModelInfo.of(source.model)
    if source.is_trained and info.preprocessing:
        return info.preprocessing.input_size
    if isinstance(source.model, Ensemble):
        return check_image_size(source.model.plan.input_size)
    channels, *own = check_image_size(default_input_size(source.model))
    sizes = (sample.size() for sample in spread_over(dataset.splits["train"], 32))
    width, height = map(median_high, zip(*sizes, strict=True))
    if dataset.has_masks:
        scale = min(_LONGEST_MASK_SIDE / max(width, height), 1)
        return channels, *(
            max(round(side * scale / _MASK_STRIDE), 1) * _MASK_STRIDE for side in (height, width)
        )
    knows_its_size = pretrained or (source.is_trained and info.pretrained_cfg is not None)
    return (
        (channels, *own) if knows_its_size or max(width, height) > SMALL_SIDE else (channels, height, width)
    )


def choose_preprocessing(
    source: Source, dataset: LabelledData, size: InputSize, crop: str, options: TrainingOptions
) -> Preprocessing:
    """Trained weights keep what they were trained with. Otherwise the data gives the statistics."""
    info = ModelInfo.of(source.model)
    chosen = Preprocessing(
        size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, 0.875 if crop == "resized" else 1.0
    )
    if source.is_trained:
        chosen = (
            replace(info.preprocessing, input_size=size)
            if info.preprocessing
            else _as_configured(chosen, info)
        )
    if chosen.pixel_range is None:
        chosen = replace(chosen, pixel_range=find_pixel_range(dataset.splits["train"]))
    crops_by_habit = not (source.is_trained and info.preprocessing)
    if dataset.has_masks or (dataset.task.kind != "multiclass" and crops_by_habit):
        # A crop could cut off the very thing that is labelled.
        chosen = replace(chosen, crop_mode="squash", crop_pct=1.0)
    mean, std = (chosen.mean, chosen.std) if source.is_trained else _measured(dataset, chosen)
    if dataset.has_masks and options.crop_pct is not None:
        raise BranchifyError("Images with masks are learned whole. Leave out --crop-pct.")
    return as_given(replace(chosen, mean=mean, std=std), options.mean, options.std, options.crop_pct)


def as_given(
    usual: Preprocessing, mean: Sequence[float] | None, std: Sequence[float] | None, crop_pct: float | None
) -> Preprocessing:
    """With the user's values where there are any, and a mean and a deviation for each channel."""
    channels = usual.input_size[0]
    mean = _for_channels(usual.mean, channels) if mean is None else _given("mean", mean, channels)
    std = _for_channels(usual.std, channels) if std is None else _given("std", std, channels)
    if min(std) <= 0:
        raise BranchifyError(f"--std must be above 0; got {std}.")
    if crop_pct is not None and not (isinstance(crop_pct, int | float) and _LEAST_CROP <= crop_pct <= 1):
        raise BranchifyError(f"--crop-pct must be from {_LEAST_CROP} to 1; got {crop_pct!r}.")
    return replace(usual, mean=mean, std=std, crop_pct=crop_pct or usual.crop_pct)


def in_words(preprocessing: Preprocessing, is_assumed: bool) -> str:
    """A wrong guess costs accuracy and raises no error, so a guess is called one."""
    mean, std = (",".join(f"{v:g}" for v in values) for values in (preprocessing.mean, preprocessing.std))
    line = (
        f"Images: input size {format_size(preprocessing.input_size)}, mean {mean}, std {std}, "
        f"crop pct {preprocessing.crop_pct:g} ({preprocessing.crop_mode}), {preprocessing.interpolation}"
    )
    return f"{line}\n{_ASSUMED}" if is_assumed else line


def _as_configured(usual: Preprocessing, info: ModelInfo) -> Preprocessing:
    """With what the library says of its pretrained weights. Its margin is meant for its own input size."""
    config = info.pretrained_cfg or {}
    is_own_size = tuple(config.get("input_size", ()))[1:] == usual.input_size[1:]
    names = ["mean", "std", "interpolation", "crop_mode", *["crop_pct"] * is_own_size]
    configured = replace(usual, **{name: config[name] for name in names if config.get(name)})
    return replace(configured, crop_pct=min(configured.crop_pct, 1.0))


def _measured(
    dataset: LabelledData, preprocessing: Preprocessing
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    channels, *sides = preprocessing.input_size
    thumbnail = replace(
        preprocessing, input_size=(channels, *(min(side, 64) for side in sides)), crop_pct=1.0
    )
    images = Images(spread_over(dataset.splits["train"], _SURVEYED), dataset.classes, thumbnail, reused=False)
    pixels, _ = next(images.batches([torch.arange(len(images))]))
    std, mean = torch.std_mean(pixels.double() / 255, (0, 2, 3))
    return tuple(round(v, 4) for v in mean.tolist()), tuple(max(round(v, 4), 1 / 255) for v in std.tolist())


def _for_channels(values: Sequence[float], channels: int) -> tuple[float, ...]:
    return tuple(values) if len(values) == channels else (round(sum(values) / len(values), 4),) * channels


def _given(name: str, values: object, channels: int) -> tuple[float, ...]:
    numbers = list(check_sequence(name, values, "(0.5, 0.5, 0.5)"))
    are_finite = all(isinstance(v, int | float) and abs(v) < 1e6 for v in numbers)
    if not are_finite or len(numbers) not in (1, channels):
        raise BranchifyError(f"--{name} takes one number, or one for each of the {channels} channels.")
    return _for_channels(numbers, channels)  # type: ignore[arg-type]
