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
    """Labels are class indices, one for each input or pixel, or tags or numbers in the outputs' shape."""
    answer, task = _in_terms_of(labels, answer, task)
    logits, members = answer.logits.float().cpu(), answer.member_logits.float().cpu()
    if answer.has_pixels:
        tally = scorer_for(task, has_pixels=True).count(logits, members, labels.cpu(), task)
        nothing = torch.empty(len(members), len(labels), 0)
        return Observation(task.kind, nothing[0], nothing, pixel_tally=tally)
    labels = labels.cpu().long() if task.kind == "multiclass" else labels.cpu().reshape(logits.shape)
    return Observation(
        task.kind,
        labels,
        members,
        None if answer.members is None else logits,
        decisions=_count_decisions(answer.decision, labels) if answer.decision else None,
    )


def _in_terms_of(labels: Tensor, answer: Answer, task: Task) -> tuple[Answer, Task]:
    """Sigmoid outputs that meet class indices are a choice of one class."""
    shape = answer.logits.shape
    one_each = (shape[0], *shape[2:])
    are_classes = task.kind != "regression" and labels.shape == one_each and not labels.is_floating_point()
    if not are_classes:
        fits = labels.shape == shape or (shape[1] == 1 and labels.shape == one_each)
        if task.kind != "multiclass" and fits:
            return answer, task
        raise BranchifyError(
            f"The model gives outputs of shape {tuple(shape[1:])} for each image, and the labels have shape "
            f"{tuple(labels.shape[1:])}. Give data of the kind that the model was trained on."
        )
    if task.kind == "multilabel" or shape[1] == 1:
        answer = answer.as_classes()
    classes = answer.logits.shape[1]
    if (((labels < 0) | (labels >= classes)) & task.is_labelled(labels)).any():
        raise BranchifyError(
            f"The model has {classes} outputs, and the data more classes. Give the data that it was made for."
        )
    return answer, replace(task, kind="multiclass")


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
