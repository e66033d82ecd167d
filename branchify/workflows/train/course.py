"""What the ensemble and the plain model of a run have in common: the images, the task and the recipe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize
from branchify._utils.introspect import format_size, private_copy, unwrap
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.core.running import answer_to
from branchify.core.task import Task
from branchify.core.task_finding import task_of
from branchify.data.datasets import LabelledData, open_dataset
from branchify.data.images import Images
from branchify.data.options import LabelOptions
from branchify.errors import BranchifyError
from branchify.workflows.preprocessing import SMALL_SIDE
from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.recipe import PRESETS, Recipe, fitted_to_run, recorded_recipe
from branchify.workflows.train.snapshots import Cycles
from branchify.workflows.train.units import Units


@dataclass(frozen=True)
class Teacher:
    model: nn.Module
    task: Task


@dataclass(frozen=True)
class Course:
    dataset: LabelledData
    train: Images  # with the margin left on for random crops
    val: Images
    preprocessing: Preprocessing
    task: Task  # the model's, which may answer for two classes with one logit, or end in a softmax
    preset: str
    recipe: Recipe
    cycles: Cycles | None
    teacher: Teacher | None
    class_weights: Tensor | None
    units: Units | None

    @property
    def may_choose(self) -> bool:
        """Whether the held-out images may choose an epoch or set a threshold. Test images never do."""
        return self.dataset.held_out == "val"

    def unaugmented(self, count: int, batch_size: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
        """Up to `count` training images as the model's inputs, with their targets."""
        samples = self.dataset.splits["train"]
        chosen = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))[:count]
        images = Images([samples[i] for i in chosen], self.dataset.classes, self.preprocessing, reused=False)
        return self.as_inputs(images, batch_size)

    def as_inputs(self, images: Images, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for pixels, target in images.batches(torch.arange(len(images)).split(batch_size)):
            yield self.preprocessing.normalise(pixels), target


def open_training_data(options: TrainingOptions, earlier: Mapping[str, Any] | None) -> LabelledData:
    dataset = open_dataset(options.data, LabelOptions(options.task, options.label_columns))
    if options.task not in (None, dataset.task.kind):
        raise BranchifyError(
            f"--task {options.task} needs a CSV file of labels: class folders give one class."
        )
    if earlier is not None:
        dataset = dataset.matching(earlier.get("data_fingerprint"))
    if options.patience is None or set(dataset.splits) != {"train", "test"}:
        return dataset.for_training()
    # Test images must not decide when to stop, so some training images are held out.
    divided = replace(dataset, splits={"train": dataset.splits["train"]}).for_training()
    return replace(divided, splits=divided.splits | {"test": dataset.splits["test"]})


def choose_recipe(
    options: TrainingOptions,
    dataset: LabelledData,
    size: InputSize,
    is_trained: bool,
    earlier: Mapping[str, Any] | None,
) -> tuple[str, Recipe]:
    """A run keeps the recipe that it began with, and a named preset stands as it is. Others suit the run."""
    changes = dict(options.recipe_changes)
    if dataset.task.kind == "regression":
        changes["flip"] = False  # a mirror image has other angles and positions
    if earlier is not None:
        preset, recorded = recorded_recipe(earlier)
        return options.recipe or preset, recorded.with_changes(changes)
    preset = options.recipe or _usual_preset(dataset, size, is_trained)
    asks_to_distil = options.teacher is not None or changes.get("alpha_ramp") or changes.get("temperature")
    if asks_to_distil and not PRESETS[preset].alpha:
        changes.setdefault("alpha", 1)  # without distillation, those options would do nothing
    if options.recipe:
        return preset, PRESETS[preset].with_changes(changes)
    if options.snapshots:
        changes.setdefault("warmup", 0)  # each cycle has a rise of its own
    return preset, fitted_to_run(PRESETS[preset], changes, len(dataset.splits["train"]), options.processes)


def _usual_preset(dataset: LabelledData, size: InputSize, is_trained: bool) -> str:
    if is_trained:
        return "finetune"
    if dataset.has_masks or dataset.task.kind != "multiclass":
        return "adamw"
    return "cifar" if max(size[1:]) <= SMALL_SIDE else "imagenet"


def output_shape(model: nn.Module, size: InputSize, name: str = "The model") -> tuple[int, ...]:
    """Of the main output for one image, without the batch axis."""
    try:
        return tuple(answer_to(private_copy(model).eval(), torch.zeros(2, *size)).logits.shape[1:])
    except BranchifyError as error:
        cause = error.__cause__ or error
        raise BranchifyError(
            f"{name} does not run at input size {format_size(size)} ({cause}). Pass --input-size."
        ) from error


def task_for(model: nn.Module, dataset: LabelledData, size: InputSize, name: str = "The model") -> Task:
    """The data's task as this model answers it. Outputs that cannot answer it are refused."""
    outputs, *pixels = output_shape(model, size, name)
    classes, wanted = len(dataset.classes), dataset.task
    if outputs != classes and not answers_yes_or_no(outputs, dataset):
        raise BranchifyError(
            f"{name} has {outputs} outputs, and the data {classes} classes. "
            f"Build it with num_classes={classes}."
        )
    if bool(pixels) != dataset.has_masks:
        gives, has = ("each pixel", "each image") if pixels else ("each image", "each pixel")
        raise BranchifyError(f"{name} answers for {gives}, and the data labels {has}. Choose another model.")
    if pixels and tuple(pixels) != size[1:]:
        raise BranchifyError(
            f"{name} gives masks of {format_size(tuple(pixels))} for images of {format_size(size[1:])}. "
            "End it with a resize to its input's size, or choose another --input-size."
        )
    if wanted.kind == "regression":
        return wanted
    seen = task_of(model, torch.zeros(2, *size), assumed="multiclass")
    if wanted.kind == "multilabel" and seen.kind == "multiclass" and seen.gives_probabilities:
        raise BranchifyError(f"{name} ends in a softmax, which allows one tag an image. Remove that layer.")
    is_binary = outputs == 1 or (seen.gives_probabilities and seen.kind == "multilabel")
    kind = "multilabel" if is_binary else wanted.kind
    return replace(wanted, kind=kind, gives_probabilities=seen.gives_probabilities)


def answers_yes_or_no(outputs: int, dataset: LabelledData) -> bool:
    """One logit can stand for the second of two classes."""
    return outputs == 1 and len(dataset.classes) == 2 and dataset.task.kind == "multiclass"


def checked_teacher(
    teacher: nn.Module, student: nn.Module, dataset: LabelledData, size: InputSize
) -> Teacher:
    model = private_copy(unwrap(teacher)).float().eval()
    task = task_for(model, dataset, size, "The teacher")
    shape, students_shape = output_shape(model, size), output_shape(student, size)
    if shape != students_shape:
        raise BranchifyError(
            f"The teacher's outputs are {shape}, and the model's {students_shape}. Match them."
        )
    names = ModelInfo.of(model).class_names
    if names is not None and names != dataset.classes and sorted(names) == sorted(dataset.classes):
        raise BranchifyError("The teacher has the data's classes in another order. Reorder its outputs.")
    return Teacher(model, task)
