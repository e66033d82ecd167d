"""`branchify.train`: from a model and labelled images to a trained ensemble."""

import os
from collections.abc import Sequence
from typing import Literal

from torch import nn

from branchify._utils.checks import check_count, check_path
from branchify.core.task import TaskKind
from branchify.data.options import LabelOptions
from branchify.loop import MAX_EPOCHS
from branchify.rewrite.options import check_options
from branchify.workflows.preprocessing import StatedPreprocessing
from branchify.workflows.train.options import Branching, SnapshotOptions, StartOptions, TrainingOptions
from branchify.workflows.train.result import TrainingResult
from branchify.workflows.train.steps.processes import make_fabric

_MOST_WORKERS = 1024


def train(
    model: str | os.PathLike[str] | nn.Module | None,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    pretrained: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    ema: bool | None = None,
    key: str | None = None,
    class_order: Literal["torchvision", "timm"] | None = None,
    unseen: bool = False,
    task: TaskKind | None = None,
    label_columns: Sequence[str] | None = None,
    images: str | None = None,
    masks: str | None = None,
    ignore_index: int | None = None,
    input_size: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    crop_pct: float | None = None,
    crop_mode: str | None = None,
    interpolation: str | None = None,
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
    workers: int | None = None,
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto",
) -> TrainingResult:
    """Branch a model and train it with self-distillation. Needs the `train` extra.

    Args:
        model: A MODEL argument as on the command line, a run's folder, or a module, which is left untouched.
            Trained weights are kept, and an ensemble keeps its branches. None takes it from `checkpoint`.
        data: A tree with a folder for each class, a CSV file, a folder of images and masks, or "cifar10",
            "cifar100" or "fashion-mnist". `task` to `ignore_index` say how to read its labels.
        out: The run's folder. An earlier run there needs `resume` or `overwrite`.
        pretrained: Load the library's weights. For a module or a file, say that its own are trained.
        checkpoint: Start from these weights: any file that `stacking` reads, a saved model or a run. `ema`
            and `key` choose among the weights in it. `input_size` to `interpolation` say how its images were
            prepared, and `class_order` which library numbered its classes.
        unseen: Say that trained weights which keep no record of their images have seen none of these.
        recipe: The preset that `epochs` to `balance` change. By default one is chosen for the model and the
            data, and fitted to the length of the run.
        balance: Weigh rare classes more in the loss, or draw them more often.
        teacher: A model to distil from instead of the branches' mean.
        compare: Also train the plain model with the same recipe, say which to use, and write a report.
        snapshots: Train in so many cycles of `stacking.cyclic`, and keep a snapshot of each in `out`.
            `snapshot_mid`, `snapshot_offset` and `snapshot_window` are the options of `stacking.Collector`.
        patience: Stop after so many epochs without a better validation score, and return the best epoch.
        workers: How many decode images beside each process. By default the files and the cores decide.

    `n`, `groups`, `split`, `init` and `head` are those of `transform`. docs/reference/train.md has the rest.
    """
    changes = {
        "epochs": epochs,
        "batch_size": batch_size,
        "lr": lr,
        "warmup": warmup,
        "trunk_lr_factor": trunk_lr_factor,
        "weight_decay": weight_decay,
        "alpha": alpha,
        "alpha_ramp": alpha_ramp,
        "temperature": temperature,
        "label_smoothing": label_smoothing,
        "mix": mix,
        "flip": flip,
        "balance": balance,
    }
    weights = None if checkpoint is None else check_path(checkpoint)
    shape = check_options(n, groups, split)
    fabric = make_fabric(devices, nodes, precision)
    options = TrainingOptions(
        start=StartOptions(model, pretrained, weights, ema, key, class_order, bool(unseen)),
        data=data,
        labels=LabelOptions(task, label_columns, images, masks, ignore_index),
        preprocessing=StatedPreprocessing(input_size, mean, std, crop_pct, crop_mode, interpolation),
        branching=Branching(None if n is None and groups is None else shape.groups, split, init, head),
        recipe=recipe,
        recipe_changes={name: value for name, value in changes.items() if value is not None},
        teacher=teacher,
        compare=compare,
        snapshots=SnapshotOptions(snapshots, snapshot_mid, snapshot_offset, snapshot_window),
        seed=check_count("seed", seed, 2**64 - 1, least=0),
        validate_every=check_count("validate_every", validate_every, MAX_EPOCHS),
        patience=None if patience is None else check_count("patience", patience, MAX_EPOCHS),
        out=check_path(out),
        resume=resume,
        overwrite=overwrite,
        processes=devices * nodes,
        workers=None if workers is None else check_count("workers", workers, _MOST_WORKERS, least=0),
    )
    from branchify.workflows.train.run import run  # needs Lightning, which make_fabric has asked for

    return run(options, fabric)
