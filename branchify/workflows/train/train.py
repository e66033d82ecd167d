"""`branchify.train`: from a model and labelled images to a trained ensemble."""

import os
from collections.abc import Sequence
from typing import Literal

from torch import nn

from branchify.core.task import TaskKind
from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.processes import make_fabric
from branchify.workflows.train.result import TrainingResult


def train(
    model: str | os.PathLike[str] | nn.Module,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    pretrained: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    ema: bool | None = None,
    key: str | None = None,
    class_order: Literal["torchvision", "timm"] | None = None,
    task: TaskKind | None = None,
    label_columns: Sequence[str] | None = None,
    input_size: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    crop_pct: float | None = None,
    n: int | None = None,
    groups: Sequence[int] | None = None,
    split: str | None = None,
    init: Literal["fresh", "inherit", "fit"] | None = None,
    head: Literal["mean", "linear", "attention"] | None = None,
    recipe: Literal["cifar", "imagenet", "finetune", "strong", "adamw"] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    warmup: float | None = None,
    trunk_lr_factor: float | None = None,
    weight_decay: float | None = None,
    alpha: float | None = None,
    alpha_ramp: float | None = None,
    temperature: float | None = None,
    label_smoothing: float | None = None,
    mix: Literal["none", "cutmix", "mixup", "both"] | None = None,
    flip: bool = True,
    balance: Literal["none", "weights", "sampling"] | None = None,
    teacher: nn.Module | None = None,
    compare: bool = False,
    snapshots: int = 0,
    snapshot_mid: bool = False,
    snapshot_offset: int = 0,
    snapshot_window: int = 0,
    seed: int = 0,
    validate_every: int = 1,
    patience: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    devices: int = 1,
    nodes: int = 1,
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto",
) -> TrainingResult:
    """Branch a model and train it with self-distillation. Needs the `train` extra.

    Args:
        model: A MODEL argument as on the command line, a run's folder, or a module with the data's number of
            classes, which is left untouched. An ensemble keeps its branches.
        data: A tree with a folder for each class, a CSV file, a folder of images and masks, or "cifar10",
            "cifar100" or "fashion-mnist". `task` and `label_columns` say how to read a CSV's labels.
        out: The run's folder. An earlier run there needs `resume` or `overwrite`.
        pretrained: Load the library's weights. For a module or a file, say that its own are trained.
        checkpoint: Start from these weights: any file that `stacking` reads, a saved model or a run. `ema`
            and `key` choose among the weights in it. `mean`, `std` and `crop_pct` say how its images were
            prepared, and `class_order` which library numbered its classes.
        recipe: The preset that `epochs` to `balance` change. By default one is chosen for the model and the
            data, and fitted to the length of the run.
        balance: Weigh rare classes more in the loss, or draw them more often.
        teacher: A model to distil from instead of the branches' mean. It sees the same inputs.
        compare: Also train the plain model with the same recipe.
        snapshots: Train in so many cycles of `stacking.cyclic`, and keep a snapshot of each in `out`.
            `snapshot_mid`, `snapshot_offset` and `snapshot_window` are the options of `stacking.Collector`.
        patience: Stop after so many epochs without a better validation score, and return the best epoch.

    `input_size`, `n`, `groups`, `split`, `init` and `head` are those of `transform`, but a trained model is
    branched at its last stage. docs/training.md has the rest.
    """
    options = TrainingOptions.checked(locals())
    fabric = make_fabric(devices, nodes, precision)
    from branchify.workflows.train.run import run  # needs Lightning, which make_fabric has asked for

    return run(options, fabric)
