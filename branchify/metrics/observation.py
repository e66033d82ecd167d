"""Reduce a model's answer for one batch to what scoring needs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from branchify.core.answer import Answer, Decision
from branchify.core.task import Task, TaskKind
from branchify.errors import BranchifyError
from branchify.metrics.scorers import scorer_for
from branchify.metrics.scorers.base import Tally
from branchify.metrics.scorers.classes import ClassScorer


@dataclass(frozen=True)
class Observation:
    """A batch's part of an `Evaluation`, on the CPU. Of masks, only the tally is kept."""

    kind: TaskKind
    labels: Tensor
    members: Tensor
    combined: Tensor | None = None  # unless the model is its only member
    pixel_tally: Tally | None = None
    decisions: Tally | None = None


def observe(answer: Answer, labels: Tensor, task: Task) -> Observation:
    labels = checked_labels(labels.cpu(), answer.logits.shape, task)
    if not labels.is_floating_point():
        # Sigmoid outputs that meet class indices are a choice of one class.
        are_sigmoids = task.kind == "multilabel" or answer.logits.shape[1] == 1
        answer, task = answer.as_classes() if are_sigmoids else answer, replace(task, kind="multiclass")
    logits, members = answer.logits.float().cpu(), answer.member_logits.float().cpu()
    if answer.has_pixels:
        tally = scorer_for(task, has_pixels=True).count(logits, members, labels, task)
        nothing = torch.empty(len(members), len(labels), 0)
        return Observation(task.kind, nothing[0], nothing, pixel_tally=tally)
    return Observation(
        task.kind,
        labels,
        members,
        None if answer.members is None else logits,
        decisions=_count_decisions(answer.decision, labels) if answer.decision else None,
    )


def checked_labels(labels: Tensor, shape: torch.Size, task: Task) -> Tensor:
    """As integers, a class for each input or pixel, or as floats, tags or numbers in the outputs' shape."""
    batch, outputs, *pixels = shape
    known = labels[task.is_labelled(labels)].double()
    if not known.isfinite().all():
        raise BranchifyError("The labels hold NaN or infinity. Leave those inputs out.")
    is_one_each = labels.shape in ((batch, *pixels), (batch, 1, *pixels))
    are_indices = labels.shape == (batch, *pixels) and not labels.is_floating_point()
    is_of_classes = task.kind == "multiclass" or (task.kind == "multilabel" and are_indices)
    if not is_of_classes and (labels.shape == shape or (outputs == 1 and is_one_each)):
        return labels.reshape(shape).to(torch.promote_types(labels.dtype, torch.float32))
    if not is_one_each or task.kind == "regression":
        advice = "For tags, pass task='multilabel'. For numbers, pass task='regression'."
        raise BranchifyError(
            f"The outputs have shape {tuple(shape)}, and the labels {tuple(labels.shape)}. "
            + (advice if labels.shape == shape else "Give a label for each input, or for each output pixel.")
        )
    last = max(outputs - 1, 1)
    if ((known.frac() != 0) | (known < 0) | (known > last)).any():
        advice = " If some value marks pixels without a label, pass it as ignore_index." if pixels else ""
        raise BranchifyError(f"The labels must be class indices from 0 to {last}.{advice}")
    return labels.reshape(batch, *pixels).long()


def _count_decisions(decision: Decision, labels: Tensor) -> Tally:
    decision = Decision(*(part.cpu() for part in decision))
    if labels.ndim == 2:  # one tag, which a predictor treats as two classes
        labels = (labels[:, 0] > 0.5).long()
    log_probs = decision.probs.double().log()
    return ClassScorer.count(log_probs, log_probs[None], labels, Task()) | {
        "estimated_confidence": decision.confidence,
        "novelty": decision.novelty,
        "accept": decision.accept,
        "known": decision.known,
        "covered": decision.label_set.gather(1, labels[:, None])[:, 0],
        "set_size": decision.label_set.sum(1),
    }
