"""The arguments of `train`, checked, as one object."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch import nn

from branchify._utils.checks import InputSize, check_choice, check_count, check_image_size, check_path
from branchify.core.task import TaskKind
from branchify.errors import BranchifyError
from branchify.rewrite.options import HEADS, INITS, check_options
from branchify.workflows.class_order import CLASS_ORDERS
from branchify.workflows.train.recipe import MAX_EPOCHS, RECIPE_FIELDS, make_recipe


@dataclass(frozen=True)
class TrainingOptions:
    """Each field is the keyword of that name. None is left to the data, the model or the recipe."""

    # Where the run starts.
    model: str | os.PathLike[str] | nn.Module
    pretrained: bool
    checkpoint: Path | None
    ema: bool | None
    key: str | None
    class_order: str | None
    # The images and their labels.
    data: str | os.PathLike[str]
    task: TaskKind | None
    label_columns: Sequence[str] | None
    input_size: InputSize | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    crop_pct: float | None
    # The branches. `n` is the length of `groups`.
    groups: tuple[int, ...] | None
    split: str | None
    init: str | None
    head: str | None
    # The training.
    recipe: str | None
    recipe_changes: dict[str, Any]  # the keywords that are fields of `Recipe`, where they were given
    teacher: nn.Module | None
    compare: bool
    snapshots: int
    snapshot_mid: bool
    snapshot_offset: int
    snapshot_window: int
    seed: int
    validate_every: int
    patience: int | None
    # The folder and the machines.
    out: Path
    resume: bool
    overwrite: bool
    devices: int
    nodes: int
    precision: str

    @property
    def processes(self) -> int:
        return self.devices * self.nodes

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "TrainingOptions":
        """Needs no data or model, so that a wrong keyword is refused before the slow steps."""
        changes = {name: given[name] for name in RECIPE_FIELDS if given.get(name) is not None}
        make_recipe("cifar" if given["recipe"] is None else given["recipe"], **changes)
        shape = check_options(given["n"], given["groups"], given["split"], head=given["head"] or HEADS[0])
        checkpoint, size, patience = given["checkpoint"], given["input_size"], given["patience"]
        if checkpoint is None and (given["ema"] is not None or given["key"] is not None):
            raise BranchifyError(
                "--ema and --key choose among the weights of a file. Give it with --checkpoint."
            )
        if given["class_order"] is not None:
            check_choice("class_order", given["class_order"], CLASS_ORDERS)
            if checkpoint is None:
                raise BranchifyError("--class-order describes a file's outputs. Give it with --checkpoint.")
        if patience is not None and given["snapshots"]:
            raise BranchifyError(
                "Snapshots need every cycle to end. Choose one of --patience and --snapshots."
            )
        converted = {
            "recipe_changes": changes,
            "groups": None if given["n"] is None and given["groups"] is None else shape.groups,
            "init": None if given["init"] is None else check_choice("init", given["init"], INITS),
            "input_size": None if size is None else check_image_size(size),
            "checkpoint": None if checkpoint is None else check_path(checkpoint),
            "out": check_path(given["out"]),
            "seed": check_count("seed", given["seed"], 2**64 - 1, least=0),
            "validate_every": check_count("validate_every", given["validate_every"], MAX_EPOCHS),
            "patience": None if patience is None else check_count("patience", patience, MAX_EPOCHS),
        }
        keywords = {**given, **converted}
        return cls(**{field.name: keywords[field.name] for field in fields(cls)})
