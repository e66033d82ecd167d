"""What every kind of model gives, and the one place that adapts a plain network to give it."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.pickling import stored
from branchify.core.outputs import main_output, with_batch_axis
from branchify.core.task import Task
from branchify.errors import BranchifyError


@stored
class Decision(NamedTuple):
    label: Tensor  # (B,), the likeliest class
    probs: Tensor  # (B, classes), after temperature scaling
    confidence: Tensor  # (B,), the estimated chance that `label` is right
    accept: Tensor  # (B,), whether it is `known`, and `confidence` high enough for the promised risk
    label_set: Tensor  # (B, classes), whether each class is still in question
    novelty: Tensor  # (B,), in standard deviations above the validation data's mean
    # (B,), whether `novelty` is low enough. The default lets a pickle of the first six fields open.
    known: Tensor = None  # type: ignore[assignment]


class Answer(NamedTuple):
    """What a model says about a batch: logits whatever it ends in, or for regression the numbers."""

    logits: Tensor  # (B, classes), and any further axes are pixels
    members: Tensor | None = None  # (N, B, classes, ...), from an ensemble or a stack
    features: Tensor | None = None  # (B, D), what the classifier read, from a predictor or an engine
    decision: Decision | None = None  # from a calibrated model

    @classmethod
    def of(cls, output: Any, task: Task, batch: int, members: Any = None) -> "Answer":
        """From what a forward returns, and what it returns with `members=True`."""
        main = with_batch_axis(main_output(output), batch)
        if members is None:
            return cls(task.logits(main))
        return cls(task.logits(main), task.logits(main_output(members).reshape(-1, *main.shape)))

    @property
    def member_logits(self) -> Tensor:
        """A model without members counts as one."""
        return self.logits[None] if self.members is None else self.members

    @property
    def has_pixels(self) -> bool:
        return self.logits.ndim > 2

    def as_classes(self) -> "Answer":
        """Sigmoid outputs as a choice of one class. A single logit speaks for the second of two."""

        def converted(logits: Tensor, axis: int) -> Tensor:
            both = torch.cat([-logits, logits], axis) if logits.shape[axis] == 1 else logits
            return F.logsigmoid(both).log_softmax(axis)

        members = None if self.members is None else converted(self.members, 2)
        return self._replace(logits=converted(self.logits, 1), members=members)


class Answering(nn.Module):
    """A model of ours. `forward` is for users, and `answer` for the rest of the package."""

    noun: ClassVar[str]  # for messages, such as "a stack"

    def answer(self, x: Tensor, task: Task) -> Answer:
        raise NotImplementedError

    def wrapped(self) -> nn.Module | None:
        """The model to which this one only adds thresholds."""
        return None

    def first_pass(self) -> nn.Module:
        """The part that every input runs through. It shares the model's layers."""
        return self

    def built_for(self) -> Task | None:
        """The task, where the kind of model settles it."""
        return None

    def shown_task(self, inputs: Tensor) -> Task | None:
        """For a model whose last steps autograd cannot see: the task that they show."""
        return None


def forward_answer(model: nn.Module, x: Tensor, task: Task) -> Answer:
    """A bare forward pass, which can be traced. `running.answers` adds all that surrounds one."""
    if isinstance(model, Answering):
        return model.answer(x, task)
    return Answer.of(model(x), task, x.shape[0])


def without_thresholds(model: nn.Module) -> nn.Module:
    """The network inside any calibration and early exit."""
    inner = model.wrapped() if isinstance(model, Answering) else None
    return model if inner is None else without_thresholds(inner)


def wrong_kind(model: nn.Module, verb: str, advice: str) -> BranchifyError:
    noun = model.noun if isinstance(model, Answering) else "a plain network"
    return BranchifyError(f"The model is {noun}, which {verb} does not take. {advice}")
