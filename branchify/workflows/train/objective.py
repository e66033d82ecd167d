"""The loss of one training step, for any task and any shape of outputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from branchify.core.outputs import main_output, map_outputs, with_batch_axis
from branchify.core.task import CLASS_AXIS
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import MeanHead
from branchify.nn.loss import SelfDistillationLoss
from branchify.workflows.train.course import Course

_AUXILIARY_WEIGHT = 0.4


class Objective:
    def __init__(self, model: Ensemble, course: Course, device: torch.device) -> None:
        self.model, self.course, recipe = model, course, course.recipe
        self.units = course.units and course.units.to(device)
        self.teacher = course.teacher and replace(course.teacher, model=course.teacher.model.to(device))
        self.distillation = SelfDistillationLoss(
            recipe.temperature,
            task=replace(course.task, gives_probabilities=False),
            label_smoothing=recipe.label_smoothing,
            weight=None if course.class_weights is None else course.class_weights.to(device),
        )

    @torch.no_grad()
    def teacher_logits(self, images: Tensor) -> Tensor | None:
        if self.teacher is None:
            return None
        outputs = with_batch_axis(main_output(self.teacher.model(images.contiguous())), len(images))
        logits = self.teacher.task.logits(outputs)
        return self.units.standardise(logits) if self.units else logits

    def loss(self, members: Any, labels: Tensor, taught: Tensor | None, alpha: float) -> Tensor:
        """`members` is what the ensemble gives with `members=True`."""
        main, target = main_output(members), self._target(labels)
        self.distillation.alpha = alpha
        loss: Tensor = self.distillation(self._member_logits(main, target), target, taught)
        for other in pytree.tree_leaves(members):
            if isinstance(other, Tensor) and other is not main and other.requires_grad:
                loss = loss + self._auxiliary_loss(other, main, target)
        if not isinstance(self.model.head, MeanHead):
            # The head learns to weigh the branches, and leaves them to learn as they would without it.
            combined = main_output(self.model.combine(map_outputs(Tensor.detach, members), len(target)))
            loss = loss + self._supervised(self._logits(combined, target), target)
        return loss

    @torch.no_grad()
    def nll(self, members: Any, labels: Tensor) -> Tensor:
        """Of the branches' mean logits."""
        target = self._target(labels)
        return self.course.task.loss(self._member_logits(main_output(members), target).mean(0), target)

    def _target(self, labels: Tensor) -> Tensor:
        if self.units:
            return self.units.standardise(labels)
        return as_target(labels, self.course, self.model.num_classes)

    def _logits(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self.course.task.logits(with_batch_axis(outputs, len(target)))

    def _member_logits(self, members: Tensor, target: Tensor) -> Tensor:
        return torch.stack([self._logits(outputs, target) for outputs in members])

    def _supervised(self, logits: Tensor, target: Tensor) -> Tensor:
        weight, smoothing = self.distillation.weight, self.distillation.label_smoothing
        return self.course.task.loss(logits, target, weight, smoothing)

    def _auxiliary_loss(self, other: Tensor, main: Tensor, target: Tensor) -> Tensor:
        """A second answer to the same question learns from the labels too."""
        if other.shape != main.shape or self.units:
            return 0 * other.float().mean()  # DDP waits for a gradient for every parameter
        losses = [self._supervised(logits, target) for logits in self._member_logits(other, target)]
        return _AUXILIARY_WEIGHT * torch.stack(losses).sum()


def as_target(labels: Tensor, course: Course, outputs: int) -> Tensor:
    """Classes become tags for a model with one logit or a final sigmoid. Other labels stay as they are."""
    task, dataset = course.task, course.dataset
    if task.kind == dataset.task.kind:
        return labels
    if not labels.is_floating_point():  # mixed images have a share of each class already
        ignored = labels == (-1 if task.ignore_index is None else task.ignore_index)
        tags = F.one_hot(labels.masked_fill(ignored, 0), len(dataset.classes)).movedim(-1, CLASS_AXIS)
        labels = tags.where(~ignored.unsqueeze(CLASS_AXIS), labels.unsqueeze(CLASS_AXIS)).float()
    return labels[:, -outputs:]
