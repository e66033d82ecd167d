"""Whether a model's outputs can answer the data's labels, and what they mean in each mode."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize
from branchify._utils.introspect import format_size, private_copy
from branchify.core.running import in_eval_mode, run_batch
from branchify.core.task import Task
from branchify.core.task_finding import shown_task, task_of
from branchify.data.labelled import LabelledData
from branchify.errors import BranchifyError


def output_shape(model: nn.Module, size: InputSize, name: str = "The model") -> tuple[int, ...]:
    """Of the main output for one image, without the batch axis."""
    return _shape_in_its_mode(in_eval_mode(model), size, name)


def has_outputs_for(dataset: LabelledData, outputs: int) -> bool:
    """One logit can stand for the second of two classes."""
    classes = len(dataset.classes)
    return outputs == classes or (outputs, classes, dataset.task.kind) == (1, 2, "multiclass")


def task_for(model: nn.Module, dataset: LabelledData, size: InputSize, name: str = "The model") -> Task:
    """The data's task as this model answers it. Outputs that cannot answer it are refused."""
    outputs, *pixels = output_shape(model, size, name)
    if pixels and not dataset.has_masks:
        raise BranchifyError(
            f"{name} answers for each pixel, and the data was read as labels for each image. Name the "
            "folders of images and masks with images= and masks=, or choose another model."
        )
    if dataset.has_masks and not pixels:
        raise BranchifyError(
            f"{name} answers for each image, and the data labels each pixel. Choose another."
        )
    if not has_outputs_for(dataset, outputs):
        classes = len(dataset.classes)
        raise BranchifyError(
            f"{name} has {outputs} outputs, and the data {classes} classes. Build it with {classes} outputs."
        )
    if pixels and tuple(pixels) != size[1:]:
        raise BranchifyError(
            f"{name} gives masks of {format_size(tuple(pixels))} for images of {format_size(size[1:])}. "
            "End it with a resize to its input's size, or choose another input_size."
        )
    task = task_of(model, _noise(size), dataset.task.kind)
    return replace(task, ignore_index=dataset.task.ignore_index)


def task_in_train_mode(model: nn.Module, task: Task, size: InputSize) -> Task:
    """Many models end in their softmax or sigmoid only in eval mode."""
    training = private_copy(model).train()
    shape, usual = _shape_in_its_mode(training, size, "In train mode the model"), output_shape(model, size)
    if shape != usual:
        raise BranchifyError(
            f"In train mode the model gives outputs of shape {shape} for an image, and in eval mode {usual}. "
            "If that is deep supervision, turn it off, or return a list that begins with the main output."
        )
    if task.kind == "regression":
        return task
    shown = shown_task(training, _noise(size))
    if shown.gives_probabilities and shown.kind != task.kind:
        raise BranchifyError(
            "The model gives probabilities of another kind in train mode than in eval mode. Remove its final "
            "softmax or sigmoid."
        )
    return replace(task, gives_probabilities=shown.gives_probabilities)


def _shape_in_its_mode(model: nn.Module, size: InputSize, name: str) -> tuple[int, ...]:
    try:
        return tuple(run_batch(model, _noise(size)).logits.shape[1:])
    except BranchifyError as error:
        cause = error.__cause__ or error
        raise BranchifyError(
            f"{name} does not run at input size {format_size(size)} ({cause}). Pass another input_size."
        ) from error


def _noise(size: InputSize) -> Tensor:
    return torch.randn(2, *size, generator=torch.Generator())
