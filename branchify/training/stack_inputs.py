"""The model, files and image batches that `branchify stack` works on."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.utils import natural_key
from torch import Tensor, nn

from branchify._utils.checks import check_image_size
from branchify._utils.introspect import default_input_size
from branchify.data.datasets import BUILT_IN, LabelledData, Sample, open_dataset
from branchify.data.depth import find_pixel_range
from branchify.data.folders import UNSPLIT
from branchify.data.images import Images
from branchify.errors import BranchifyError
from branchify.evaluation.evaluate import as_it_was_divided
from branchify.models.spec import build_for_training, is_library_name
from branchify.nn.info import ModelInfo
from branchify.nn.preprocessing import Preprocessing
from branchify.serialization.files import load
from branchify.serialization.run_files import SNAPSHOTS
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.matching import Matcher
from branchify.stacking.reading import read
from branchify.training.course import answers_yes_or_no, output_shape
from branchify.training.run_folder import RunFolder

_TRAINING_IMAGES = 2048  # enough for norms' statistics, and for losses to a few percent


def model_of_run(run: RunFolder, source: str | None) -> nn.Module:
    run.read_settings()
    file = run.model_file if run.model_file.exists() else run.checkpoint_file
    # Only its classes are used, so any class count will do.
    return load(file, build_for_training(source, 2, None, pretrained=False) if source else None)


def snapshots_of_run(run: RunFolder) -> Path:
    if not (run.path / SNAPSHOTS).is_dir():
        raise BranchifyError(f"The run in {run.path} has no snapshots. Train with --snapshots K.")
    return run.path / SNAPSHOTS


def data_of_run(run: RunFolder) -> str | None:
    data: str | None = run.read_settings().get("data")
    if data is None or data in BUILT_IN or Path(data).exists():
        return data
    warnings.warn(
        f"The run's images are no longer in {data}. Pass --data to say where they are.", stacklevel=2
    )
    return None


def model_like(
    spec: str, file: Path, num_classes: int | None, ema: bool | None, key: str | None
) -> nn.Module:
    """A library's model takes its class count and input channels from the checkpoint."""
    model = build_for_training(spec, num_classes, None, pretrained=False)
    if not is_library_name(spec):
        checkpoints = Checkpoints(model, ema, key)
        return checkpoints.load(file) if checkpoints.is_lazy else model
    with warnings.catch_warnings(action="ignore"):
        saved = Matcher(model, ema, key).by_name(file, read(file, verify=False).tensors)
    first, *_, last = (name for name, p in model.named_parameters() if p.ndim > 1 and name.endswith("weight"))
    if all(saved[name].shape == model.get_parameter(name).shape for name in (first, last)):
        return model
    channels = saved[first].shape[1] if saved[first].ndim > 1 else None
    return build_for_training(spec, num_classes or len(saved[last]), channels, pretrained=False)


def open_data(
    model: nn.Module, data: str, task: str | None, label_columns: Sequence[str] | None
) -> LabelledData:
    """A label file is read as the model has learned it, if the model records that."""
    info = ModelInfo.of(model)
    # Sigmoid outputs can also have learned one class for each image.
    is_certain = (
        info.task is not None and not info.task.gives_probabilities and info.task.kind != "multilabel"
    )
    kind = task or (info.task.kind if info.task and is_certain else None)
    dataset = open_dataset(data, kind, label_columns, info.class_names, info.label_columns)
    return as_it_was_divided(dataset, model)


def describe(model: nn.Module, changes: dict[str, Any], dataset: LabelledData | None) -> None:
    """Give the model its `preprocessing`: its own, else its library's, with the changes that are not None."""
    info = ModelInfo.of(model)
    config = info.pretrained_cfg or {}
    has_masks = dataset is not None and dataset.has_masks
    library = {
        "input_size": default_input_size(model),
        "mean": config.get("mean", IMAGENET_DEFAULT_MEAN),
        "std": config.get("std", IMAGENET_DEFAULT_STD),
        "crop_pct": 1.0 if has_masks else min(config.get("crop_pct", 0.875), 1.0),
        "crop_mode": "squash" if has_masks else config.get("crop_mode", "center"),
        "interpolation": config.get("interpolation", "bilinear"),
    }
    given = {name: value for name, value in changes.items() if value is not None}
    chosen = (vars(info.preprocessing) if info.preprocessing else library) | given
    channels, *_ = chosen["input_size"] = check_image_size(chosen["input_size"])
    for name in ("mean", "std"):
        values = tuple(chosen[name])
        if name in given and len(values) not in (1, channels):
            raise BranchifyError(f"--{name} takes one number, or one for each of the {channels} channels.")
        chosen[name] = values if len(values) == channels else (sum(values) / len(values),) * channels
    if min(chosen["std"]) <= 0 or not 0 < chosen["crop_pct"] <= 1:
        raise BranchifyError("--std must be above 0, and --crop-pct above 0 and at most 1.")
    preprocessing = Preprocessing(**chosen)
    if dataset is not None and info.preprocessing is None:
        samples = dataset.splits.get("train") or next(iter(dataset.splits.values()))
        preprocessing = replace(preprocessing, pixel_range=find_pixel_range(samples))
    if dataset is not None and channels not in (1, 3):
        raise BranchifyError("Images are read with 1 or 3 channels. For others, use stacking.compare.")
    info.with_changes(preprocessing=preprocessing).attach_to(model)


@dataclass(frozen=True)
class ImageBatches:
    images: Images
    preprocessing: Preprocessing
    batch_size: int

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        batches = self.images.batches(torch.arange(len(self.images)).split(self.batch_size))
        return ((self.preprocessing.normalise(pixels), labels) for pixels, labels in batches)


def open_batches(
    model: nn.Module, dataset: LabelledData, batch_size: int, class_order: str | None
) -> dict[str, ImageBatches]:
    """`val`, and `test` and `train` if the data has them. The model gains `class_names` if it has none."""
    info = ModelInfo.of(model)
    preprocessing = info.preprocessing
    assert preprocessing is not None
    classes = info.class_names or _class_names(model, dataset, preprocessing, class_order)
    info.with_changes(class_names=classes).attach_to(model)
    held_out = [dataset.splits[name] for name in ("val", "test", UNSPLIT) if name in dataset.splits]
    if not held_out:
        raise BranchifyError("The data has only training images. Add a val split, or leave out --data.")
    splits = dict(zip(("val", "test"), held_out, strict=False))
    if "train" in dataset.splits:
        splits["train"] = _shuffled(dataset.splits["train"])[:_TRAINING_IMAGES]
    return {
        name: ImageBatches(
            Images(samples, classes, preprocessing, reused=True),
            preprocessing,
            batch_size,
        )
        for name, samples in splits.items()
    }


def _shuffled(samples: Sequence[Sample]) -> list[Sample]:
    return [
        samples[index] for index in torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    ]


def _class_names(
    model: nn.Module, dataset: LabelledData, preprocessing: Preprocessing, order: str | None
) -> tuple[str, ...]:
    outputs, *_ = output_shape(model, preprocessing.input_size)
    if outputs != len(dataset.classes) and not answers_yes_or_no(outputs, dataset):
        raise BranchifyError(
            f"The model has {outputs} outputs, and the data {len(dataset.classes)} classes. "
            "Give the folder that it was trained from, with every class in it."
        )
    names, natural = dataset.classes, tuple(sorted(dataset.classes, key=natural_key))
    first = next(iter(dataset.splits.values()))[0]
    in_folders = isinstance(first.image, Path) and bool(first.class_name)
    if order is None and in_folders and names != natural:
        warnings.warn(
            "timm and torchvision number these class folders differently. Using torchvision's order; "
            "if timm trained the model, pass --class-order timm.",
            stacklevel=2,
        )
    return natural if order == "timm" and in_folders else names
