"""Which of a run's two models to use. They cost the same, so the scores alone decide."""

from dataclasses import dataclass
from typing import Literal

from branchify.metrics.paired import NO_CLEAR_DIFFERENCE, PairedComparison
from branchify.metrics.wording import SHARES, in_a_sentence


@dataclass(frozen=True)
class Recommendation:
    choice: Literal["ensemble", "plain"]
    reason: str

    def sentence(self, path: object) -> str:
        name = "ensemble" if self.choice == "ensemble" else "plain model"
        return f"Use the {name}, {path}: {self.reason}."


def recommend(comparison: PairedComparison) -> Recommendation:
    """By the main score if that is clear, else by the NLL if that is, else by whichever is ahead."""
    main = comparison.main_score
    title, gap = in_a_sentence(main), comparison.differences[main].difference
    if (outcome := comparison.outcome(main)) != NO_CLEAR_DIFFERENCE:
        return _for(outcome == "better", f"its {title} is clearly better")
    for loss in (score for score in comparison.differences if score.endswith("nll")):
        if (outcome := comparison.outcome(loss)) != NO_CLEAR_DIFFERENCE:
            reason = f"{title} does not separate the two, and its {in_a_sentence(loss)} is clearly lower"
            return _for(outcome == "better", reason)
    if gap:
        return _for((gap > 0) == (main in SHARES), f"its {title} is better, though that may be chance")
    return _for(False, "the two are level, and it is the simpler")


def _for(is_ensemble: bool, reason: str) -> Recommendation:
    return Recommendation("ensemble" if is_ensemble else "plain", reason)
