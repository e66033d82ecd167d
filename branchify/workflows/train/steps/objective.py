"""The loss of one training step, for any task and any shape of outputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from branchify.core.outputs import main_output, map_outputs, with_batch_axis
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import MeanHead
from branchify.nn.loss import SelfDistillationLoss
from branchify.workflows.train.setup.prepare import Setup

_AUXILIARY_WEIGHT = 0.4


class Objective:
    def __init__(self, model: Ensemble, setup: Setup, device: torch.device) -> None:
        self.model, self.setup, self.task = model, setup, setup.task_in_train_mode
        self.scale = setup.target_scale and setup.target_scale.to(device)
        self.distillation = SelfDistillationLoss(
            setup.recipe.temperature,
            task=replace(self.task, gives_probabilities=False),
            label_smoothing=setup.recipe.label_smoothing,
            weight=None if setup.class_weights is None else setup.class_weights.to(device),
        )

    def loss(self, members: Any, labels: Tensor, taught: Tensor | None, alpha: float) -> Tensor:
        """`members` is what the ensemble gives with `members=True`."""
        main, target = main_output(members), self._target(labels)
        taught = self.scale.standardise(taught) if self.scale and taught is not None else taught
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
        return self.task.loss(self._member_logits(main_output(members), target).mean(0), target)

    def _target(self, labels: Tensor) -> Tensor:
        return self.scale.standardise(labels) if self.scale else self.setup.as_target(labels)

    def _logits(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self.task.logits(with_batch_axis(outputs, len(target)))

    def _member_logits(self, members: Tensor, target: Tensor) -> Tensor:
        return torch.stack([self._logits(outputs, target) for outputs in members])

    def _supervised(self, logits: Tensor, target: Tensor) -> Tensor:
        weight, smoothing = self.distillation.weight, self.distillation.label_smoothing
        return self.task.loss(logits, target, weight, smoothing)

    def _auxiliary_loss(self, other: Tensor, main: Tensor, target: Tensor) -> Tensor:
        """A second answer to the same question learns from the labels too."""
        if other.shape != main.shape or self.scale:
            return 0 * other.float().mean()  # DDP waits for a gradient for every parameter
        losses = [self._supervised(logits, target) for logits in self._member_logits(other, target)]
        return _AUXILIARY_WEIGHT * torch.stack(losses).sum()
