"""A model's predictions and their labels in one form, whatever the task."""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify.core.batches import Batches, first_and_all
from branchify.core.running import answer_to
from branchify.core.task import CLASS_AXIS, Task
from branchify.errors import BranchifyError

PIXELS_KEPT = 1024  # of each input: whole masks from every checkpoint would not fit in memory


def predictions(model: nn.Module, data: Batches, task: Task) -> Iterator[tuple[Tensor, Tensor]]:
    """For each batch, on the CPU: log-probabilities, log-odds or numbers, and their labels.

    Predictions are (B, classes) or (B, classes, pixels). So are labels, unless they are class indices.
    """
    generator, kept = torch.Generator().manual_seed(0), None
    for batch in first_and_all(data)[1]:
        logits = answer_to(model, batch.inputs, task).logits.float().cpu()
        labels = _checked(batch.required_labels(), logits.shape, task)
        if logits.ndim > 2:
            kept = kept or min(prod(logits.shape[2:]), PIXELS_KEPT)
            logits, labels = _some_pixels(logits, labels, kept, generator)
        yield logits.log_softmax(CLASS_AXIS) if task.kind == "multiclass" else logits, labels


def _some_pixels(
    logits: Tensor, labels: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Other pixels for each input, and the same on every pass."""
    are_classes = labels.ndim < logits.ndim
    logits, labels = logits.flatten(2), labels.flatten(1)[:, None] if are_classes else labels.flatten(2)
    if logits.shape[2] != count:
        chosen = torch.randint(logits.shape[2], (len(logits), 1, count), generator=generator)
        logits, labels = logits.take_along_dim(chosen, 2), labels.take_along_dim(chosen, 2)
    return logits, labels[:, 0] if are_classes else labels


def _checked(labels: Tensor, shape: torch.Size, task: Task) -> Tensor:
    batch, classes, *pixels = shape
    is_one_each = labels.shape in ((batch, *pixels), (batch, 1, *pixels))
    if task.kind != "multiclass" and (labels.shape == shape or (classes == 1 and is_one_each)):
        return _tags_or_numbers(labels.reshape(shape).float(), task)
    if not is_one_each or task.kind == "regression":
        advice = "For tags or numbers, pass task='multilabel' or task='regression'."
        raise BranchifyError(
            f"The outputs have shape {tuple(shape)}, and the labels {tuple(labels.shape)}. "
            + (advice if labels.shape == shape else "Give a label for each input, or for each output pixel.")
        )
    labels = labels.reshape(batch, *pixels)
    indices = labels.long()
    labelled = task.is_labelled(indices)
    if ((indices != labels) | (indices < 0) | (indices >= classes))[labelled].any():
        advice = " If some value marks pixels without a label, pass it as ignore_index." if pixels else ""
        raise BranchifyError(f"The labels must be class indices from 0 to {classes - 1}.{advice}")
    if task.kind == "multiclass":
        return indices
    tags = F.one_hot(indices * labelled, classes).movedim(-1, CLASS_AXIS)
    return tags.where(labelled.unsqueeze(CLASS_AXIS), indices.unsqueeze(CLASS_AXIS)).float()


def _tags_or_numbers(labels: Tensor, task: Task) -> Tensor:
    known = labels[task.is_labelled(labels)]
    if not known.isfinite().all():
        raise BranchifyError("The labels hold NaN or infinity. Leave those inputs out.")
    if task.kind == "multilabel" and not ((known == 0) | (known == 1)).all():
        raise BranchifyError(
            "The labels of tags, and of a single logit, must be 0 or 1. For numbers, pass task='regression'."
        )
    return labels
