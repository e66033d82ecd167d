"""The loss of a mix of checkpoints, and the weights at which it is lowest."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify.core.answer import Answer
from branchify.core.task import Task
from branchify.errors import BranchifyError
from branchify.stacking.weighting import normalised, pruned

_TOLERANCE = 1e-4
_MOST_STEPS = 2000
_MOST_LABELS = 2**18  # pixels and tags come in millions, and a few weights need far fewer


@dataclass(frozen=True, eq=False)
class MixedLoss(ABC):
    values: Tensor  # (checkpoints, labels), in float64

    def of_members(self, indices: list[int]) -> Self:
        return replace(self, values=self.values[indices])

    @abstractmethod
    def at(self, weights: Tensor) -> float: ...

    @abstractmethod
    def best_weights(self) -> Tensor: ...

    def least(self) -> float:
        return self.at(self.best_weights())


class MixedNLL(MixedLoss):
    """`values` are the log-probabilities of the true labels."""

    def at(self, weights: Tensor) -> float:
        return -float((self.values + weights.log()[:, None]).logsumexp(0).mean())

    def best_weights(self) -> Tensor:
        """Expectation-maximisation. The NLL is convex, so its largest slope bounds what is left to gain."""
        likelihoods = (self.values - self.values.max(0).values).exp()
        members, labels = likelihoods.shape
        weights = torch.full((members,), 1 / members, dtype=torch.float64)
        for _ in range(_MOST_STEPS):
            slopes = likelihoods @ (weights @ likelihoods).reciprocal() / labels
            if slopes.max() < 1 + _TOLERANCE:
                break
            weights = weights * slopes
        fewer = pruned(weights)
        return fewer if self.at(fewer) < self.at(weights) + _TOLERANCE else weights


class MixedSquaredError(MixedLoss):
    """`values` are the errors."""

    def at(self, weights: Tensor) -> float:
        return float((weights @ self.values).square().mean())

    def best_weights(self) -> Tensor:
        """Non-negative least squares, with one more row that asks for a sum of 1.

        The error grows with the square of that sum, so the solution is the best mix, scaled down.
        """
        from scipy.optimize import nnls

        errors = self.values.T / self.values.norm(dim=1).min().clamp_min(1e-12)
        rows = torch.cat([errors, torch.ones_like(errors[:1])])
        wanted = torch.zeros(len(rows), dtype=torch.float64)
        wanted[-1] = 1
        return pruned(normalised(nnls(rows.numpy(), wanted.numpy())[0]))


def mixed_loss(members: Tensor, labels: Tensor, task: Task) -> MixedLoss:
    """From the predictions and labels of an `Outputs`."""
    if not task.is_labelled(labels).any():
        raise BranchifyError("Every label is the ignore_index. Give data that has labels.")
    values = torch.stack([_some(_terms(member, labels, task)).double() for member in members])
    return MixedSquaredError(values) if task.kind == "regression" else MixedNLL(values)


def _terms(predicted: Tensor, labels: Tensor, task: Task) -> Tensor:
    """For each label that counts, the log of its probability, or for numbers the error."""
    labelled = task.is_labelled(labels)
    if task.kind == "regression":
        return (predicted.double() - labels)[labelled]
    if labels.ndim == predicted.ndim:
        return F.logsigmoid(predicted * (2 * labels - 1))[labelled]
    log_probs = predicted if task.kind == "multiclass" else Answer(predicted).as_classes().logits
    return log_probs.gather(1, (labels * labelled)[:, None])[:, 0][labelled]


def _some(terms: Tensor) -> Tensor:
    if len(terms) <= _MOST_LABELS:
        return terms
    return terms[torch.randint(len(terms), (_MOST_LABELS,), generator=torch.Generator().manual_seed(0))]
