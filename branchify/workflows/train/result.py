"""What `train` returns, and its verdict on branching."""

from dataclasses import asdict, dataclass
from typing import Any

from branchify._utils.pickling import stored
from branchify.core.info import ModelInfo
from branchify.metrics.evaluation import Evaluation, compare
from branchify.metrics.paired import PairedComparison
from branchify.nn.ensemble import Ensemble
from branchify.nn.predictor import Predictor
from branchify.workflows.train.recommendation import Recommendation, recommend


@stored
@dataclass(frozen=True, repr=False)
class TrainingResult:
    """The trained ensemble, and how it and the plain model did on the held-out images."""

    model: Ensemble
    evaluation: Evaluation
    plain_evaluation: Evaluation | None
    is_first_process: bool  # every process of a distributed run gets the result
    best_epoch: int | None = None  # on validation images, counted from 1. A trained start is 0
    predictor: Predictor | None = None  # the model, calibrated on the validation images
    why_not_calibrated: str | None = None
    fell_behind: bool = False  # the last epoch was worse than the start, so `model` is the best epoch
    plain_fell_behind: bool = False

    @property
    def comparison(self) -> PairedComparison | None:
        """The ensemble against the plain model, image by image, if that was trained too."""
        return None if self.plain_evaluation is None else compare(self.evaluation, self.plain_evaluation)

    @property
    def verdict(self) -> str | None:
        """Whether branching helped, in a sentence."""
        if (comparison := self.comparison) is None:
            return None
        return f"{comparison.verdict('Branching', 'the plain model')} {self.caveat}"

    @property
    def caveat(self) -> str:
        """What the comparison's interval does not cover."""
        sides = {"the ensemble": self.fell_behind, "the plain model": self.plain_fell_behind}
        if not (behind := " and ".join(name for name, fell_behind in sides.items() if fell_behind)):
            return "This is one seed."
        return (
            f"This is one seed, and training left {behind} worse than at the start. The best epoch stands "
            "in, with scores that are a little too high and no calibration. Compare again at a lower rate."
        )

    @property
    def recommendation(self) -> Recommendation | None:
        """Which of the two to use, and why."""
        return None if (comparison := self.comparison) is None else recommend(comparison)

    def to_dict(self) -> dict[str, Any]:
        """What `branchify train --json` prints."""
        plain, comparison, recommendation = self.plain_evaluation, self.comparison, self.recommendation
        return {
            "ensemble": self.evaluation.to_dict(),
            **({} if plain is None else {"plain": plain.to_dict()}),
            "verdict": self.verdict,
            "comparison": comparison and comparison.to_dict(),
            "recommendation": recommendation and asdict(recommendation),
            "best_epoch": self.best_epoch,
            "fell_behind": self.fell_behind,
            "plain_fell_behind": self.plain_fell_behind,
            "calibration": None if self.predictor is None else ModelInfo.of(self.predictor).calibration,
        }

    def __repr__(self) -> str:
        return f"TrainingResult({self.evaluation}, verdict={self.verdict!r})"
