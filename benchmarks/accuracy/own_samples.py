"""A trial that `train` has no option for: each branch learns the labels of its own share of the images."""

from contextlib import AbstractContextManager
from unittest.mock import patch

from torch import Tensor
from torch.nn.functional import cross_entropy

from branchify.workflows.train.steps.trainer import Trainer


def with_own_samples() -> AbstractContextManager:
    """As the folds of a cross-validation. A branch still learns from the others on the fold that it lacks."""
    usual_loss = Trainer._loss

    def loss(trainer: Trainer, batch: tuple[Tensor, Tensor]) -> Tensor:
        branches = trainer.model.plan.n
        folds = batch[0].flatten(1).sum(1) % branches  # by content, so that an image keeps its fold
        shares = (folds != branch for branch in range(branches))

        def of_next_branch(logits: Tensor, labels: Tensor) -> Tensor:
            share = next(shares)
            return cross_entropy(logits[share], labels[share])

        trainer.objective.distillation.criterion = of_next_branch
        return usual_loss(trainer, batch)

    return patch.object(Trainer, "_loss", loss)
