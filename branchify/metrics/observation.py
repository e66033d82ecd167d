"""Run a model on one batch, and keep only what scoring needs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify.core.outputs import main_output, with_batch_axis
from branchify.core.task import Task, TaskKind
from branchify.engines.onnx_files import OnnxModel
from branchify.errors import BranchifyError
from branchify.metrics.scorers import scorer_for
from branchify.metrics.scorers.base import Tally
from branchify.metrics.scorers.classes import ClassScorer
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import MeanHead
from branchify.nn.predictor import Decision, Predictor
from branchify.nn.stack import Stack


@dataclass(frozen=True)
class Answer:
    """What a model says about a batch, as logits whatever it ends in. A plain model is one member."""

    members: Tensor
    combined: Tensor | None  # unless it is the members' mean
    decision: Decision | None = None

    @property
    def logits(self) -> Tensor:
        return self.members.mean(0) if self.combined is None else self.combined

    def as_classes(self) -> "Answer":
        """Sigmoid outputs as a choice of one class. A single logit speaks for the second of two."""

        def converted(logits: Tensor, axis: int) -> Tensor:
            both = torch.cat([-logits, logits], axis) if logits.shape[axis] == 1 else logits
            return F.logsigmoid(both).log_softmax(axis)

        return Answer(converted(self.members, 2), converted(self.logits, 1), self.decision)


@dataclass(frozen=True)
class Observation:
    """A batch's part of an `Evaluation`, on the CPU. Of masks, only the tally is kept."""

    kind: TaskKind
    labels: Tensor
    members: Tensor
    combined: Tensor | None = None
    pixel_tally: Tally | None = None
    decisions: Tally | None = None


@torch.no_grad()
def ask(model: nn.Module, inputs: Tensor, task: Task) -> Answer:
    """The model must be in eval mode, with `inputs` on its device."""
    network = model.model if isinstance(model, Predictor) else model
    if isinstance(network, OnnxModel) and network.is_calibrated:
        decision = Decision(*network(inputs))
        logits = Task(gives_probabilities=True).logits(decision.probs)
        if task.kind == "multilabel":  # the file gives both probabilities of its one tag
            logits = logits.diff(dim=1)
        return Answer(logits[None], None, decision)
    members, output = _members_and_output(network, inputs)
    has_mean_head = isinstance(network, Ensemble) and isinstance(network.head, MeanHead)
    is_mean = members is output or (has_mean_head and not task.gives_probabilities)
    output = with_batch_axis(output, len(inputs))
    members = members.reshape(-1, *output.shape)
    combined = None if is_mean else task.logits(output)
    decided = model.decide(model.logits_from(output)) if isinstance(model, Predictor) else None
    return Answer(task.logits(members), combined, decided)


def observe(model: nn.Module, inputs: Tensor, labels: Tensor, task: Task) -> Observation:
    """Labels are class indices, one for each input or pixel, or tags or numbers in the outputs' shape."""
    return observed(ask(model, inputs, task), labels, task)


def observed(answer: Answer, labels: Tensor, task: Task) -> Observation:
    answer, task = matched(answer, labels, task)
    logits = answer.logits
    if logits.ndim > 2:
        tally = scorer_for(task, has_pixels=True).count(
            logits, answer.members, labels.to(logits.device), task
        )
        nothing = torch.empty(len(answer.members), len(labels), 0)
        return Observation(task.kind, nothing[0], nothing, pixel_tally=_on_cpu(tally))
    labels = labels.cpu().long() if task.kind == "multiclass" else labels.cpu().reshape(logits.shape)
    return Observation(
        task.kind,
        labels,
        answer.members.float().cpu(),
        None if answer.combined is None else logits.float().cpu(),
        decisions=_count_decisions(answer.decision, labels) if answer.decision else None,
    )


def matched(answer: Answer, labels: Tensor, task: Task) -> tuple[Answer, Task]:
    """The answer and the task in the terms of these labels."""
    shape = answer.members.shape[1:]
    one_each = (shape[0], *shape[2:])
    are_classes = task.kind != "regression" and labels.shape == one_each and not labels.is_floating_point()
    if not are_classes:
        if task.kind != "multiclass" and (
            labels.shape == shape or (shape[1] == 1 and labels.shape == one_each)
        ):
            return answer, task
        raise BranchifyError(
            f"The model gives outputs of shape {tuple(shape[1:])} for each image, and the labels have shape "
            f"{tuple(labels.shape[1:])}. Give data of the kind that the model was trained on."
        )
    if task.kind == "multilabel" or shape[1] == 1:
        answer = answer.as_classes()
    classes = answer.members.shape[2]
    if (((labels < 0) | (labels >= classes)) & task.is_labelled(labels)).any():
        raise BranchifyError(
            f"The model has {classes} outputs, and the data more classes. Give the data that it was made for."
        )
    return answer, replace(task, kind="multiclass")


def _members_and_output(network: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(network, Ensemble):
        members = network(inputs, members=True)
        return main_output(members), main_output(network.combine(members, len(inputs)))
    if isinstance(network, Stack):
        members = network(inputs, members=True)
        return main_output(members), main_output(network.combine(members))
    if isinstance(network, OnnxModel):
        outputs = network.all_outputs(inputs)
        return outputs.get("members", main_output(outputs)), main_output(outputs)
    output = main_output(network(inputs))
    return output, output


def _count_decisions(decision: Decision, labels: Tensor) -> Tally:
    decision = Decision(*(part.cpu() for part in decision))
    if labels.ndim == 2:  # one tag, which a predictor treats as two classes
        labels = (labels[:, 0] > 0.5).long()
    log_probs = decision.probs.double().log()
    return ClassScorer.count(log_probs, log_probs[None], labels, Task()) | {
        "estimated_confidence": decision.confidence,
        "novelty": decision.novelty,
        "accept": decision.accept,
        "covered": decision.label_set.gather(1, labels[:, None])[:, 0],
        "set_size": decision.label_set.sum(1),
    }


def _on_cpu(tally: Tally) -> Tally:
    return {name: values.cpu() for name, values in tally.items()}
