"""`branchify.train`: from a model and a folder of images to a trained ensemble."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Literal, cast

import torch
from torch import nn

from branchify._utils.checks import check_count, check_path
from branchify._utils.introspect import unwrap
from branchify.data.datasets import locate, open_dataset
from branchify.data.images import Images
from branchify.errors import BranchifyError
from branchify.evaluation.scoring import Evaluation
from branchify.nn.ensemble import Ensemble
from branchify.rewrite.options import check_options
from branchify.rewrite.transform import transform
from branchify.serialization.files import load, save
from branchify.training.prepare import (
    SMALL_SIDE,
    checked_teacher,
    choose_input_size,
    choose_preprocessing,
    labelled_copy,
    last_stage,
    make_source,
    shapes_fingerprint,
)
from branchify.training.processes import make_fabric, on_first_process, own_random_state
from branchify.training.progress import announce
from branchify.training.recipe import MAX_EPOCHS, PRESETS, make_recipe
from branchify.training.result import TrainingResult
from branchify.training.run_folder import PLAIN, RunFolder
from branchify.training.snapshots import plan_cycles


def train(
    model: str | nn.Module,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    pretrained: bool = False,
    input_size: Sequence[int] | None = None,
    n: int | None = None,
    groups: Sequence[int] | None = None,
    split: str | None = None,
    init: Literal["fresh", "inherit"] | None = None,
    recipe: Literal["cifar", "imagenet", "finetune"] | None = None,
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
    teacher: nn.Module | None = None,
    compare: bool = False,
    snapshots: int = 0,
    snapshot_mid: bool = False,
    snapshot_offset: int = 0,
    snapshot_window: int = 0,
    seed: int = 0,
    validate_every: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    devices: int = 1,
    nodes: int = 1,
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto",
) -> TrainingResult:
    """Branch a model and train it with self-distillation. Needs the `train` extra.

    Args:
        model: A MODEL argument as on the command line, or a module with the data's number of classes, which
            is left untouched.
        data: A tree with a folder for each class, or "cifar10", "cifar100" or "fashion-mnist".
        out: The run's folder. An earlier run there needs `resume` or `overwrite`.
        pretrained: Load the library's weights. For a module or a file, say that its own are trained.
        recipe: The preset that `epochs` to `flip` change. By default "finetune" if `pretrained`, else "cifar"
            for small images and "imagenet" for large ones.
        teacher: A model to distil from instead of the branches' mean. It sees the same inputs.
        compare: Also train the plain model with the same recipe.
        snapshots: Train in so many cycles of `stacking.cyclic`, and keep a snapshot of each in `out`.
            `snapshot_mid`, `snapshot_offset` and `snapshot_window` are the options of `stacking.Collector`.

    `input_size`, `n`, `groups`, `split` and `init` are those of `transform`, but inherited branches start
    at the last stage. docs/training.md has the rest.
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
    }
    make_recipe("cifar" if recipe is None else recipe, **changes)
    init = ("inherit" if pretrained else "fresh") if init is None else init
    options = check_options(n, groups, split, input_size=input_size, init=init, seed=seed)
    check_count("validate_every", validate_every, MAX_EPOCHS)
    folder, fabric = RunFolder(check_path(out)), make_fabric(devices, nodes, precision)
    folder.check_usable(resume, overwrite)
    from branchify.training.loop import Course, Trainer

    dataset = open_dataset(data).for_training()
    source = make_source(model, dataset, options.input_size, pretrained, seed)
    size = options.input_size or choose_input_size(source, dataset, pretrained)
    preset = recipe or ("finetune" if pretrained else "cifar" if max(size[1:]) <= SMALL_SIDE else "imagenet")
    if alpha is None and not PRESETS[preset].alpha and (teacher is not None or alpha_ramp or temperature):
        changes["alpha"] = 1  # without distillation, those options would do nothing
    chosen = make_recipe(preset, **changes)
    if split is None and init == "inherit":
        split = last_stage(source, options.groups, size)
    preprocessing = choose_preprocessing(source, dataset, size, pretrained, chosen.crop)
    if min(chosen.batch_size, len(dataset.splits["train"])) < 2 * devices * nodes:
        raise BranchifyError("Each process needs two images a batch. Use a larger batch or fewer devices.")
    steps = chosen.epochs * chosen.batches(len(dataset.splits["train"]))[1]
    cycles = plan_cycles(snapshots, steps, snapshot_mid, snapshot_offset, snapshot_window)

    def job(title: str, path: Path, groups: tuple[int, ...], init: Literal["fresh", "inherit"]) -> _Job:
        network = transform(source, groups=groups, split=split, input_size=size, init=init, seed=seed)
        return _Job(title, RunFolder(path), init, labelled_copy(network, dataset, preprocessing))

    jobs = [job("ensemble", folder.path, options.groups, init)]
    if compare:
        # One plain branch is the source with every benefit that the ensemble has, such as rescaled weights.
        jobs.append(job("plain", folder.path / PLAIN, (1,), "inherit" if pretrained else init))
    course = Course(
        Images(dataset.splits["train"], dataset.classes, preprocessing.uncropped(), reused=True),
        Images(dataset.splits[dataset.held_out], dataset.classes, preprocessing, reused=True),
        len(dataset.classes),
        preprocessing,
        chosen,
        seed,
        validate_every,
        None if teacher is None else checked_teacher(teacher, dataset, size),
        cycles,
    )
    settings = {
        "model": model if isinstance(model, str) else type(source).__name__,
        "architecture": shapes_fingerprint(source),
        "pretrained": pretrained,
        "data_fingerprint": dataset.fingerprint,
        "input_size": size,
        "split": split,
        "teacher": None if teacher is None else shapes_fingerprint(unwrap(teacher)),
        "seed": seed,
        "snapshots": cycles and {"count": snapshots, **asdict(cycles)},
        "processes": devices * nodes,
        "precision": fabric.strategy.precision.precision,
        **asdict(chosen),
    }

    fabric.launch()
    on_first_process(fabric, partial(announce, dataset, size, preset))
    names, evaluations = tuple(sample.name for sample in dataset.splits[dataset.held_out]), []
    for current in jobs:
        own_settings = settings | {"groups": current.network.plan.groups, "init": current.init}
        on_first_process(fabric, partial(current.folder.start, own_settings, locate(data), resume))
        if current.folder.checkpoint_file.exists():
            current.network = cast(Ensemble, load(current.folder.checkpoint_file, source))
        with own_random_state(fabric.device):
            members = Trainer(fabric, current.network, course, current.folder).fit(current.title)
        current.network.to("cpu", memory_format=torch.contiguous_format).eval().zero_grad()  # type: ignore[call-overload]
        on_first_process(fabric, partial(save, current.network, current.folder.model_file))
        evaluations.append(Evaluation(dataset.held_out, dataset.classes, names, course.val.labels, members))
    return TrainingResult(
        jobs[0].network, evaluations[0], evaluations[1] if compare else None, fabric.is_global_zero
    )


@dataclass
class _Job:
    title: str
    folder: RunFolder
    init: str
    network: Ensemble
