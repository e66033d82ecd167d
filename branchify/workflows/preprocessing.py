"""The one rule for how images are prepared: as the user states, else as the model records, else as usual."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_high
from typing import Any, TypedDict

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from branchify._utils.checks import InputSize, check_choice, check_image_size, check_sequence
from branchify._utils.introspect import format_size
from branchify.core.answer import without_thresholds
from branchify.core.info import ModelInfo, input_size_of
from branchify.core.preprocessing import SMALL_SIDE, Preprocessing, usual_crop
from branchify.data.depth import find_pixel_range
from branchify.data.images import Images
from branchify.data.labelled import LabelledData
from branchify.data.samples import Sample
from branchify.errors import BranchifyError

_CROP_MODES = ("center", "squash", "border")
_INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "box", "hamming", "lanczos")
_LEAST_CROP = 0.01  # images are first scaled to the input size over this
_LONGEST_MASK_SIDE = 512
_MASK_STRIDE = 32  # an encoder halves the image up to five times, and its decoder must meet the same sizes
_SURVEYED = 512


class PreprocessingKeywords(TypedDict, total=False):
    input_size: Sequence[int] | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    crop_pct: float | None
    crop_mode: str | None
    interpolation: str | None


@dataclass(frozen=True)
class StatedPreprocessing:
    """Each field is the keyword, and the flag, of that name in every verb that reads images."""

    input_size: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    crop_pct: float | None = None
    crop_mode: str | None = None
    interpolation: str | None = None

    def __post_init__(self) -> None:
        crop = self.crop_pct
        if crop is not None and not (isinstance(crop, int | float) and _LEAST_CROP <= crop <= 1):
            raise BranchifyError(f"crop_pct must be from {_LEAST_CROP} to 1; got {crop!r}.")
        check_choice("crop_mode", self.crop_mode or _CROP_MODES[0], _CROP_MODES)
        check_choice("interpolation", self.interpolation or _INTERPOLATIONS[0], _INTERPOLATIONS)

    @property
    def size(self) -> InputSize | None:
        return None if self.input_size is None else check_image_size(self.input_size)

    @property
    def is_complete(self) -> bool:
        return all(values is not None for values in (self.input_size, self.mean, self.std))

    def over(self, usual: Preprocessing) -> Preprocessing:
        """With a mean and a deviation for each channel."""
        size = self.size or usual.input_size
        mean = _for_channels(usual.mean if self.mean is None else _given("mean", self.mean, size[0]), size[0])
        std = _for_channels(usual.std if self.std is None else _given("std", self.std, size[0]), size[0])
        if min(std) <= 0:
            raise BranchifyError(f"std must be above 0; got {std}.")
        # Whoever asks for a squash or a border means the whole image, as with Resize((112, 112)).
        crop_pct = usual.crop_pct if self.crop_mode in (None, "center", usual.crop_mode) else 1.0
        return replace(
            usual,
            input_size=size,
            mean=mean,
            std=std,
            crop_pct=self.crop_pct or crop_pct,
            crop_mode=self.crop_mode or usual.crop_mode,
            interpolation=self.interpolation or usual.interpolation,
        )


def known_preprocessing(model: nn.Module, stated: StatedPreprocessing) -> Preprocessing | None:
    """For a model that is used as it is. None where it would be a guess."""
    info = ModelInfo.of(model)
    if info.preprocessing:
        chosen = stated.over(info.preprocessing)
        has_thresholds = info.calibration is not None or without_thresholds(model) is not model
        if has_thresholds and chosen != StatedPreprocessing().over(info.preprocessing):
            raise BranchifyError(
                "The model's thresholds hold only for the preprocessing that they were fitted with "
                f"({in_words(info.preprocessing)}). Leave out input_size and the like, or give the model "
                "that it was made from."
            )
        return chosen
    # Weights for other classes than the library's were trained elsewhere, in a way that nothing records.
    is_the_librarys = info.num_classes is not None and info.num_classes == _config(info).get("num_classes")
    if stated.is_complete or is_the_librarys:
        return stated.over(_usual(info, stated.size or input_size_of(model)))
    return None


def choose_input_size(
    model: nn.Module, stated: StatedPreprocessing, dataset: LabelledData, is_trained: bool
) -> InputSize:
    """A trained model's own. Otherwise small images, and images with masks, keep their size."""
    info = ModelInfo.of(model)
    if stated.size or (is_trained and info.preprocessing) or "plan" in vars(model):
        return stated.size or check_image_size(input_size_of(model))
    channels, *own = check_image_size(input_size_of(model))
    sizes = (sample.size() for sample in _spread_over(_surveyed(dataset), 32))
    width, height = map(median_high, zip(*sizes, strict=True))
    if dataset.has_masks:
        scale = min(_LONGEST_MASK_SIDE / max(width, height), 1)
        return channels, *(
            max(round(side * scale / _MASK_STRIDE), 1) * _MASK_STRIDE for side in (height, width)
        )
    keeps_its_size = (is_trained and bool(_config(info))) or max(width, height) > SMALL_SIDE
    return (channels, *own) if keeps_its_size else (channels, height, width)


def choose_preprocessing(
    model: nn.Module, stated: StatedPreprocessing, dataset: LabelledData, size: InputSize, is_trained: bool
) -> Preprocessing:
    """For a model that is about to learn from this data, or be scored on it, which then tests the choice."""
    info = ModelInfo.of(model)
    recorded = info.preprocessing if is_trained else None
    chosen = (
        replace(recorded, input_size=size) if recorded else _usual(info if is_trained else ModelInfo(), size)
    )
    if chosen.pixel_range is None:
        chosen = replace(chosen, pixel_range=find_pixel_range(_surveyed(dataset)))
    if dataset.has_masks and (stated.crop_pct is not None or stated.crop_mode == "center"):
        raise BranchifyError("Images with masks are learned whole. Leave out crop_pct and crop_mode.")
    if dataset.has_masks or (dataset.task.kind != "multiclass" and not recorded):
        chosen = replace(chosen, crop_mode="squash", crop_pct=1.0)  # a crop could cut off what is labelled
    return stated.over(chosen if is_trained else _with_measured_statistics(chosen, dataset))


def in_words(preprocessing: Preprocessing) -> str:
    mean, std = (",".join(f"{v:g}" for v in values) for values in (preprocessing.mean, preprocessing.std))
    return (
        f"input size {format_size(preprocessing.input_size)}, mean {mean}, std {std}, "
        f"crop pct {preprocessing.crop_pct:g} ({preprocessing.crop_mode}), {preprocessing.interpolation}"
    )


def _config(info: ModelInfo) -> dict[str, Any]:
    return info.pretrained_cfg or {}


def _usual(info: ModelInfo, size: InputSize) -> Preprocessing:
    """The library's settings, else ImageNet's."""
    usual = Preprocessing(size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, usual_crop(size))
    config = _config(info)
    is_own_size = tuple(config.get("input_size", ()))[1:] == size[1:]  # its margin is meant for that size
    names = ["mean", "std", "interpolation", "crop_mode", *["crop_pct"] * is_own_size]
    configured = replace(usual, **{name: config[name] for name in names if config.get(name)})
    return replace(configured, crop_pct=min(configured.crop_pct, 1.0))


def _surveyed(dataset: LabelledData) -> Sequence[Sample]:
    return dataset.splits.get("train") or next(iter(dataset.splits.values()))


def _spread_over(samples: Sequence[Sample], count: int) -> list[Sample]:
    """About `count` of them, from every class."""
    return list(samples[:: max(len(samples) // count, 1)])


def _with_measured_statistics(preprocessing: Preprocessing, dataset: LabelledData) -> Preprocessing:
    channels, *sides = preprocessing.input_size
    thumbnail = replace(
        preprocessing, input_size=(channels, *(min(side, 64) for side in sides)), crop_pct=1.0
    )
    images = Images(_spread_over(_surveyed(dataset), _SURVEYED), dataset.classes, thumbnail, reused=False)
    pixels, _ = next(images.batches([torch.arange(len(images))]))
    std, mean = torch.std_mean(pixels.double() / 255, (0, 2, 3))
    return replace(
        preprocessing,
        mean=tuple(round(value, 4) for value in mean.tolist()),
        std=tuple(max(round(value, 4), 1 / 255) for value in std.tolist()),
    )


def _for_channels(values: Sequence[float], channels: int) -> tuple[float, ...]:
    return tuple(values) if len(values) == channels else (round(sum(values) / len(values), 4),) * channels


def _given(name: str, values: object, channels: int) -> Sequence[float]:
    numbers: list[Any] = (
        [values] if isinstance(values, int | float) else list(check_sequence(name, values, "(0.5, 0.5, 0.5)"))
    )
    are_finite = all(isinstance(value, int | float) and abs(value) < 1e6 for value in numbers)
    if not are_finite or len(numbers) not in (1, channels):
        raise BranchifyError(f"{name} must be one number, or one for each of the {channels} channels.")
    return numbers
