"""Scores for one class an image."""

from collections import Counter
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify.core.task import Task
from branchify.metrics.classification import binned, mean_gap
from branchify.metrics.intervals import share_interval
from branchify.metrics.scorers.base import Row, Scorer, Tally, mean_where_defined


class ClassScorer(Scorer):
    compared = ("accuracy", "nll", "brier")

    @staticmethod
    def count(logits: Tensor, members: Tensor, labels: Tensor, task: Task) -> Tally:
        probs = logits.double().softmax(1)
        confidence, prediction = probs.max(1)
        of_label = probs.gather(1, labels[:, None])[:, 0]
        votes = members.argmax(2)
        tally = {
            "prediction": prediction,
            "confidence": confidence,
            "accuracy": prediction == labels,
            "error": prediction != labels,
            "nll": -of_label.clamp(min=torch.finfo(probs.dtype).tiny).log(),
            "brier": probs.square().sum(1) - 2 * of_label + 1,
            "member_accuracy": (votes == labels).T,
        }
        if len(members) > 1:
            differ = [a != b for a, b in combinations(votes, 2)]
            cosines = [F.cosine_similarity(a, b) for a, b in combinations(members.softmax(2), 2)]
            tally["disagreement"] = torch.stack(differ).double().mean(0)
            tally["cosine_similarity"] = torch.stack(cosines).mean(0)
        return tally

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
