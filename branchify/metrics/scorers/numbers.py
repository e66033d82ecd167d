"""Scores for numbers, be they a few for each image or one for each pixel."""

from math import nan

from torch import Tensor

from branchify.core.task import Task
from branchify.metrics.members import spread
from branchify.metrics.scorers.base import Row, Scorer, Tally, mean_where_defined

_ROUNDING = 1e-24  # of a mean's square, in float64


class NumberScorer(Scorer):
    compared = ("mae", "mse")

    @staticmethod
    def count(logits: Tensor, members: Tensor, labels: Tensor, task: Task) -> Tally:
        shape = (*logits.shape[:2], -1)
        labelled = task.is_labelled(labels).reshape(shape)
        values, targets = logits.double().reshape(shape), labels.double().reshape(shape).where(labelled, 0)
        errors, counts = (values - targets).where(labelled, 0), labelled.sum(2)
        mean_target = targets.sum(2) / counts.clamp_min(1)
        absolute, squared = errors.abs().sum(2), errors.square().sum(2)
        in_image = counts.sum(1).clamp_min(1)
        tally = {
            "count": counts,
            "absolute": absolute,
            "squared": squared,
            "label": mean_target,
            "scatter": (targets - mean_target[..., None]).where(labelled, 0).square().sum(2),
            "prediction": values.mean(2),
            "error": absolute.sum(1) / in_image,
            "mae": absolute.sum(1) / in_image,
            "mse": squared.sum(1) / in_image,
        }
        if len(members) > 1:
            tally["spread"] = spread(members).flatten(1).mean(1).to(logits.device)
            tally["confidence"] = -tally["spread"]
        return tally

    def scores(self) -> dict[str, float]:
        count = self.tally["count"].sum().clamp_min(1)
        return {
            "rmse": (self.tally["squared"].sum() / count).sqrt().item(),
            "mae": (self.tally["absolute"].sum() / count).item(),
            "r2": mean_where_defined(self._explained()),
            **self.means("spread"),
        }

    def per_class(self) -> list[Row]:
        counts, squared, absolute = (self.tally[name].sum(0) for name in ("count", "squared", "absolute"))
        return self.rows(rmse=(squared / counts).sqrt(), mae=absolute / counts, r2=self._explained())

    def describe(self, index: int) -> Row:
        shown = (name for name in ("label", "prediction", "mae", "spread") if name in self.tally)
        return {name: self.tally[name][index].tolist() for name in shown}

    def mistakes(self, confidence: Tensor | None) -> Tensor:
        """From the largest error."""
        return super().mistakes(self.tally["error"])

    def _explained(self) -> Tensor:
        """R² for each output. It is not defined where every label is the same."""
        counts, means = self.tally["count"], self.tally["label"]
        overall = (counts * means).sum(0) / counts.sum(0)
        total = (self.tally["scatter"] + counts * (means - overall).square()).sum(0)
        varies = total > _ROUNDING * counts.sum(0) * overall.square()
        return (1 - self.tally["squared"].sum(0) / total).where(varies, nan)
