"""Two models on the same images: by how much they differ, and whether that is more than chance."""

from dataclasses import asdict, dataclass
from typing import Any

from branchify._utils.text import counted
from branchify.metrics.intervals import PairedDifference
from branchify.metrics.wording import SHARES, in_a_sentence, signed

NO_CLEAR_DIFFERENCE = "no clear difference"


@dataclass(frozen=True)
class PairedComparison:
    images: int
    differences: dict[str, PairedDifference]  # by score; the first gives the verdict

    @property
    def main_score(self) -> str:
        return next(iter(self.differences))

    def outcome(self, score: str) -> str:
        """Whether the first model is "better" or "worse", or there is "no clear difference"."""
        gap = self.differences[score]
        if not gap.is_clear:
            return NO_CLEAR_DIFFERENCE
        return "better" if (gap.difference > 0) == (score in SHARES) else "worse"

    def verdict(self, change: str, other: str) -> str:
        """A sentence on a change, such as "Branching", against the model without it."""
        effects = {"better": "helped", "worse": "hurt", NO_CLEAR_DIFFERENCE: f"made {NO_CLEAR_DIFFERENCE} to"}
        sentence = f"{change} {effects[self.outcome(self.main_score)]} {self._evidence()}"
        if loss := next((score for score in self.differences if score.endswith("nll")), None):
            gap, title = self.differences[loss], in_a_sentence(loss)
            sentence += (
                f" {title[0].upper()}{title[1:]} is {gap.first:.3f} against {other}'s {gap.second:.3f}."
            )
        return sentence

    def summary(self) -> str:
        outcome = self.outcome(self.main_score)
        start = (
            f"There is {outcome}"
            if outcome == NO_CLEAR_DIFFERENCE
            else f"This model is {outcome} than the other"
        )
        return f"{start} in {self._evidence()}"

    def to_dict(self) -> dict[str, Any]:
        scores = {
            score: asdict(gap) | {"outcome": self.outcome(score)} for score, gap in self.differences.items()
        }
        return {"outcome": self.outcome(self.main_score), "verdict": self.summary(), "scores": scores}

    def _evidence(self) -> str:
        score = self.main_score
        gap = self.differences[score]
        size = signed(score, gap.difference) + (" points" if score in SHARES else "")
        chance = f"p = {gap.p_value:.2g}"
        if gap.interval:
            chance = f"95% interval {' to '.join(signed(score, end) for end in gap.interval)}, {chance}"
        return f"{in_a_sentence(score)}: {size} on {counted(self.images, 'image')} ({chance})."
