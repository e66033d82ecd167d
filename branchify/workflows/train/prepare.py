"""Everything that is decided before the first step. No file is written, so bad input leaves no run."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from branchify._utils.checks import InputSize
from branchify.core.info import ModelInfo
from branchify.data.augment import check_mix
from branchify.data.datasets import LabelledData
from branchify.data.images import Images
from branchify.errors import BranchifyError
from branchify.files.saving import load
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import AttentionHead, LinearHead
from branchify.nn.loss import SelfDistillationLoss
from branchify.rewrite.options import check_options
from branchify.workflows.preprocessing import StatedPreprocessing, choose_input_size, choose_preprocessing
from branchify.workflows.train.balance import check_balance, class_weights, count_classes
from branchify.workflows.train.course import (
    Course,
    checked_teacher,
    choose_recipe,
    open_training_data,
    output_shape,
    task_for,
)
from branchify.workflows.train.networks import Branching, last_stage, with_classes_of
from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.run_folder import RunFolder
from branchify.workflows.train.snapshots import plan_cycles
from branchify.workflows.train.source import Source, open_source
from branchify.workflows.train.units import Units, can_hold_units

StoredOptions = Mapping[str, Any]
_FEWEST_TO_FIT = 100  # images
_RECORDED_AS_GIVEN = ("label_columns", "mean", "std", "crop_pct", "ema", "key", "class_order")


@dataclass(frozen=True)
class Prepared:
    source: Source
    course: Course
    branching: Branching
    settings: StoredOptions  # what run.json records, and a resumed run must share


def prepare(options: TrainingOptions, folder: RunFolder) -> Prepared:
    """A resumed run takes each default from its own record, since today's may differ."""
    earlier = folder.read_settings() if options.resume and folder.settings_file.exists() else None
    dataset = open_training_data(options, earlier)
    source = open_source(options, dataset)
    if source.file and source.file.resolve().is_relative_to(folder.path.resolve()):
        raise BranchifyError(
            f"The run would replace {source.file}, which it starts from. Choose another --out."
        )
    size = options.input_size or tuple((earlier or {}).get("input_size", ()))
    size = size or choose_input_size(source.model, StatedPreprocessing(), dataset, source.is_trained)
    if size[0] not in (1, 3):
        raise BranchifyError(f"Images are read with 1 or 3 channels, and the input size has {size[0]}.")
    source = with_classes_of(dataset, source, size, options.seed)
    course = _plan_course(options, dataset, source, size, folder, earlier)
    branching = _choose_branching(options, source, course, earlier)
    if branching.head != "mean" and course.task.kind == "regression":
        raise BranchifyError(
            "A learned head weighs the branches by their logits. For numbers, leave out --head."
        )
    return Prepared(source, course, branching, _settings(options, source, course))


def _plan_course(
    options: TrainingOptions,
    dataset: LabelledData,
    source: Source,
    size: InputSize,
    folder: RunFolder,
    earlier: StoredOptions | None,
) -> Course:
    samples, classes = dataset.splits["train"], dataset.classes
    task = task_for(source.model, dataset, size)
    preset, recipe = choose_recipe(options, dataset, size, source.is_trained, earlier)
    if min(recipe.batch_size, len(samples)) < 2 * options.processes:
        raise BranchifyError("Each process needs two images a batch. Use a larger batch or fewer devices.")
    if options.snapshots and task.kind == "regression":
        raise BranchifyError("Snapshots are not taken of a model that learns numbers. Leave out --snapshots.")
    positions = options.snapshot_mid, options.snapshot_offset, options.snapshot_window
    cycles = plan_cycles(options.snapshots, recipe.steps(len(samples)), *positions)
    teacher = (
        None if options.teacher is None else checked_teacher(options.teacher, source.model, dataset, size)
    )

    preprocessing = None
    if earlier is not None and folder.checkpoint_file.exists():
        preprocessing = ModelInfo.of(load(folder.checkpoint_file, source.own_layers)).preprocessing
    stated = StatedPreprocessing(size, options.mean, options.std, options.crop_pct)
    preprocessing = preprocessing or choose_preprocessing(
        source.model, stated, dataset, size, source.is_trained
    )
    # Each of these refuses what does not suit the task.
    check_balance(recipe.balance, dataset.task, dataset.has_masks)
    check_mix(recipe.mix, dataset.task)
    SelfDistillationLoss(task=task, label_smoothing=recipe.label_smoothing)

    train = Images(samples, classes, preprocessing.uncropped(), reused=True)
    val = Images(dataset.splits[dataset.held_out], classes, preprocessing, reused=True)
    weights = units = None
    if recipe.balance == "weights":
        outputs, *_ = output_shape(source.model, size)
        counts = count_classes(train, dataset.task, len(classes), dataset.has_masks)
        weights = class_weights(*counts, task)[-outputs:]
    if task.kind == "regression" and can_hold_units(source.model, size):
        units = Units.of(train.labels)
    return Course(dataset, train, val, preprocessing, task, preset, recipe, cycles, teacher, weights, units)


def _choose_branching(
    options: TrainingOptions, source: Source, course: Course, earlier: StoredOptions | None
) -> Branching:
    if isinstance(source.model, Ensemble):
        return _branching_of(source.model, options)
    groups, head = options.groups or check_options().groups, options.head or "mean"
    if earlier is not None:
        return Branching(
            groups, options.split or earlier.get("split"), options.init or earlier.get("init"), head
        )
    only_scores = len(groups) == 1 and not course.recipe.epochs
    can_fit = not only_scores and len(course.train) >= _FEWEST_TO_FIT
    init = options.init or ("fresh" if not source.is_trained else "fit" if can_fit else "inherit")
    branching = Branching(groups, options.split, init, head)
    if options.split is None and init != "fresh" and not course.dataset.has_masks:
        return replace(branching, split=last_stage(source.model, groups, course.preprocessing.input_size))
    return branching


def _branching_of(ensemble: Ensemble, options: TrainingOptions) -> Branching:
    head = {LinearHead: "linear", AttentionHead: "attention"}.get(type(ensemble.head), "mean")
    branching = Branching(ensemble.plan.groups, ensemble.plan.split, None, head)
    for name, own in asdict(branching).items():
        if getattr(options, name) not in (None, own):
            flag = "--n and --groups" if name == "groups" else f"--{name}"
            raise BranchifyError(
                f"The model is an ensemble already, and keeps its branches. Leave out {flag}."
            )
    if options.compare:
        raise BranchifyError(
            "The model is an ensemble, so there is no plain model to train. Leave out --compare."
        )
    return branching


def _settings(options: TrainingOptions, source: Source, course: Course) -> StoredOptions:
    checkpoint = source.file if options.checkpoint else None
    return {
        "model": options.model if isinstance(options.model, str) else type(source.model).__name__,
        "architecture": _shapes_fingerprint(source.model),
        "pretrained": options.pretrained,
        "checkpoint": checkpoint and _content_fingerprint(checkpoint),
        "data_fingerprint": course.dataset.fingerprint,
        "task": course.dataset.task.kind,
        "input_size": course.preprocessing.input_size,
        "teacher": course.teacher and _shapes_fingerprint(course.teacher.model),
        "snapshots": course.cycles and {"count": options.snapshots, **asdict(course.cycles)},
        "processes": options.processes,
        **{name: getattr(options, name) for name in _RECORDED_AS_GIVEN},
        "seed": options.seed,
        "patience": options.patience,
        "recipe": course.preset,
        **asdict(course.recipe),
    }


def _shapes_fingerprint(model: nn.Module) -> str:
    shapes = [tuple(parameter.shape) for parameter in model.parameters()]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


def _content_fingerprint(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]
