"""The model, files and image batches that `branchify stack` works on."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from branchify.core.info import ModelInfo, input_size_of
from branchify.core.preprocessing import Preprocessing
from branchify.data.datasets import BUILT_IN, LabelledData, Sample, open_dataset
from branchify.data.folders import UNSPLIT
from branchify.data.images import Images
from branchify.data.options import LabelOptions
from branchify.errors import BranchifyError
from branchify.files.run_files import SNAPSHOTS
from branchify.files.saving import load
from branchify.nn.ensemble import Ensemble
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.matching import Matcher
from branchify.stacking.reading import read
from branchify.workflows.class_order import classes_as_numbered
from branchify.workflows.held_out import as_it_was_divided
from branchify.workflows.preprocessing import (
    StatedPreprocessing,
    choose_input_size,
    choose_preprocessing,
    known_preprocessing,
)
from branchify.workflows.train.run_folder import RunFolder
from branchify.workflows.train.setup.outputs import has_outputs_for, output_shape
from branchify.zoo.by_name import build_for_training, is_library_name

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
    """The class count, and a library's input channels, come from the checkpoint."""
    model = build_for_training(spec, num_classes, None, pretrained=False)
    if not is_library_name(spec) and (checkpoints := Checkpoints(model, ema, key)).is_lazy:
        return checkpoints.load(file)
    weights = [name for name, p in model.named_parameters() if p.ndim > 1 and name.endswith("weight")]
    if not weights or isinstance(model, Ensemble):
        return model
    with warnings.catch_warnings(action="ignore"):
        saved = Matcher(model, ema, key).by_name(file, read(file, verify=False).tensors)
    first, last = weights[0], weights[-1]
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
    dataset = open_dataset(data, LabelOptions(kind, label_columns), info)
    return as_it_was_divided(dataset, [info], None)


def describe(model: nn.Module, changes: dict[str, Any], dataset: LabelledData | None) -> Preprocessing | None:
    """Give the model its `preprocessing`: its own, else the usual, with the changes that are not None."""
    info = ModelInfo.of(model)
    stated = StatedPreprocessing(**changes)
    size = choose_input_size(model, stated, dataset, True) if dataset else stated.size or input_size_of(model)
    preprocessing = (
        choose_preprocessing(model, stated, dataset, size, True)
        if dataset
        else known_preprocessing(model, stated)
    )
    info.with_changes(preprocessing=preprocessing).attach_to(model)
    return preprocessing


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
    """`val`, and `test` and `train` if the data has them. A model without class names takes the data's."""
    info = ModelInfo.of(model)
    preprocessing = info.preprocessing
    assert preprocessing is not None
    classes = info.class_names or _class_names(model, dataset, preprocessing, class_order)
    if not info.class_names:
        labels = {"label_columns": dataset.label_columns, "mask_values": dataset.mask_values}
        info.with_changes(class_names=classes, **labels).attach_to(model)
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
    if not has_outputs_for(dataset, outputs):
        raise BranchifyError(
            f"The model has {outputs} outputs, and the data {len(dataset.classes)} classes. "
            "Give the folder that it was trained from, with every class in it."
        )
    return classes_as_numbered(dataset, order)
