"""The images of a `--data` argument on which a trained model's thresholds may be fitted."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from branchify._utils.checks import MAX_BATCH, check_count
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.data.datasets import open_dataset
from branchify.data.folders import UNSPLIT, name_key, split_named
from branchify.data.images import Images
from branchify.data.labelled import LabelledData
from branchify.data.options import LabelOptions
from branchify.errors import BranchifyError
from branchify.workflows.evaluate.evaluate import as_it_was_divided


@dataclass(frozen=True)
class ValidationData:
    dataset: LabelledData
    split: str
    classes: tuple[str, ...]  # the model's
    images: Images
    preprocessing: Preprocessing

    def absent_classes(self) -> list[str]:
        present = {name_key(name) for sample in self.dataset.splits[self.split] for name in sample.taught()}
        return [name for name in self.classes if name_key(name) not in present]

    def batches(self, size: int = 64, shuffled: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        count, generator = len(self.images), torch.Generator().manual_seed(0)
        order = torch.randperm(count, generator=generator) if shuffled else torch.arange(count)
        indices = order.split(check_count("batch_size", size, MAX_BATCH))
        for pixels, labels in self.images.batches(indices):
            yield self.preprocessing.normalise(pixels), labels


def validation_data(
    model: nn.Module,
    data: str | os.PathLike[str],
    split: str | None = None,
    label_columns: Sequence[str] | None = None,
) -> ValidationData:
    info = ModelInfo.of(model)
    if info.preprocessing is None or info.class_names is None:
        raise BranchifyError(
            "The model has no class names or preprocessing, so neither train nor stack made it. "
            "Use the Python interface, with batches of your own."
        )
    is_one_logit_of_two_classes = (info.num_classes, len(info.class_names)) == (1, 2)
    recorded = info.task.kind if info.task else None
    kind = "multiclass" if is_one_logit_of_two_classes else recorded
    dataset = open_dataset(data, LabelOptions(kind, label_columns), info)
    dataset = as_it_was_divided(dataset, model)
    chosen = _choose_split(dataset, split)
    if chosen == UNSPLIT and split_named(Path(data).stem) == "train":
        warnings.warn(
            f"By its name, {data} is training data. If the model learned from it, what is fitted on it is "
            "far too hopeful. Give images that it has not seen.",
            stacklevel=2,
        )
    dataset.warn_of_copies(chosen)
    if chosen in ("val", UNSPLIT) and info.chosen_on == dataset.fingerprint:
        warnings.warn(
            "These images also chose the model's epoch or stack, so what is fitted on them is a little too "
            "hopeful. Use other images for a strict promise.",
            stacklevel=2,
        )
    images = Images(dataset.splits[chosen], info.class_names, info.preprocessing, reused=False)
    return ValidationData(dataset, chosen, info.class_names, images, info.preprocessing)


def _choose_split(dataset: LabelledData, asked: str | None) -> str:
    found = " and ".join(dataset.splits)
    if asked is None:
        if split := next((split for split in ("val", UNSPLIT) if split in dataset.splits), None):
            return split
        raise BranchifyError(
            f"The data has {found}, and no val split. Give a folder of images that the model was not "
            "trained on. The test folder will do, but its scores are then no longer a test."
        )
    if (split := split_named(asked)) is None or split not in dataset.splits:
        raise BranchifyError(f"The data has no {asked!r} split, only {found}.")
    if split == "train":
        raise BranchifyError("A model is too sure of its training images to set thresholds on. Use val.")
    return split
