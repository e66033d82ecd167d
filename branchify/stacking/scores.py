"""A candidate's scores, counted a few samples at a time so that many classes take little memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from math import inf, sqrt

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify.core.task import CLASS_AXIS, Task
from branchify.errors import BranchifyError
from branchify.metrics.classification import binned, mean_gap


@dataclass(frozen=True)
class Scores:
    """Those that do not suit the task are None. Tags and pixels are counted one by one."""

    accuracy: float | None
    nll: float | None
    ece: float | None
    dice: float | None = field(default=None, kw_only=True)  # for masks
    rmse: float | None = field(default=None, kw_only=True)  # for numbers

    @property
    def loss(self) -> float:
        """The NLL, or the mean squared error."""
        return self.nll or 0.0 if self.rmse is None else self.rmse**2

    def rank(self, by: str) -> tuple[float, float]:
        """Lower is better. Masks are as accurate as their Dice."""
        merit = (self.accuracy if self.dice is None else self.dice) or 0.0
        if self.loss != self.loss:  # an average may overflow
            return inf, inf
        return (-merit, self.loss) if by == "accuracy" else (self.loss, -merit)

    def measured(self) -> dict[str, float]:
        values = {score.name: getattr(self, score.name) for score in fields(Scores)}
        return {name: value for name, value in values.items() if value is not None}


def label_terms(predicted: Tensor, labels: Tensor, task: Task) -> Tensor:
    """For each label that counts, the log of its probability, or for numbers the error."""
    labelled = task.is_labelled(labels)
    if task.kind == "multiclass":
        terms = predicted.gather(CLASS_AXIS, (labels * labelled).unsqueeze(CLASS_AXIS)).squeeze(CLASS_AXIS)
    elif task.kind == "multilabel":
        terms = F.logsigmoid(predicted * (2 * labels - 1))
    else:
        terms = predicted - labels
    return terms[labelled].double()


class RunningScores:
    """Takes what `predictions` gives."""

    def __init__(self, task: Task, parts: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        self.task, self.count, self.total_loss = task, 0, 0.0
        self.bins = torch.zeros(3, 1, dtype=torch.float64)  # sums of confidence, right answers and answers
        self.areas: Tensor | None = None  # for each class of a mask: overlap, and predicted plus actual
        for predicted, labels in parts:
            self.add(predicted, labels)

    def add(self, predicted: Tensor, labels: Tensor) -> None:
        terms = label_terms(predicted, labels, self.task)
        self.count += len(terms)
        self.total_loss += float(terms.square().sum() if self.task.kind == "regression" else -terms.sum())
        if self.task.kind == "regression" or not len(terms):
            return
        if self.task.kind == "multiclass":
            top, answers = predicted.max(CLASS_AXIS)
            confidence = top.double().exp()
        else:
            answers, confidence = predicted > 0, predicted.double().abs().sigmoid()
        labelled = self.task.is_labelled(labels)
        mean_confidence, accuracy, counts = binned(confidence[labelled], (answers == labels)[labelled])
        self.bins = (
            self.bins + torch.stack([mean_confidence * counts, accuracy * counts, counts]).nan_to_num()
        )
        if predicted.ndim > 2:
            areas = self._areas(answers, labels, labelled, predicted.shape[CLASS_AXIS])
            self.areas = areas if self.areas is None else self.areas + areas

    def _areas(self, answers: Tensor, labels: Tensor, labelled: Tensor, classes: int) -> Tensor:
        if self.task.kind == "multiclass":
            said, actual = answers[labelled], labels[labelled]
            both = said[said == actual], torch.cat([said, actual])
            return torch.stack([pixels.bincount(minlength=classes) for pixels in both])
        said, actual = answers & labelled, (labels == 1) & labelled
        return torch.stack([(said & actual).sum((0, 2)), said.sum((0, 2)) + actual.sum((0, 2))])

    def scores(self) -> Scores:
        if not self.count:
            raise BranchifyError("Every label is the ignore_index. Give data that has labels.")
        loss = self.total_loss / self.count
        if self.task.kind == "regression":
            return Scores(None, None, None, rmse=sqrt(loss))
        confidence, right, counts = self.bins
        ece = mean_gap(confidence / counts, right / counts, counts)
        dice = (
            None if self.areas is None else float((2 * self.areas[0] / self.areas[1]).nanmean().nan_to_num())
        )
        return Scores(round(float(right.sum())) / self.count, loss, ece, dice=dice)
