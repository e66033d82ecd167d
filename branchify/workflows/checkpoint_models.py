"""Build a MODEL with the shapes that a checkpoint's weights have."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from branchify._utils.introspect import private_copy
from branchify.core.classifier import other_class_counts, resize_outputs, weighted_layers
from branchify.nn.ensemble import Ensemble
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.matching import Matcher
from branchify.stacking.reading import read
from branchify.zoo.by_name import build_for_training, is_file, is_library_name


def model_for_checkpoint(
    model: str | nn.Module, file: Path, ema: bool | None, key: str | None, num_classes: int | None = None
) -> nn.Module:
    """With the file's classes and, for a library's name, its input channels. The weights are not put in.

    A module is left untouched. `num_classes` is for a factory that cannot be called without it.
    """
    built = build_for_training(model, num_classes, None, False) if isinstance(model, str) else model
    if (checkpoints := Checkpoints(built, ema, key)).is_lazy:
        return checkpoints.load(file)
    if isinstance(built, Ensemble):
        return built
    with warnings.catch_warnings(action="ignore"):  # the reading that counts says it once
        saved = Matcher(built, ema, key).by_name(file, read(file, verify=False).tensors)
    if isinstance(model, str) and not is_file(model):
        channels = _other_channels(built, saved) if is_library_name(model) else None
        if channels:
            built = build_for_training(model, num_classes, channels, False)
        if counts := other_class_counts(built, saved):
            built = build_for_training(model, max(counts.values()), channels, False)
    return _resized(built, saved) if other_class_counts(built, saved) else built


def _other_channels(model: nn.Module, saved: dict[str, Tensor]) -> int | None:
    for path, first in weighted_layers(model).items():
        theirs = saved.get(f"{path}.weight", first.weight)
        return theirs.shape[1] if theirs.ndim > 1 and theirs.shape[1] != first.weight.shape[1] else None
    return None


def _resized(model: nn.Module, saved: dict[str, Tensor]) -> nn.Module:
    """For a module, or a factory that takes no `num_classes`."""
    model = private_copy(model)
    with torch.random.fork_rng(devices=[]):
        for layer, count in other_class_counts(model, saved).items():
            resize_outputs(layer, count)
            if "num_classes" in vars(model):
                vars(model)["num_classes"] = count
    return model
