"""What a model's outputs mean, and the loss that follows from it."""

from dataclasses import dataclass, replace
from math import inf
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify._utils.checks import check_choice
from branchify._utils.pickling import stored
from branchify.core.endings import Ending, ending_in_history, within_zero_and_one
from branchify.errors import BranchifyError

TaskKind = Literal["multiclass", "multilabel", "regression"]
CLASS_AXIS = 1


@stored
@dataclass(frozen=True)
class Task:
    """Outputs are (B, classes), and any further axes are pixels.

    Args:
        kind: One class for each input or pixel, any number of tags (one logit is one tag), or numbers.
        ignore_index: The label of what is left out of the loss and the scores.
        gives_probabilities: Whether the model ends in its own softmax or sigmoid.
    """

    kind: TaskKind = "multiclass"
    ignore_index: int | None = None
    gives_probabilities: bool = False

    def __post_init__(self) -> None:
        check_choice("task", self.kind, get_args(TaskKind))
        if self.ignore_index is not None and type(self.ignore_index) is not int:
            raise BranchifyError(f"ignore_index must be a whole number or None; got {self.ignore_index!r}.")

    def seen_in(self, outputs: Tensor, axis: int = CLASS_AXIS) -> "Task":
        """This task, corrected by what the outputs show: a single logit, or a final softmax or sigmoid.

        A sigmoid shows only in outputs that carry their autograd history.
        """
        return self.with_ending(ending_in_history(outputs), outputs, axis)

    def with_ending(self, ending: Ending | None, outputs: Tensor, axis: int = CLASS_AXIS) -> "Task":
        """The values are read only where the `ending` leaves doubt, since that waits for the GPU."""
        if self.kind == "regression":
            return self
        link = ending and ending.link
        is_altered = ending is not None and ending.is_altered
        has_link = link in ("softmax", "sigmoid")
        are_probabilities = has_link and (not is_altered or within_zero_and_one(outputs))
        task = replace(self, gives_probabilities=self.gives_probabilities or are_probabilities)
        if outputs.shape[axis] == 1 or self.kind == "multilabel":
            return replace(task, kind="multilabel")
        is_in_doubt = is_altered or link == "unclear" or (ending is None and outputs.grad_fn is None)
        if is_in_doubt and _sums_to_one(outputs, axis):
            return replace(task, gives_probabilities=True)
        return replace(task, kind="multilabel") if are_probabilities and link == "sigmoid" else task

    def logits(self, outputs: Tensor) -> Tensor:
        """A model's outputs with its own softmax or sigmoid undone, in at least single precision."""
        outputs = outputs.float() if outputs.element_size() < 4 else outputs
        if not self.gives_probabilities or self.kind == "regression":
            return outputs
        precision = torch.finfo(outputs.dtype)
        if self.kind == "multilabel":
            return torch.logit(outputs, precision.eps)
        return outputs.clamp_min(precision.tiny).log()

    def probabilities(self, logits: Tensor, axis: int = CLASS_AXIS) -> Tensor:
        """For regression, the values themselves."""
        if self.kind == "regression":
            return logits
        return logits.softmax(axis) if self.kind == "multiclass" else logits.sigmoid()

    def loss(
        self, logits: Tensor, target: Tensor, weight: Tensor | None = None, label_smoothing: float = 0.0
    ) -> Tensor:
        """The mean cross-entropy, binary cross-entropy or squared error over what is labelled.

        `weight` has an entry for each class. For tags it weighs the positive cases, as `pos_weight` does.
        """
        if self.kind == "multiclass":
            return self._cross_entropy(logits, target, weight, label_smoothing)
        labelled = self.is_labelled(target)
        target = target.to(logits.dtype).where(labelled, 0)
        weight = None if weight is None else weight.view(-1, *[1] * (logits.ndim - 2))
        if self.kind == "regression":
            errors = (logits - target).square() * (1 if weight is None else weight)
        else:
            smoothed = target * (1 - label_smoothing) + label_smoothing / 2
            errors = F.binary_cross_entropy_with_logits(logits, smoothed, pos_weight=weight, reduction="none")
        return errors.where(labelled, 0).sum() / labelled.sum().clamp_min(1)

    def divergence(
        self, student: Tensor, teacher: Tensor, temperature: float = 1.0, where: Tensor | None = None
    ) -> Tensor:
        """The mean of `t^2 * KL(teacher || student)` at temperature t. For regression, the squared gap.

        `student` may have a leading axis of members. `where` marks the labels that count.
        """
        if self.kind == "regression":
            gaps = (student - teacher).square()
        else:
            gaps = temperature**2 * self._kl(student / temperature, teacher / temperature)
        if where is None:
            return gaps.mean()
        return gaps.where(where, 0).sum() / where.expand_as(gaps).sum().clamp_min(1)

    def _kl(self, student: Tensor, teacher: Tensor) -> Tensor:
        if self.kind == "multiclass":
            axis = CLASS_AXIS - teacher.ndim  # counted from the end, so that it holds for members too
            return _kl_terms(teacher.log_softmax(axis), student.log_softmax(axis)).sum(axis)
        present = _kl_terms(F.logsigmoid(teacher), F.logsigmoid(student))
        return present + _kl_terms(F.logsigmoid(-teacher), F.logsigmoid(-student))

    def _cross_entropy(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float
    ) -> Tensor:
        if target.ndim == logits.ndim:
            return F.cross_entropy(logits, target.to(logits.dtype), weight, label_smoothing=smoothing)
        if self.ignore_index is None:
            return F.cross_entropy(logits, target.long(), weight, label_smoothing=smoothing)
        target = target.long()
        total = F.cross_entropy(
            logits, target, weight, ignore_index=self.ignore_index, reduction="sum", label_smoothing=smoothing
        )
        # torch's own mean is NaN for a batch in which everything is ignored.
        labelled = target != self.ignore_index
        count = labelled.sum() if weight is None else (weight[target * labelled] * labelled).sum()
        return total / count.where(count > 0, 1)

    def is_labelled(self, target: Tensor) -> Tensor:
        if self.ignore_index is None:
            return torch.ones_like(target, dtype=torch.bool)
        return target.float() != self.ignore_index


def _kl_terms(log_teacher: Tensor, log_student: Tensor) -> Tensor:
    # A class that the teacher rules out adds nothing, where infinity times zero would add NaN.
    return log_teacher.exp() * (log_teacher - log_student).where(log_teacher > -inf, 0)


def _sums_to_one(outputs: Tensor, axis: int) -> bool:
    if outputs.is_meta or not outputs.is_floating_point():
        return False
    tolerance = max(4 * torch.finfo(outputs.dtype).eps, 1e-4)
    totals_are_one = ((outputs.sum(axis, dtype=torch.float32) - 1).abs() < tolerance).all()
    # Whole numbers, such as (1, 0), are as likely to be logits.
    return bool(totals_are_one & (outputs >= 0).all() & (outputs.frac() != 0).any())
