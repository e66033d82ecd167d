"""Scores for a label on every pixel. An image leaves a few counts for each class, and none of its pixels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify.core.task import Task
from branchify.metrics.classification import binned
from branchify.metrics.members import mean_dice, pairwise_dice
from branchify.metrics.scorers.base import Row, Scorer, Tally, joined, mean_where_defined

_BACKGROUND_NAMES = ("0", "background")


class MaskScorer(Scorer):
    compared = ("image_dice", "image_nll")

    @staticmethod
    def count(logits: Tensor, members: Tensor, labels: Tensor, task: Task) -> Tally:
        # One image at a time, since several temporary values are as large as the members.
        images = zip(logits.split(1), members.split(1, 1), labels.split(1), strict=True)
        return joined([_count_image(*image, task) for image in images])

    def scores(self) -> dict[str, float]:
        dice, iou = self._dice_and_iou()
        scores = {"dice": mean_where_defined(dice), "iou": mean_where_defined(iou)}
        if len(self.classes) > 1 and self.classes[0].casefold() in _BACKGROUND_NAMES:
            scores["foreground_dice"] = mean_where_defined(dice[1:])
        labelled = self.tally["labelled"].sum().clamp_min(1).item()
        return scores | {
            "pixel_accuracy": self.tally["right"].sum().item() / labelled,
            "nll": self.tally["loss"].sum().item() / labelled,
            **self.means("image_dice", "pairwise_dice"),
        }

    def ece(self) -> float:
        return (self.tally["overconfidence"].sum(0).abs().sum() / self.tally["labelled"].sum()).item()

    def per_class(self) -> list[Row]:
        overlap, predicted, actual = self._totals()
        dice, iou = self._dice_and_iou()
        return self.rows(
            dice=dice, iou=iou, precision=overlap / predicted, recall=overlap / actual, support=actual.long()
        )

    def describe(self, index: int) -> Row:
        return {"dice": self.tally["image_dice"][index].item()}

    def mistakes(self, confidence: Tensor | None) -> Tensor:
        """From the lowest Dice."""
        return super().mistakes(self.tally["error"])

    def _totals(self) -> list[Tensor]:
        return [self.tally[name].sum(0).double() for name in ("overlap", "predicted", "actual")]

    def _dice_and_iou(self) -> tuple[Tensor, Tensor]:
        overlap, predicted, actual = self._totals()
        return 2 * overlap / (predicted + actual), overlap / (predicted + actual - overlap)


def _count_image(logits: Tensor, members: Tensor, labels: Tensor, task: Task) -> Tally:
    logits, members = logits.flatten(2), members.flatten(3)
    labels = labels.reshape(1, -1, logits.shape[2])
    labelled = task.is_labelled(labels)
    if task.kind == "multiclass":
        indices, labels = (
            torch.arange(logits.shape[1], device=logits.device)[:, None],
            labels.long() * labelled,
        )
        prediction = logits.max(1, keepdim=True).indices
        drawn, actual, right = prediction == indices, labels == indices, prediction == labels
        log_probs = logits.log_softmax(1)
        losses, sureness = -log_probs.gather(1, labels), log_probs.gather(1, prediction).exp()
    else:
        drawn, actual = logits > 0, labels > 0.5
        right, losses = drawn == actual, -F.logsigmoid(logits.where(actual, -logits))
        sureness = logits.abs().sigmoid()
    mean_sureness, accuracy, counts = binned(sureness[labelled].double().nan_to_num(), right[labelled])
    tally = {
        "overconfidence": ((mean_sureness - accuracy) * counts).nan_to_num()[None],  # in each bin
        "overlap": (drawn & actual & labelled).sum(2),
        "predicted": (drawn & labelled).sum(2),
        "actual": (actual & labelled).sum(2),
        "right": (right & labelled).sum((1, 2)),
        "labelled": labelled.sum((1, 2)),
        "loss": losses.where(labelled, 0).sum((1, 2), dtype=torch.float64),
    }
    dice = mean_dice(tally["overlap"], tally["predicted"], tally["actual"])
    tally |= {
        "image_dice": dice,
        "error": 1 - dice,
        "image_nll": tally["loss"] / tally["labelled"].clamp_min(1),
    }
    if len(members) == 1:
        return tally | {"confidence": _expected_dice(task.probabilities(logits), drawn)}
    agreement = pairwise_dice(task.probabilities(members, 2), multilabel=task.kind == "multilabel")
    return tally | {"confidence": agreement, "pairwise_dice": agreement}


def _expected_dice(probs: Tensor, drawn: Tensor) -> Tensor:
    """A single model's confidence: the Dice of the classes that it draws with its own probabilities."""
    areas = drawn.sum(2)
    return mean_dice((probs * drawn).sum(2), areas, probs.sum(2) * (areas > 0))
