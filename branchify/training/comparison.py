"""What `train` returns, and its verdict on branching."""

from dataclasses import dataclass
from math import sqrt

from torch import nn

from branchify.training.scoring import Evaluation


@dataclass(frozen=True, repr=False)
class TrainingResult:
    """The trained ensemble, and how it and the plain model did on the held-out images at the end."""

    model: nn.Module
    evaluation: Evaluation
    plain_evaluation: Evaluation | None
    is_first_process: bool  # every process of a distributed run gets the result

    @property
    def verdict(self) -> str | None:
        """Whether branching helped, if the plain model was trained too."""
        if self.plain_evaluation is None:
            return None
        ours, plain = (e.logits.argmax(1) == e.labels for e in (self.evaluation, self.plain_evaluation))
        won, lost = int((ours & ~plain).sum()), int((plain & ~ours).sum())
        # McNemar's test: only the images on which the two differ carry information.
        gain, margin = (100 * value / len(ours) for value in (won - lost, 1.96 * sqrt(won + lost)))
        outcome = "made no clear difference to" if abs(gain) <= margin else "helped" if gain > 0 else "hurt"
        nll, plain_nll = (e.to_dict()["nll"] for e in (self.evaluation, self.plain_evaluation))
        return (
            f"Branching {outcome} accuracy: {gain:+.1f} points, where chance in {len(ours):,} images "
            f"explains up to {margin:.1f}. NLL is {nll:.3f} against the plain model's {plain_nll:.3f}. "
            "This is one seed."
        )

    def __repr__(self) -> str:
        return f"TrainingResult({self.evaluation}, verdict={self.verdict!r})"
