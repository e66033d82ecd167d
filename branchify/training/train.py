"""`branchify.train`: from a model and a folder of images to a trained ensemble."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from branchify.deploy.files import load, save, to_bytes
from branchify.ensemble import Ensemble
from branchify.errors import BranchifyError, missing_extra
from branchify.introspect import private_copy, unwrap
from branchify.limits import check_choice, check_count, check_path
from branchify.models.spec import build_for_training
from branchify.rewrite.options import Options, check_options
from branchify.rewrite.transform import transform
from branchify.training.comparison import TrainingResult
from branchify.training.datasets import Dataset, open_dataset
from branchify.training.images import Images
from branchify.training.prepare import SMALL_SIDE, choose_input_size, choose_preprocessing, labelled_copy
from branchify.training.recipe import MAX_EPOCHS, make_recipe
from branchify.training.run_folder import PLAIN, RunFolder
from branchify.training.scoring import Evaluation

if TYPE_CHECKING:
    from lightning.fabric import Fabric

PRECISIONS = ("auto", "32-true", "bf16-mixed", "16-mixed")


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

    `input_size`, `n`, `groups`, `split` and `init` are those of `transform`. docs/training.md has the rest.
    """
    changes = {
        "epochs": epochs,
        "batch_size": batch_size,
        "lr": lr,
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
    folder = RunFolder(check_path(out))
    fabric = _launch(devices, nodes, precision)
    _on_first_process(fabric, partial(folder.check_usable, resume, overwrite))
    from branchify.training.loop import Task, Trainer

    with fabric.rank_zero_first(local=True), torch.random.fork_rng(devices=[]):
        dataset = open_dataset(data).for_training()
        torch.manual_seed(seed)
        source = _source(model, dataset, options, pretrained)
    size = options.input_size or choose_input_size(source, dataset, pretrained)
    preset = recipe or ("finetune" if pretrained else "cifar" if max(size[1:]) <= SMALL_SIDE else "imagenet")
    chosen = make_recipe(preset, **changes)
    preprocessing = choose_preprocessing(source, dataset, size, pretrained, chosen.crop)
    _check_data(dataset, chosen.batch_size, fabric.world_size)

    branch = partial(transform, source, split=split, input_size=size, seed=seed)
    # One plain branch is the source with every benefit that the ensemble has, such as rescaled weights.
    jobs = [_Job("ensemble", folder, options.groups, init)]
    jobs += (
        [_Job("plain", RunFolder(folder.path / PLAIN), (1,), "inherit" if pretrained else init)]
        if compare
        else []
    )
    models = [labelled_copy(branch(groups=job.groups, init=job.init), dataset, preprocessing) for job in jobs]
    _check_model(models[0], dataset)

    held_out = "val" if "val" in dataset.splits else "test"
    task = Task(
        Images(dataset.splits["train"], dataset.classes, preprocessing.uncropped(), reused=True),
        Images(dataset.splits[held_out], dataset.classes, preprocessing, reused=True),
        len(dataset.classes),
        preprocessing,
        chosen,
        seed,
        validate_every,
        None if teacher is None else private_copy(unwrap(teacher), fabric.device).eval(),
    )
    settings = {
        "model": model if isinstance(model, str) else type(source).__name__,
        "pretrained": pretrained,
        "data_fingerprint": dataset.fingerprint(),
        "input_size": size,
        "split": split,
        "teacher": teacher is not None,
        "seed": seed,
        "processes": fabric.world_size,
        **asdict(chosen),
    }
    names, evaluations = tuple(sample.name for sample in dataset.splits[held_out]), []
    for index, job in enumerate(jobs):
        _on_first_process(
            fabric, partial(job.folder.start, settings | {"groups": job.groups, "init": job.init}, resume)
        )
        if job.folder.checkpoint_file.exists():
            models[index] = load(job.folder.checkpoint_file, source)
        network = models[index]
        with torch.random.fork_rng(devices=[]):
            members = Trainer(fabric, network, task, job.folder).fit(job.title)
        network.to("cpu", memory_format=torch.contiguous_format).eval().zero_grad()  # type: ignore[call-overload]
        _on_first_process(fabric, partial(save, network, job.folder.model_file))
        evaluations.append(Evaluation(held_out, dataset.classes, names, task.val.labels, members))
    return TrainingResult(
        models[0], evaluations[0], evaluations[1] if compare else None, fabric.is_global_zero
    )


@dataclass(frozen=True)
class _Job:
    title: str
    folder: RunFolder
    groups: tuple[int, ...]
    init: Literal["fresh", "inherit"]


def _launch(devices: int, nodes: int, precision: str) -> "Fabric":
    try:
        from lightning.fabric import Fabric
    except ImportError as error:
        raise missing_extra("Training", "train") from error
    on_gpu = torch.cuda.is_available()
    check_count("devices", devices, torch.cuda.device_count() if on_gpu else 64)
    check_count("nodes", nodes, 1024)
    if check_choice("precision", precision, PRECISIONS) == "auto":
        half = (
            "bf16-mixed" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
        )
        precision = half if on_gpu else "32-true"
    fabric = Fabric(
        accelerator="cuda" if on_gpu else "cpu",
        strategy="ddp" if devices * nodes > 1 else "auto",
        devices=devices,
        num_nodes=nodes,
        precision=precision,  # type: ignore[arg-type]
    )
    fabric.launch()
    return fabric


def _on_first_process(fabric: "Fabric", action: Callable[[], Any]) -> None:
    """The others wait for it, and raise what it raises."""
    message = None
    if fabric.is_global_zero:
        try:
            action()
        except BranchifyError as error:
            message = str(error)
    if message := fabric.broadcast(message):
        raise BranchifyError(message)


def _source(model: str | nn.Module, dataset: Dataset, options: Options, pretrained: bool) -> nn.Module:
    if not isinstance(model, str):
        return unwrap(model)
    channels = options.input_size[0] if options.input_size else None
    return build_for_training(model, len(dataset.classes), channels, pretrained)


def _check_data(dataset: Dataset, batch_size: int, processes: int) -> None:
    samples = dataset.splits["train"]
    if min(batch_size, len(samples)) < 2 * processes:
        raise BranchifyError(
            f"Each of the {processes} processes needs two images a batch. Use a larger batch."
        )
    if untaught := sorted(set(dataset.classes) - {sample.class_name for sample in samples}):
        warnings.warn(
            f"No training images for {', '.join(untaught)}: the model cannot learn them.", stacklevel=3
        )


def _check_model(model: nn.Module, dataset: Dataset) -> None:
    if isinstance(model, Ensemble) and model.num_classes != len(dataset.classes):
        raise BranchifyError(
            f"The model has {model.num_classes} outputs, and the data {len(dataset.classes)} classes. "
            f"Build it with num_classes={len(dataset.classes)}."
        )
    to_bytes(model)  # a model that cannot be saved is refused now, not after training
