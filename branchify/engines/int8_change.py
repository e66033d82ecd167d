"""What INT8 does to a model's answers, judged by the task's own score."""

from dataclasses import dataclass
from math import inf, sqrt

import torch
from torch import Tensor, nn

from branchify.core.answer import Answer
from branchify.core.batches import Batch, Batches
from branchify.core.running import answers, run_batch, sound_rows
from branchify.core.task import Task
from branchify.errors import BranchifyError
from branchify.metrics.evaluation import Evaluation, headline
from branchify.metrics.observation import Observation, observe

# Most answers that change were near ties, and about as many of those turn right as wrong.
_CHANGES_FOR_A_LOSS = 5
_ACCURACIES = ("pixel_accuracy", "tag_accuracy", "accuracy")


@dataclass(frozen=True)
class Int8Change:
    """The 8-bit model beside the model, on inputs that did not set its ranges."""

    inputs: int
    error: float  # the largest, as a share of the largest output
    agreement: float | None  # the share of predictions that stay the same; None for regression
    accuracy: float | None  # None without labels
    float_accuracy: float | None
    score: str  # the name of the task's main score
    drop: float  # what that loses; for an RMSE, the share by which it grows
    has_labels: bool  # without them, the model's own answers stand in

    def __str__(self) -> str:
        findings = [f"outputs move by at most {self.error:.1%} of the largest"]
        if self.agreement is not None:
            findings.append(f"{self.agreement:.1%} of predictions stay the same")
        if self.accuracy is not None:
            findings.append(f"accuracy goes from {self.float_accuracy:.1%} to {self.accuracy:.1%}")
        if self.has_labels and self.score != "accuracy":
            findings.append(
                f"{self.score} is {'worse' if self.drop > 0 else 'better'} by {abs(self.drop):.3f}"
            )
        return f"With INT8, on {self.inputs:,} inputs: {'; '.join(findings)}."

    def require_within(self, max_drop: float) -> None:
        allowed = max_drop if self.has_labels else _CHANGES_FOR_A_LOSS * max_drop
        if not round(self.drop, 9) <= allowed:
            against, labelled = (
                ("", "") if self.has_labels else (" against the model's own answers", " and with labels")
            )
            raise BranchifyError(
                f"INT8 makes the {self.score}{against} worse by {self.drop:.3f} on {self.inputs:,} inputs, "
                f"and max_drop={max_drop:g} allows {allowed:g}. Give int8 more inputs, "
                f"shuffled{labelled}; or raise max_drop, or leave out int8."
            )


def measure_change(model: nn.Module, quantized: nn.Module, data: Batches, task: Task) -> Int8Change:
    """The data is read once."""
    following: list[Observation] = []  # the quantized model, with the model's answers as its labels
    before: list[Observation] = []
    after: list[Observation] = []
    gap, largest = 0.0, 1e-12
    for batch, answer in answers(model, data, task):
        exact, rounded = Answer(answer.logits), Answer(run_batch(quantized, batch.inputs, task).logits)
        if not sound_rows(rounded, task).all():
            raise BranchifyError("With INT8 the model gives NaN or infinity. Leave out int8.")
        found, expected = (_as_given(one.logits, task) for one in (rounded, exact))
        gap = max(gap, float((found - expected).abs().max()))
        largest = max(largest, float(expected.abs().max()))
        following.append(observe(rounded, as_labels(exact, task), task))
        if batch.labels is not None:
            before.append(_observed(exact, batch, task))
            after.append(_observed(rounded, batch, task))

    def scores(parts: list[Observation]) -> dict[str, float]:
        classes = list(map(str, range(max(exact.logits.shape[1], 2))))
        return Evaluation.of("val", classes, (), task, parts).scores() if parts else {}

    own, old, new = scores(following), scores(before), scores(after)
    return Int8Change(
        sum(len(part.labels) for part in following),
        gap / largest,
        agreement=_accuracy(own),
        accuracy=_accuracy(new),
        float_accuracy=_accuracy(old),
        score=(main := headline(new or own)),
        drop=score_drop(main, old[main], new[main]) if new else _drop_without_labels(own),
        has_labels=bool(new),
    )


def _as_given(logits: Tensor, task: Task) -> Tensor:
    return task.probabilities(logits) if task.gives_probabilities else logits


def as_labels(answer: Answer, task: Task) -> Tensor:
    decisions = task.decisions(answer.logits)
    if decisions is None:
        return answer.logits
    return decisions if task.kind == "multiclass" else decisions.float()


def _observed(answer: Answer, batch: Batch, task: Task) -> Observation:
    labels, like = batch.required_labels(), as_labels(answer, task)
    if labels.numel() == like.numel():  # loaders give classes as floats, or in a column
        labels = labels.reshape(like.shape).to(torch.long if task.kind == "multiclass" else like.dtype)
    try:
        return observe(answer, labels, task)
    except BranchifyError as error:
        raise BranchifyError(f"{error} Or give int8 the inputs without their labels.") from error


def _accuracy(scores: dict[str, float]) -> float | None:
    return next((scores[name] for name in _ACCURACIES if name in scores), None)


def score_drop(name: str, old: float, new: float) -> float:
    """What a main score loses. For an RMSE, the share by which it grows."""
    if name != "rmse":
        return old - new
    return new / old - 1 if old else inf if new else 0


def agreement_in(own: dict[str, float]) -> float:
    """From a model's scores against `as_labels` of another: the share of answers that are the same."""
    share = _accuracy(own)
    return 1 - _drop_without_labels(own) if share is None else share


def _drop_without_labels(own: dict[str, float]) -> float:
    """For numbers, the error as a share of their spread."""
    return sqrt(1 - own["r2"]) if "r2" in own else 1 - own[headline(own)]
