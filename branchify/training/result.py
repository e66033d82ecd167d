"""What `train` returns, and its verdict on branching."""

from dataclasses import dataclass
from math import comb

from branchify.evaluation.scoring import Evaluation
from branchify.nn.ensemble import Ensemble


@dataclass(frozen=True, repr=False)
class TrainingResult:
    """The trained ensemble, and how it and the plain model did on the held-out images at the end."""

    model: Ensemble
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
        # McNemar's exact test: only the images on which the two differ carry information.
        chance = min(2 * sum(comb(won + lost, k) for k in range(min(won, lost) + 1)) / 2 ** (won + lost), 1)
        outcome = "made no clear difference to" if chance > 0.05 else "helped" if won > lost else "hurt"
        nll, plain_nll = (e.to_dict()["nll"] for e in (self.evaluation, self.plain_evaluation))
        return (
            f"Branching {outcome} accuracy: {100 * (won - lost) / len(ours):+.1f} points on "
            f"{len(ours):,} images (p = {chance:.2g}). NLL is {nll:.3f} against the "
            f"plain model's {plain_nll:.3f}. This is one seed."
        )

    def __repr__(self) -> str:
        return f"TrainingResult({self.evaluation}, verdict={self.verdict!r})"
