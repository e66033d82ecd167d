"""Scores for any number of tags an image. A tag is predicted where its probability is above a half."""

from functools import cached_property
from math import nan

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify.core.task import Task
from branchify.metrics.classification import binned, mean_gap
from branchify.metrics.scorers.base import Row, Scorer, Tally, mean_where_defined

_SUREST_LOGIT = 1e4  # in place of infinity


class TagScorer(Scorer):
    compared = ("tag_accuracy", "accuracy", "nll")

    @staticmethod
    def count(logits: Tensor, members: Tensor, labels: Tensor, task: Task) -> Tally:
        logits = logits.clamp(-_SUREST_LOGIT, _SUREST_LOGIT)
        labelled = task.is_labelled(labels)
        present = (labels > 0.5) & labelled
        wrong = ((logits > 0) != present) & labelled
        losses = F.binary_cross_entropy_with_logits(logits.double(), present.double(), reduction="none")
        tags = labelled.sum(1).clamp_min(1)
        return {
            "logits": logits,
            "labelled": labelled,
            "present": present,
            "confidence": logits.abs().amin(1).double().sigmoid(),  # of the most doubtful tag
            "accuracy": ~wrong.any(1),
            "error": wrong.any(1),
            "tag_accuracy": 1 - wrong.double().sum(1) / tags,
            "nll": (losses * labelled).sum(1) / tags,
        }

    def scores(self) -> dict[str, float]:
        return {
            "mean_average_precision": mean_where_defined(self._by_tag["average_precision"]),
            "macro_f1": mean_where_defined(self._by_tag["f1"]),
            **self.means("tag_accuracy", "accuracy", "nll"),
        }

    def ece(self) -> float:
        logits, present = (self.tally[name][self.tally["labelled"]] for name in ("logits", "present"))
        return mean_gap(*binned(logits.double().abs().sigmoid(), (logits > 0) == present))

    def per_class(self) -> list[Row]:
        return self.rows(**self._by_tag, support=self.tally["present"].sum(0))

    def describe(self, index: int) -> Row:
        return {
            "label": self._names(self.tally["present"][index]),
            "prediction": self._names(self.tally["logits"][index] > 0),
        }

    def _names(self, chosen: Tensor) -> list[str]:
        return [self.classes[index] for index in chosen.nonzero()[:, 0].tolist()]

    @cached_property
    def _by_tag(self) -> dict[str, Tensor]:
        from sklearn.metrics import average_precision_score

        logits, present, labelled = (self.tally[name] for name in ("logits", "present", "labelled"))
        predicted = (logits > 0) & labelled
        # Counted here, since scikit-learn's tables cannot leave out single labels.
        found, claimed, actual = (
            chosen.sum(0).double() for chosen in (predicted & present, predicted, present)
        )
        average_precisions = [
            average_precision_score(truth[known], scores[known]) if truth.any() else nan
            for truth, scores, known in zip(
                present.T.numpy(), logits.T.numpy(), labelled.T.numpy(), strict=True
            )
        ]
        return {
            "precision": found / claimed,
            "recall": found / actual,
            "f1": 2 * found / (claimed + actual),
            "average_precision": torch.tensor(average_precisions, dtype=torch.float64),
        }
