"""The arguments of `train`, in groups. A wrong one is refused here, before the slow steps."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from branchify._utils.checks import check_choice
from branchify.data.options import LabelOptions
from branchify.errors import BranchifyError
from branchify.rewrite.options import HEADS, INITS
from branchify.workflows.class_order import CLASS_ORDERS
from branchify.workflows.preprocessing import StatedPreprocessing
from branchify.workflows.train.recipe import PRESETS


@dataclass(frozen=True)
class StartOptions:
    model: str | os.PathLike[str] | nn.Module | None
    pretrained: bool
    checkpoint: Path | None
    ema: bool | None
    key: str | None
    class_order: str | None
    unseen: bool

    def __post_init__(self) -> None:
        if self.checkpoint is None and self.model is None:
            raise BranchifyError("Give a model, or a run or a saved model as checkpoint=.")
        if self.checkpoint is None and (self.ema is not None or self.key is not None):
            raise BranchifyError("ema= and key= choose among the weights of a file. Give it as checkpoint=.")
        if self.class_order is not None:
            check_choice("class_order", self.class_order, CLASS_ORDERS)


@dataclass(frozen=True)
class Branching:
    """The arguments of `transform` that a run records. `n` is the length of `groups`."""

    groups: tuple[int, ...] | None
    split: str | None
    init: str | None
    head: str | None

    def __post_init__(self) -> None:
        check_choice("init", INITS[0] if self.init is None else self.init, INITS)
        check_choice("head", HEADS[0] if self.head is None else self.head, HEADS)


@dataclass(frozen=True)
class SnapshotOptions:
    count: int
    mid: bool
    offset: int
    window: int


@dataclass(frozen=True)
class TrainingOptions:
    """None is left to the data, the model or the recipe."""

    start: StartOptions
    data: str | os.PathLike[str]
    labels: LabelOptions
    preprocessing: StatedPreprocessing
    branching: Branching
    recipe: str | None
    recipe_changes: Mapping[str, Any]  # the fields of `Recipe` that were given
    teacher: nn.Module | None
    compare: bool
    snapshots: SnapshotOptions
    seed: int
    validate_every: int
    patience: int | None
    out: Path
    resume: bool
    overwrite: bool
    processes: int
    workers: int | None

    def __post_init__(self) -> None:
        preset = check_choice("recipe", "cifar" if self.recipe is None else self.recipe, PRESETS)
        PRESETS[preset].with_changes(self.recipe_changes)
        if self.patience is not None and self.snapshots.count:
            raise BranchifyError("Snapshots need every cycle to end. Choose one of patience= and snapshots=.")
        if self.resume and self.overwrite:
            raise BranchifyError("Choose one of resume=True and overwrite=True.")
