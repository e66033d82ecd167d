"""Samples' labels as the tensors that a model with given outputs learns from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from branchify.core.preprocessing import Preprocessing
from branchify.data.folders import name_key
from branchify.data.masks import UNLABELLED, read_mask
from branchify.data.pixels.resizing import make_resize
from branchify.data.samples import Mask, Sample
from branchify.errors import BranchifyError, did_you_mean


class _Outputs:
    """Finds a name among the model's outputs, whatever its letter case."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self._indices = {name_key(name): index for index, name in enumerate(classes)}

    def index(self, name: str, where: object) -> int:
        if (index := self._indices.get(name_key(name))) is None:
            raise BranchifyError(
                f"The model does not know the class {name!r} of {where}.{did_you_mean(name, self.classes)} "
                "Rename that class, or remove its images."
            )
        return index


def targets_of(samples: Sequence[Sample], classes: Sequence[str]) -> Tensor:
    """Class indices (N,), or tags or numbers (N, classes)."""
    outputs = _Outputs(classes)
    if all(sample.tags is None and sample.numbers is None for sample in samples):
        return torch.tensor([outputs.index(sample.class_name, sample.name) for sample in samples])
    targets = np.zeros((len(samples), len(classes)), np.float32)
    for row, sample in zip(targets, samples, strict=True):
        if sample.numbers is not None and len(sample.numbers) != len(classes):
            raise BranchifyError(
                f"The model predicts {', '.join(classes)}, and the data has {', '.join(sample.numbers)}. "
                "Give a column for each."
            )
        for name, value in (sample.numbers or dict.fromkeys(sample.tags or (), 1)).items():
            row[outputs.index(name, sample.name)] = value
    return torch.from_numpy(targets)


class MaskTargets:
    """Reads masks as class indices, scaled and cropped as their images are."""

    def __init__(self, example: Mask, classes: Sequence[str], preprocessing: Preprocessing) -> None:
        self.is_one_tag = len(classes) == 1
        outputs = _Outputs(classes)
        self._indices = np.full(256, UNLABELLED, np.uint8)
        for value, name in example.legend.items():
            if self.is_one_tag and value == 0:
                self._indices[value] = 0
            else:
                self._indices[value] = outputs.index(name, "the masks") + self.is_one_tag
        # A border takes the colour of the mean, which so becomes UNLABELLED.
        size = (1, *preprocessing.input_size[1:])
        self._resize = make_resize(
            replace(preprocessing, input_size=size, mean=(1.0,), std=(1.0,), interpolation="nearest")
        )

    def read(self, mask: Mask) -> Tensor:
        """(1, H, W) bytes."""
        return self._resize(Image.fromarray(self._indices[read_mask(mask.path)]))

    def for_the_loss(self, masks: Tensor) -> Tensor:
        return masks.float() if self.is_one_tag else masks[:, 0].long()
