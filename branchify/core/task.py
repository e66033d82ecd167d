"""What a model's outputs mean, and the loss that follows from it."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from branchify._utils.checks import check_choice
from branchify._utils.pickling import stored
from branchify.core.endings import Ending, ending_in_history, within_zero_and_one
from branchify.core.task_kinds import CLASS_AXIS, KINDS, mean_where
from branchify.errors import BranchifyError

TaskKind = Literal["multiclass", "multilabel", "regression"]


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

    @classmethod
    def of_classifier(cls, outputs: int, gives_probabilities: bool) -> "Task":
        return cls("multilabel" if outputs == 1 else "multiclass", None, gives_probabilities)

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
        return KINDS[self.kind].logits(outputs) if self.gives_probabilities else outputs

    def probabilities(self, logits: Tensor, axis: int = CLASS_AXIS) -> Tensor:
        """For regression, the values themselves."""
        return KINDS[self.kind].probabilities(logits, axis)

    def decisions(self, logits: Tensor) -> Tensor | None:
        """The likeliest class, or whether each tag is present. None for regression."""
        return KINDS[self.kind].decisions(logits)

    def mix(self, members: Tensor, weights: Tensor) -> Tensor:
        """From logits (members, B, classes, ...) to those of their mixture. The weights sum to 1."""
        return KINDS[self.kind].mix(members, weights.reshape(-1, *[1] * (members.ndim - 1)))

    def loss(
        self, logits: Tensor, target: Tensor, weight: Tensor | None = None, label_smoothing: float = 0.0
    ) -> Tensor:
        """The mean cross-entropy, binary cross-entropy or squared error over what is labelled.

        `weight` has an entry for each class. For tags it weighs the positive cases, as `pos_weight` does.
        """
        labelled = None if self.ignore_index is None else self.is_labelled(target)
        return KINDS[self.kind].loss(logits, target, labelled, weight, label_smoothing)

    def divergence(
        self, student: Tensor, teacher: Tensor, temperature: float = 1.0, where: Tensor | None = None
    ) -> Tensor:
        """The mean of `t^2 * KL(teacher || student)` at temperature t. For regression, the squared gap.

        `student` may have a leading axis of members. `where` marks the labels that count.
        """
        return mean_where(where, KINDS[self.kind].gaps(student, teacher, temperature))

    def is_sound(self, logits: Tensor) -> Tensor:
        return KINDS[self.kind].is_sound(logits)

    def is_labelled(self, target: Tensor) -> Tensor:
        if self.ignore_index is None:
            return torch.ones_like(target, dtype=torch.bool)
        return target.float() != self.ignore_index


def _sums_to_one(outputs: Tensor, axis: int) -> bool:
    if outputs.is_meta or not outputs.is_floating_point():
        return False
    tolerance = max(4 * torch.finfo(outputs.dtype).eps, 1e-4)
    totals_are_one = ((outputs.sum(axis, dtype=torch.float32) - 1).abs() < tolerance).all()
    # Whole numbers, such as (1, 0), are as likely to be logits.
    return bool(totals_are_one & (outputs >= 0).all() & (outputs.frac() != 0).any())
