"""Equations 5 to 11 of Lee and Lee (arXiv 2408.02307), for any task."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from branchify._utils.checks import check_number
from branchify._utils.pickling import stored
from branchify.core.endings import ending_in_history, within_zero_and_one
from branchify.core.outputs import is_one_pixel
from branchify.core.task import CLASS_AXIS, Task, TaskKind
from branchify.errors import BranchifyError

Criterion = Callable[[Tensor, Tensor], Tensor]


@stored
class SelfDistillationLoss(nn.Module):
    """The sum over branches of a supervised loss and `alpha * t^2 * KL(teacher || branch)`, each a mean.

    The teacher is the mean of the branches' logits, and gets no gradient. Axes after the class axis are
    pixels. A model's own final softmax or sigmoid is noticed and undone, and one logit is a yes or no.

    Args:
        temperature: Softens the teacher and the branches in the distillation term.
        alpha: That term's weight. It may be changed between steps.
        task: "multiclass" uses cross-entropy and "multilabel" its binary form. "regression" uses the squared
            error, for distillation too.
        ignore_index: The label of pixels or tags that are left out of both terms.
        criterion: Your own supervised term, such as Dice. It gets one branch's outputs and the target.
        label_smoothing: As in `cross_entropy`.
        weight: A weight for each class, as in `cross_entropy`; for tags, on their positive cases.
            Distillation needs no labels and ignores it.
    """

    weight: Tensor | None
    _has_seen_logits = False

    def __init__(
        self,
        temperature: float = 3.0,
        alpha: float = 1.0,
        *,
        task: TaskKind | Task = "multiclass",
        ignore_index: int | None = None,
        criterion: Criterion | None = None,
        label_smoothing: float = 0.0,
        weight: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.temperature = check_number("temperature", temperature, above_zero=True)
        self.alpha = check_number("alpha", alpha)
        self.label_smoothing = check_number("label_smoothing", label_smoothing, most=1)
        self.task = self._last_seen = task if isinstance(task, Task) else Task(task, ignore_index)
        self._task_is_exact = isinstance(task, Task)
        if weight is not None and not (isinstance(weight, Tensor) and weight.ndim == 1):
            raise BranchifyError(f"weight must be a tensor with one entry for each class; got {weight!r}.")
        if criterion is not None and (isinstance(criterion, type) or not callable(criterion)):
            raise BranchifyError(f"criterion must be a function or an instance of a loss; got {criterion!r}.")
        if criterion is not None and (weight is not None or label_smoothing):
            raise BranchifyError("Your criterion replaces the term that weight and label_smoothing act on.")
        if self.task.kind == "regression" and label_smoothing:
            raise BranchifyError("Regression has no labels to smooth. Leave label_smoothing out.")
        self.criterion = criterion
        self.register_buffer("weight", weight)

    def forward(self, members: Tensor, target: Tensor, teacher: Tensor | None = None) -> Tensor:
        """
        Args:
            members: Each branch's outputs, (N, B, classes, ...).
            target: Class indices, (B, ...), or probabilities, tags or numbers, (B, classes, ...).
            teacher: Logits to distil from instead of the branches' mean, (B, classes, ...).
        """
        members = _with_usual_axes(members, target)
        self._check_shapes(members, target, teacher)
        task = self._task_of(members)
        logits = task.logits(members)
        # A mask's logits can outweigh the network, so each branch's terms are worked out again for backward.
        saves_memory = logits.ndim > 3 and logits.requires_grad
        run: Callable[..., Tensor] = _recomputed if saves_memory else _directly
        branches = logits.unbind()
        if self.criterion is not None:
            supervised = sum(self.criterion(branch, target) for branch in members)
        else:
            target = self._as_labels(target, task, logits.shape[1:])
            weight = None if self.weight is None else self.weight.to(logits)
            supervised = sum(run(task.loss, one, target, weight, self.label_smoothing) for one in branches)

        taught = (logits.mean(0) if teacher is None else teacher.to(logits)).detach()
        counted = _counted(target, task, taught.shape)
        divergence = partial(task.divergence, teacher=taught, temperature=self.temperature, where=counted)
        if saves_memory:
            distilled = torch.stack([_recomputed(divergence, one) for one in branches]).sum()
        else:
            distilled = len(logits) * divergence(logits)
        return supervised + self.alpha * distilled

    def _task_of(self, members: Tensor) -> Task:
        if self._task_is_exact:
            return self.task
        # A sigmoid shows only in autograd's history, so validation relies on what training saw.
        if members.grad_fn is None and self._last_seen.gives_probabilities and within_zero_and_one(members):
            return self._last_seen
        ending = ending_in_history(members)
        task = self.task.with_ending(ending, members, CLASS_AXIS + 1)
        if task.kind == "multilabel" and not self._has_seen_logits and ending and ending.link == "unclear":
            # Only the values can tell. Logits leave this range within a few steps, if they start in it.
            self._has_seen_logits = not (within_zero_and_one(members) and members.any())
            task = replace(task, gives_probabilities=not self._has_seen_logits)
        self._last_seen = task
        return task

    def _as_labels(self, target: Tensor, task: Task, shape: tuple[int, ...]) -> Tensor:
        batch, classes, *pixels = shape
        indices = (batch, *pixels)
        if target.shape == shape:
            if task.kind == "multiclass" and not target.is_floating_point():
                _require_one_hot(target, task.ignore_index)
            return target
        if target.shape == indices and classes == 1:
            return target.unsqueeze(CLASS_AXIS)
        if self.task.kind != "multiclass":
            raise BranchifyError(
                f"A {task.kind} target must be shaped like the outputs, {tuple(shape)}; "
                f"got {tuple(target.shape)}."
            )
        if target.shape not in (indices, (batch, 1, *pixels)) or target.is_floating_point():
            raise BranchifyError(
                f"The target must be {indices} integer class indices or a {tuple(shape)} tensor of "
                f"probabilities; got {target.dtype} of shape {tuple(target.shape)}."
            )
        target = target.reshape(indices)
        if task.kind == "multiclass":
            return target
        # The model ends in a sigmoid, so each class is a tag of its own.
        ignored = target.long() == (-1 if task.ignore_index is None else task.ignore_index)
        tags = F.one_hot(target.long().masked_fill(ignored, 0), classes).movedim(-1, CLASS_AXIS)
        return tags.where(~ignored.unsqueeze(CLASS_AXIS), target.unsqueeze(CLASS_AXIS))

    def _check_shapes(self, members: Tensor, target: Tensor, teacher: Tensor | None) -> None:
        if members.ndim < 3 or (target.ndim and len(target) != members.shape[1]):
            raise BranchifyError(
                f"The loss needs each branch's logits, (N, B, classes, ...); got {tuple(members.shape)} "
                f"for a target of shape {tuple(target.shape)}. Call the ensemble with members=True."
            )
        if teacher is not None and teacher.shape != members.shape[1:]:
            raise BranchifyError(
                f"The teacher's logits must be {tuple(members.shape[1:])}; got {tuple(teacher.shape)}."
            )
        classes = members.shape[CLASS_AXIS + 1]
        if self.weight is not None and len(self.weight) != classes:
            raise BranchifyError(f"weight has {len(self.weight)} entries, and the logits {classes} classes.")

    def extra_repr(self) -> str:
        return (
            f"task={self.task.kind}, temperature={self.temperature}, alpha={self.alpha}, "
            f"label_smoothing={self.label_smoothing}"
        )

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if "task" not in state:  # pickled before there were tasks
            state = {
                **state,
                "task": Task(),
                "_last_seen": Task(),
                "_task_is_exact": False,
                "criterion": None,
            }
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def _with_usual_axes(members: Tensor, target: Tensor) -> Tensor:
    """Puts back the axis that a final `squeeze()` takes, and drops those of a map of one pixel."""
    if not isinstance(members, Tensor) or not isinstance(target, Tensor):
        raise BranchifyError(
            "The loss takes two tensors. If the model has several outputs, call it on each, as in "
            'loss(members["out"], target). Stack a list of logits with torch.stack.'
        )
    if target.ndim <= 2 and is_one_pixel(members.shape[3:]):
        return members.flatten(2)
    if members.ndim not in (1, 2) or not target.ndim:
        return members
    n, batch = len(members), len(target)
    # If the first axis fits the batch, these may be the mean logits and not the members.
    lost_its_batch = batch == 1 and n > 1
    lost_its_classes = members.shape == (n, batch) and (n != batch or target.is_floating_point())
    return members.reshape(n, batch, -1) if lost_its_batch or lost_its_classes else members


def _require_one_hot(target: Tensor, ignore_index: int | None) -> None:
    """The mean logits of 2 masks with 2 classes would pass for members, and their rows for classes."""
    is_one_hot = target.sum(CLASS_AXIS) == 1
    if ignore_index is not None:
        is_one_hot |= (target.long() == ignore_index).any(CLASS_AXIS)
    if not is_one_hot.all():
        raise BranchifyError(
            f"The target, {tuple(target.shape)}, is shaped like one branch's outputs and is not one-hot. For "
            'tags, pass task="multilabel". For class indices, call the ensemble with members=True.'
        )


def _directly(function: Callable[..., Tensor], *args: object) -> Tensor:
    """Not `operator.call`, at which torch.compile breaks its graph."""
    return function(*args)


def _recomputed(function: Callable[..., Tensor], *args: object) -> Tensor:
    result: Tensor = checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
    return result


def _counted(target: Tensor, task: Task, shape: tuple[int, ...]) -> Tensor | None:
    """What is not ignored, shaped like the terms of the divergence. None if everything counts."""
    if task.ignore_index is None:
        return None
    batch, _, *pixels = shape
    labelled = task.is_labelled(target)
    if target.shape == shape:
        return labelled.all(CLASS_AXIS) if task.kind == "multiclass" else labelled
    if target.shape not in ((batch, *pixels), (batch, 1, *pixels)):
        raise BranchifyError(
            f"ignore_index needs a label for each output, and the target has shape {tuple(target.shape)}."
        )
    return (
        labelled.reshape(batch, *pixels) if task.kind == "multiclass" else labelled.reshape(batch, 1, *pixels)
    )
