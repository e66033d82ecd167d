"""Scores for one class an image."""

from collections import Counter

import torch
from torch import Tensor

from branchify.core.task import Task
from branchify.metrics.classification import binned, class_tally, diversity_tally, mean_gap
from branchify.metrics.intervals import share_interval
from branchify.metrics.scorers.base import Row, Scorer, Tally, mean_where_defined


class ClassScorer(Scorer):
    compared = ("accuracy", "nll", "brier")

    @staticmethod
    def count(logits: Tensor, members: Tensor, labels: Tensor, task: Task) -> Tally:
        tally = class_tally(logits.double().softmax(1), labels)
        tally["member_accuracy"] = (members.argmax(2) == labels).T
        return tally | diversity_tally(members.softmax(2)) if len(members) > 1 else tally

    def scores(self) -> dict[str, float]:
        return (
            self.means("accuracy", "nll")
            | {"ece": self.ece()}
            | self.means("brier", "disagreement", "cosine_similarity")
        )

    def ece(self) -> float:
        return mean_gap(*self.reliability())

    def further_scores(self) -> Row:
        _, recall, f1, _ = self._by_class()
        return {
            "member_accuracy": self.tally["member_accuracy"].double().mean(0).tolist(),
            "accuracy_interval": share_interval(self.tally["accuracy"]),
            "balanced_accuracy": mean_where_defined(recall),
            "macro_f1": mean_where_defined(f1),
            "confusion_matrix": self._confusion_by_name(),
        }

    def per_class(self) -> list[Row]:
        precision, recall, f1, support = self._by_class()
        return self.rows(precision=precision, recall=recall, f1=f1, support=support)

    def describe(self, index: int) -> Row:
        return {
            "label": self.classes[self.labels[index]],
            "prediction": self.classes[self.tally["prediction"][index]],
        }

    def reliability(self) -> tuple[Tensor, Tensor, Tensor]:
        return binned(self.tally["confidence"], self.tally["accuracy"])

    def _by_class(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        from sklearn.metrics import precision_recall_fscore_support

        columns = precision_recall_fscore_support(
            self.labels.numpy(),
            self.tally["prediction"].numpy(),
            labels=range(len(self.classes)),
            zero_division=float("nan"),
        )
        precision, recall, f1, support = map(torch.from_numpy, columns)
        return precision, recall, f1, support.long()

    def _confusion_by_name(self) -> dict[str, dict[str, int]]:
        """Without its zeros, of which thousands of classes have millions."""
        pairs = Counter(zip(self.labels.tolist(), self.tally["prediction"].tolist(), strict=True))
        matrix: dict[str, dict[str, int]] = {}
        for (label, prediction), count in sorted(pairs.items()):
            matrix.setdefault(self.classes[label], {})[self.classes[prediction]] = count
        return matrix
