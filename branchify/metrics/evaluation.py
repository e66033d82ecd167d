"""`Evaluation`: what a model said about labelled images, and the scores that follow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.pickling import stored
from branchify._utils.rows import row_slices
from branchify.core.batches import Batches
from branchify.core.running import answers
from branchify.core.task import Task
from branchify.errors import BranchifyError
from branchify.metrics.decisions import abstaining_scores, calibrated_scores
from branchify.metrics.intervals import paired_difference
from branchify.metrics.observation import Observation, observe
from branchify.metrics.paired import PairedComparison
from branchify.metrics.scorers import scorer_for
from branchify.metrics.scorers.base import Row, Scorer, Tally, joined

DEFAULT_RISK = 0.05
MOST_MISTAKES = 24
_HEADLINES = ("dice", "rmse", "mean_average_precision", "accuracy")


@stored
@dataclass(frozen=True, repr=False)
class Evaluation:
    """A model's outputs on one split. `member_logits` is (N, B, classes); a plain model is one member.

    For masks, `labels` and the logits are empty: their pixels are counted and let go.
    """

    split: str
    classes: tuple[str, ...]
    names: tuple[str, ...]
    labels: Tensor
    member_logits: Tensor
    weights: Tensor | None = None  # a stack's
    task: Task = Task()  # noqa: RUF009
    combined: Tensor | None = None  # the logits, where they are not the members' mean
    pixel_tally: Tally | None = None
    decisions: Tally | None = None  # a calibrated model's
    calibration: dict[str, Any] | None = None  # what it promised
    risk: float = DEFAULT_RISK
    novelty: dict[str, Any] | None = None
    against: "Evaluation | None" = None  # another model on the same images
    is_scaled: bool = False  # by a temperature: a calibrated ONNX file of format 2 has no other logits
    left_out: int = 0  # images of the split that the model learned from, or was chosen on
    has_calibration_images: bool = False

    @classmethod
    def of(
        cls,
        split: str,
        classes: Sequence[str],
        names: Sequence[str],
        task: Task,
        parts: Sequence[Observation],
    ) -> "Evaluation":
        combined = [part.combined for part in parts if part.combined is not None]
        pixel_tallies = [part.pixel_tally for part in parts if part.pixel_tally]
        decisions = [part.decisions for part in parts if part.decisions]
        return cls(
            split,
            tuple(classes),
            tuple(names),
            torch.cat([part.labels for part in parts]),
            torch.cat([part.members for part in parts], 1),
            task=replace(task, kind=parts[0].kind, gives_probabilities=False),
            combined=torch.cat(combined) if combined else None,
            pixel_tally=joined(pixel_tallies) if pixel_tallies else None,
            decisions=joined(decisions) if decisions else None,
        )

    @property
    def logits(self) -> Tensor:
        return self._logits_of(slice(None))

    @cached_property
    def scorer(self) -> Scorer:
        kind = scorer_for(self.task, has_pixels=self.pixel_tally is not None)
        tally = self.pixel_tally or joined(
            [
                kind.count(logits, members, self.labels[rows], self.task)
                for rows, logits, members in self.in_parts()
            ]
        )
        if not all(values.isfinite().all() for values in tally.values()):
            raise BranchifyError("The predictions hold NaN or infinity. Check the model that made them.")
        return kind(self.classes, self.labels, tally)

    @property
    def confidence(self) -> Tensor | None:
        """Higher for images that the model is surer of. A single model of numbers has no such measure."""
        if self.decisions:
            return self.decisions["estimated_confidence"]
        return self.scorer.tally.get("confidence")

    def scores(self) -> dict[str, float]:
        """The few numbers that suit the task, with the main one first."""
        return self.scorer.scores()

    def mistakes(self) -> list[int]:
        """The positions of the worst images: the most confident mistakes, or the largest errors."""
        return self.scorer.mistakes(self.confidence)[:MOST_MISTAKES].tolist()

    def describe(self, index: int) -> Row:
        row = {"image": self.names[index] if self.names else str(index)} | self.scorer.describe(index)
        if self.task.kind != "regression" and self.confidence is not None:
            row["confidence"] = self.confidence[index].item()
        if self.decisions:
            row["accept"] = bool(self.decisions["accept"][index])
        return row

    def to_dict(self) -> dict[str, Any]:
        """What `branchify evaluate --json` prints."""
        document: dict[str, Any] = {
            "split": self.split,
            "images": len(self.labels),
            "left_out": self.left_out,
            "task": self.task.kind,
            **self.scores(),
        }
        document |= self.scorer.further_scores()
        if self.confidence is not None:
            document |= abstaining_scores(self.confidence, self.scorer.tally["error"], self.risk)
        if self.decisions:
            document["calibrated"] = calibrated_scores(self.decisions, self.calibration or {})
            document["calibrated"]["on_calibration_data"] |= self.has_calibration_images
        if self.is_scaled:
            document["temperature_scaled"] = True
        if self.novelty:
            document["novelty"] = self.novelty
        document["per_class"] = self.scorer.per_class()
        document["mistakes"] = [self.describe(index) for index in self.mistakes()]
        if self.against:
            document["against"] = self.against.to_dict()
            document["comparison"] = compare(self, self.against).to_dict()
        return document

    def in_parts(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some rows at a time, with their logits and members, so that many classes take little memory."""
        for rows in row_slices(len(self.labels), self.member_logits[:, 0].numel()):
            yield rows, self._logits_of(rows), self.member_logits[:, rows]

    def _logits_of(self, rows: slice) -> Tensor:
        if self.combined is not None:
            return self.combined[rows]
        members = self.member_logits[:, rows]
        if self.weights is None or self.pixel_tally:
            return members.mean(0)
        return self.task.mix(members, self.weights)

    def __repr__(self) -> str:
        return f"Evaluation({ {'split': self.split, 'images': len(self.labels), **self.scores()} })"


def evaluation_of(model: nn.Module, data: Batches, task: Task) -> Evaluation:
    """Any model on labelled batches. The classes are called by their numbers."""
    parts, outputs = [], 0
    for batch, answer in answers(model, data, task):
        parts.append(observe(answer, batch.required_labels(), task))
        outputs = answer.logits.shape[1]
    classes = max(outputs, 2) if parts[0].kind == "multiclass" else outputs
    return Evaluation.of("val", list(map(str, range(classes))), (), task, parts)


def compare(first: Evaluation, second: Evaluation) -> PairedComparison:
    """The models may order their classes differently, since each image is scored before they are paired."""
    if first.names != second.names or len(first.labels) != len(second.labels):
        raise BranchifyError("The two models were scored on different images. Evaluate both on the same.")
    if type(first.scorer) is not type(second.scorer):
        raise BranchifyError(
            f"One model is {first.task.kind} and the other {second.task.kind}. Compare two of one task."
        )
    differences = {}
    for score in first.scorer.compared:
        # Scaling the temperature of only one would flatter it.
        depends_on_temperature = score in ("nll", "brier")
        if depends_on_temperature and first.decisions and second.decisions:
            differences[f"calibrated_{score}"] = paired_difference(
                first.decisions[score], second.decisions[score]
            )
        elif not depends_on_temperature or first.is_scaled == second.is_scaled:
            differences[score] = paired_difference(first.scorer.tally[score], second.scorer.tally[score])
    return PairedComparison(len(first.labels), differences)


def headline(scores: Mapping[str, object]) -> str:
    """The name of the main score among these."""
    return next(name for name in _HEADLINES if name in scores)


def rank(scores: Mapping[str, float | None]) -> tuple[float, float]:
    """Lower is better: by the main score, and between equals by the NLL."""
    name = headline(scores)
    main, nll = scores[name], scores.get("nll")
    return inf if main is None else main if name == "rmse" else -main, nll or 0
