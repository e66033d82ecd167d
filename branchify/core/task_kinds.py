"""The arithmetic that differs between one class, any number of tags, and numbers. `Task` picks its own."""

from abc import ABC, abstractmethod
from math import inf

import torch
from torch import Tensor
from torch.nn import functional as F

CLASS_AXIS = 1


class Kind(ABC):
    @abstractmethod
    def logits(self, probabilities: Tensor) -> Tensor:
        """Undoes `probabilities`."""

    @abstractmethod
    def probabilities(self, logits: Tensor, axis: int) -> Tensor: ...

    @abstractmethod
    def decisions(self, logits: Tensor) -> Tensor | None:
        """What is predicted, in the shape of its labels. Numbers are no decisions."""

    @abstractmethod
    def mix(self, members: Tensor, weights: Tensor) -> Tensor:
        """The logits of the members' weighted mean probabilities. Both have a leading axis of members."""

    @abstractmethod
    def loss(
        self, logits: Tensor, target: Tensor, labelled: Tensor | None, weight: Tensor | None, smoothing: float
    ) -> Tensor:
        """The mean over what is `labelled`, which None says of everything."""

    @abstractmethod
    def gaps(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """The distillation term of each label."""

    def is_sound(self, logits: Tensor) -> Tensor:
        return logits < inf  # minus infinity is how a classifier rules a class out


class Classes(Kind):
    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()

    def probabilities(self, logits: Tensor, axis: int) -> Tensor:
        return logits.softmax(axis)

    def decisions(self, logits: Tensor) -> Tensor:
        return logits.argmax(CLASS_AXIS)

    def mix(self, members: Tensor, weights: Tensor) -> Tensor:
        return _log_mean(members.log_softmax(1 + CLASS_AXIS), weights)

    def loss(
        self, logits: Tensor, target: Tensor, labelled: Tensor | None, weight: Tensor | None, smoothing: float
    ) -> Tensor:
        if target.ndim == logits.ndim:
            return F.cross_entropy(logits, target.to(logits.dtype), weight, label_smoothing=smoothing)
        target = target.long()
        if labelled is None:
            return F.cross_entropy(logits, target, weight, label_smoothing=smoothing)
        marked = target.where(labelled, -1)
        total = F.cross_entropy(
            logits, marked, weight, ignore_index=-1, reduction="sum", label_smoothing=smoothing
        )
        # torch's own mean is NaN for a batch in which everything is ignored.
        count = labelled.sum() if weight is None else (weight[target * labelled] * labelled).sum()
        return total / count.where(count > 0, 1)

    def gaps(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        axis = CLASS_AXIS - teacher.ndim  # counted from the end, so that it holds for members too
        terms = _kl_terms(*((logits / temperature).log_softmax(axis) for logits in (teacher, student)))
        return temperature**2 * terms.sum(axis)


class Tags(Kind):
    def logits(self, probabilities: Tensor) -> Tensor:
        return torch.logit(probabilities, torch.finfo(probabilities.dtype).eps)

    def probabilities(self, logits: Tensor, axis: int) -> Tensor:
        return logits.sigmoid()

    def decisions(self, logits: Tensor) -> Tensor:
        return logits > 0

    def mix(self, members: Tensor, weights: Tensor) -> Tensor:
        # F.logsigmoid is exported as the log of a sigmoid, which is infinite for a confident model.
        return _log_mean(-F.softplus(-members), weights) - _log_mean(-F.softplus(members), weights)

    def loss(
        self, logits: Tensor, target: Tensor, labelled: Tensor | None, weight: Tensor | None, smoothing: float
    ) -> Tensor:
        smoothed = _known(target, labelled, logits) * (1 - smoothing) + smoothing / 2
        weight = _by_class(weight, logits)
        errors = F.binary_cross_entropy_with_logits(logits, smoothed, pos_weight=weight, reduction="none")
        return mean_where(labelled, errors)

    def gaps(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        student, teacher = student / temperature, teacher / temperature
        present = _kl_terms(F.logsigmoid(teacher), F.logsigmoid(student))
        return temperature**2 * (present + _kl_terms(F.logsigmoid(-teacher), F.logsigmoid(-student)))


class Numbers(Kind):
    def logits(self, probabilities: Tensor) -> Tensor:
        return probabilities

    def probabilities(self, logits: Tensor, axis: int) -> Tensor:
        return logits

    def decisions(self, logits: Tensor) -> None:
        return None

    def mix(self, members: Tensor, weights: Tensor) -> Tensor:
        return (members * weights).sum(0)

    def loss(
        self, logits: Tensor, target: Tensor, labelled: Tensor | None, weight: Tensor | None, smoothing: float
    ) -> Tensor:
        errors, weight = (logits - _known(target, labelled, logits)).square(), _by_class(weight, logits)
        return mean_where(labelled, errors if weight is None else errors * weight)

    def gaps(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        return (student - teacher).square()

    def is_sound(self, logits: Tensor) -> Tensor:
        return logits.isfinite()


KINDS: dict[str, Kind] = {"multiclass": Classes(), "multilabel": Tags(), "regression": Numbers()}


def mean_where(counted: Tensor | None, values: Tensor) -> Tensor:
    if counted is None:
        return values.mean()
    return values.where(counted, 0).sum() / counted.expand_as(values).sum().clamp_min(1)


def _known(target: Tensor, labelled: Tensor | None, logits: Tensor) -> Tensor:
    return target.to(logits.dtype) if labelled is None else target.to(logits.dtype).where(labelled, 0)


def _by_class(weight: Tensor | None, logits: Tensor) -> Tensor | None:
    return None if weight is None else weight.view(-1, *[1] * (logits.ndim - 2))


def _log_mean(log_probs: Tensor, weights: Tensor) -> Tensor:
    return (log_probs + weights.log()).logsumexp(0)


def _kl_terms(log_teacher: Tensor, log_student: Tensor) -> Tensor:
    # A class that the teacher rules out adds nothing, where infinity times zero would add NaN.
    return log_teacher.exp() * (log_teacher - log_student).where(log_teacher > -inf, 0)
