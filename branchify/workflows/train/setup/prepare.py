"""From the options to a `Setup`. A resumed run takes each default from its own record."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify._utils.checks import InputSize
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import SMALL_SIDE, Preprocessing
from branchify.core.task import CLASS_AXIS, Task
from branchify.data.augment import check_mix
from branchify.data.datasets import open_dataset
from branchify.data.images import Images
from branchify.data.labelled import LabelledData
from branchify.data.samples import Sample
from branchify.errors import BranchifyError
from branchify.files.saving import load
from branchify.nn.loss import SelfDistillationLoss
from branchify.workflows.preprocessing import choose_input_size, choose_preprocessing
from branchify.workflows.train.options import TrainingOptions
from branchify.workflows.train.recipe import PRESETS, Recipe, fitted_to_run, recorded_recipe
from branchify.workflows.train.run_folder import RunFolder
from branchify.workflows.train.setup.balance import check_balance, class_weights, count_classes
from branchify.workflows.train.setup.classes import with_classes_of
from branchify.workflows.train.setup.outputs import output_shape, task_for, task_in_train_mode
from branchify.workflows.train.setup.snapshots import Cycles, plan_cycles
from branchify.workflows.train.setup.start import Start, open_start
from branchify.workflows.train.setup.target_scale import TargetScale, can_hold_scale
from branchify.workflows.train.setup.teacher import Teacher
from branchify.workflows.train.setup.validation_images import ValidationImages, validation_images

Settings = Mapping[str, Any]  # of run.json; empty for a new run


@dataclass(frozen=True)
class Setup:
    """What the ensemble and the plain model of a run have in common."""

    start: Start
    dataset: LabelledData
    validation: ValidationImages
    train: Images  # with the margin left on for random crops
    val: Images
    outputs: int  # one may answer for two classes
    task: Task
    task_in_train_mode: Task
    preset: str
    recipe: Recipe
    cycles: Cycles | None
    teacher: Teacher | None
    class_weights: Tensor | None
    target_scale: TargetScale | None

    @property
    def preprocessing(self) -> Preprocessing:
        return self.val.preprocessing

    def drawn(self, count: int) -> list[Sample]:
        """Up to `count` training images. A larger draw begins with a smaller one."""
        samples = self.dataset.splits["train"]
        chosen = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))[:count]
        return [samples[index] for index in chosen]

    def unaugmented(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of the images that are `drawn`, as the model's inputs, with their labels."""
        images = Images(self.drawn(count), self.dataset.classes, self.preprocessing, reused=False)
        return images.normalised(batch_size=64)

    def as_target(self, labels: Tensor) -> Tensor:
        """Classes become tags for a model with one logit or a final sigmoid. Other labels are kept."""
        if self.task.kind == self.dataset.task.kind:
            return labels
        if not labels.is_floating_point():  # mixed images have a share of each class already
            ignored = ~self.task.is_labelled(labels)
            tags = F.one_hot(labels.masked_fill(ignored, 0), len(self.dataset.classes)).movedim(
                -1, CLASS_AXIS
            )
            labels = tags.where(~ignored.unsqueeze(CLASS_AXIS), labels.unsqueeze(CLASS_AXIS)).float()
        return labels[:, -self.outputs :]


def prepare(options: TrainingOptions, folder: RunFolder, earlier: Settings) -> Setup:
    """Draws new layers from torch's generator."""
    dataset = _open_data(options, earlier)
    start, size = _open_start(options, dataset, earlier)
    samples, classes = dataset.splits["train"], dataset.classes
    task, (outputs, *_) = task_for(start.model, dataset, size), output_shape(start.model, size)
    while_training = task_in_train_mode(start.model, task, size)
    preset, recipe = _choose_recipe(options, dataset, size, start.is_trained, earlier)
    _require_that_it_suits(options, recipe, dataset, task)
    cycles = plan_cycles(options.snapshots, recipe.steps(len(samples)))

    saved = folder.latest_network() if earlier else None
    recorded = saved and ModelInfo.of(load(saved, start.own_layers)).preprocessing
    preprocessing = recorded or choose_preprocessing(
        start.model, options.preprocessing, dataset, size, start.is_trained
    )
    teacher = None
    trained = [start.seen] if start.is_trained else []
    if options.teacher is not None:
        teacher = Teacher.checked(options.teacher, dataset, preprocessing, outputs)
        trained.append(ModelInfo.of(teacher.model))
    if earlier and "unseen" not in earlier:
        trained = []  # a run of an earlier release keeps the images that it was scored on so far
    validation = validation_images(dataset, trained, options.start.unseen, _needs_val(options, earlier))

    train = Images(samples, classes, preprocessing.uncropped(), True, options.workers)
    val = Images(validation.samples, classes, preprocessing, True, options.workers)
    weights = scale = None
    if recipe.balance == "weights":
        counts = count_classes(train, dataset.task, len(classes), dataset.has_masks)
        weights = class_weights(*counts, task)[-outputs:]
    if task.kind == "regression" and can_hold_scale(start.model, size):
        scale = TargetScale.of(train.labels)
    return Setup(
        start=start,
        dataset=dataset,
        validation=validation,
        train=train,
        val=val,
        outputs=outputs,
        task=task,
        task_in_train_mode=while_training,
        preset=preset,
        recipe=recipe,
        cycles=cycles,
        teacher=teacher,
        class_weights=weights,
        target_scale=scale,
    )


def _needs_val(options: TrainingOptions, earlier: Settings) -> bool:
    """Test images must not pick the result. Earlier releases let them pick a snapshot."""
    picks_snapshots = bool(options.snapshots.window) and (not earlier or "unseen" in earlier)
    return options.patience is not None or picks_snapshots


def _open_data(options: TrainingOptions, earlier: Settings) -> LabelledData:
    dataset = open_dataset(options.data, options.labels)
    if (task := options.labels.task) not in (None, dataset.task.kind):
        raise BranchifyError(f"task={task!r} needs a CSV file of labels: class folders give one class.")
    return dataset.for_training(earlier.get("data_fingerprint"), _needs_val(options, earlier))


def _open_start(
    options: TrainingOptions, dataset: LabelledData, earlier: Settings
) -> tuple[Start, InputSize]:
    stated = options.preprocessing.size
    start = open_start(options.start, len(dataset.classes), stated[0] if stated else None)
    if start.file and start.file.resolve().is_relative_to(options.out.resolve()):
        raise BranchifyError(
            f"The run would replace {start.file}, which it starts from. Choose another out=."
        )
    size = stated or tuple(earlier.get("input_size", ()))
    size = size or choose_input_size(start.model, options.preprocessing, dataset, start.is_trained)
    if size[0] not in (1, 3):
        raise BranchifyError(f"Images are read with 1 or 3 channels, and the input size has {size[0]}.")
    order = options.start.class_order or ("torchvision" if earlier else None)
    return with_classes_of(dataset, start, size, order), size


def _choose_recipe(
    options: TrainingOptions, dataset: LabelledData, size: InputSize, is_trained: bool, earlier: Settings
) -> tuple[str, Recipe]:
    """A run keeps the recipe that it began with, and a named preset stands as it is. Others suit the run."""
    changes = dict(options.recipe_changes)
    if dataset.task.kind == "regression":
        changes["flip"] = False  # a mirror image has other angles and positions
    if earlier:
        preset, recorded = recorded_recipe(earlier)
        return options.recipe or preset, recorded.with_changes(changes)
    preset = options.recipe or _usual_preset(dataset, size, is_trained)
    asks_to_distil = options.teacher is not None or changes.get("alpha_ramp") or changes.get("temperature")
    if asks_to_distil and not PRESETS[preset].alpha:
        changes.setdefault("alpha", 1)  # without distillation, those options would do nothing
    if options.recipe:
        return preset, PRESETS[preset].with_changes(changes)
    if options.snapshots.count:
        changes.setdefault("warmup", 0)  # each cycle has a rise of its own
    return preset, fitted_to_run(PRESETS[preset], changes, len(dataset.splits["train"]), options.processes)


def _usual_preset(dataset: LabelledData, size: InputSize, is_trained: bool) -> str:
    if is_trained:
        return "finetune"
    if dataset.has_masks or dataset.task.kind != "multiclass":
        return "adamw"
    return "cifar" if max(size[1:]) <= SMALL_SIDE else "imagenet"


def _require_that_it_suits(
    options: TrainingOptions, recipe: Recipe, dataset: LabelledData, task: Task
) -> None:
    if min(recipe.batch_size, len(dataset.splits["train"])) < 2 * options.processes:
        raise BranchifyError("Each process needs two images a batch. Use a larger batch or fewer devices.")
    if task.kind == "regression" and options.snapshots.count:
        raise BranchifyError("Snapshots are not taken of a model that learns numbers. Leave out snapshots.")
    if task.kind == "regression" and options.branching.head not in (None, "mean"):
        raise BranchifyError(
            "A learned head weighs the branches by their logits. For numbers, leave out head."
        )
    check_balance(recipe.balance, dataset.task, dataset.has_masks)
    check_mix(recipe.mix, dataset.task)
    SelfDistillationLoss(task=task, label_smoothing=recipe.label_smoothing)
