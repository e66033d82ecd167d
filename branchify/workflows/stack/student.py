"""`branchify stack --distil`: the images that the student learns from, and the student."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from branchify import stacking
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.data.augment import Augment
from branchify.data.images import Images
from branchify.data.samples import Sample
from branchify.data.sources import Sources
from branchify.errors import BranchifyError
from branchify.nn.ensemble import Ensemble
from branchify.rewrite.options import check_options
from branchify.rewrite.transform import transform
from branchify.workflows.train.recipe import PRESETS
from branchify.workflows.train.setup.networks import last_stage

_NO_CLASS = "unlabelled"
_FITTED_BATCHES = 16


@dataclass(frozen=True)
class Unlabelled:
    """Shuffled batches of inputs, with new shifts and flips on each pass."""

    images: Images
    preprocessing: Preprocessing
    batch_size: int

    def __len__(self) -> int:
        return ceil(len(self.images) / self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        augment = Augment(PRESETS["cifar"], self.preprocessing, classes=1)
        order = torch.randperm(len(self.images)).split(self.batch_size)
        return (augment(*batch)[0] for batch in self.images.batches(order))


def images_to_distil_on(training: Sequence[Sample], folder: Path | None) -> list[Sample]:
    further = [] if folder is None else [(source.name, source.image) for source in Sources([folder])]
    named = [(sample.name, sample.image) for sample in training] + further
    if not named:
        raise BranchifyError(
            "--distil needs images to learn from. Give --data with a train split, or any folder of images "
            "with --unlabelled."
        )
    return [Sample(name, _NO_CLASS, image) for name, image in named]  # type: ignore[arg-type]


def check_branches(model: nn.Module, branches: int | None) -> None:
    if branches is not None and isinstance(model, Ensemble):
        raise BranchifyError("The checkpoints are branched already, and keep their branches. Leave out --n.")
    check_options(branches)


def distilled(
    models: list[nn.Module],
    files: Sequence[Path],
    samples: list[Sample],
    batch_size: int,
    epochs: int,
    branches: int | None,
    **teaching: Any,
) -> nn.Module:
    """`teaching` are keywords of `stacking.distil`. A branched student is fitted to the plain start."""
    preprocessing = ModelInfo.of(models[0]).preprocessing
    assert preprocessing is not None
    images = Images(samples, [_NO_CLASS], preprocessing.uncropped(), reused=True)
    loader, student = Unlabelled(images, preprocessing, batch_size), None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if branches is not None:
            start, size = stacking.distil(models, files, loader, 0, **teaching), preprocessing.input_size
            split = last_stage(start, check_options(branches).groups, size)
            data = islice(loader, _FITTED_BATCHES)
            student = transform(start, branches, split=split, input_size=size, init="fit", data=data, seed=0)
        return stacking.distil(models, files, loader, epochs, student=student, **teaching)
