"""Which candidate is served, and why."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from branchify.engines.int8_change import score_drop
from branchify.errors import BranchifyError
from branchify.metrics.wording import in_a_sentence


@dataclass(frozen=True)
class Candidate:
    """One way to serve the models, as it was measured on the images that choose."""

    name: str
    model: str  # that it was made from
    int8: bool
    early_exit: dict[str, Any] | None  # what `early_exit` fitted
    scores: dict[str, float]  # the main one first
    milliseconds: float  # for one image
    time: float  # as a multiple of the first model's
    bytes: int

    @property
    def main_score(self) -> str:
        return next(iter(self.scores))

    @property
    def score(self) -> float:
        return self.scores[self.main_score]


def choose(candidates: Sequence[Candidate], max_drop: float, budget: float | None) -> tuple[Candidate, str]:
    """With the reason, as a sentence."""
    title = in_a_sentence(candidates[0].main_score)
    if budget is not None:
        if not (affordable := [each for each in candidates if each.time <= budget]):
            raise _over_budget(candidates, budget)
        chosen = min(affordable, key=lambda each: (_loss(each), each.time, each.scores.get("nll", 0)))
        return chosen, (
            f"It has the best {title} of the {len(affordable)} that take at most {budget:g}x the time of "
            f"{candidates[0].name}."
        )
    best = min(candidates, key=_loss)
    near = [each for each in candidates if round(_drop(best, each), 9) <= max_drop]
    chosen = min(near, key=lambda each: (each.time, _loss(each), each.scores.get("nll", 0)))
    allowed = f"{100 * max_drop:g}{'%' if best.main_score == 'rmse' else ' points'}"
    hint = " For nothing slower than the first model, set the budget to 1." * (chosen.time > 1)
    among = "No other is" if len(near) == 1 else f"It is the fastest of the {len(near)} that are"
    return (
        chosen,
        f"{among} within {allowed} of the best {title} ({best.name}).{hint}",
    )


def _over_budget(candidates: Sequence[Candidate], budget: float) -> BranchifyError:
    """With the scores, since the very fastest may be of no use."""
    fastest = "; ".join(
        f"{each.time:.2f}x with {in_a_sentence(each.main_score)} {each.score:.3f} ({each.name})"
        for each in sorted(candidates, key=lambda each: each.time)[:3]
    )
    return BranchifyError(
        f"No candidate is within budget={budget:g}. The fastest take {fastest}. "
        "Raise the budget, or leave out budget."
    )


def _drop(best: Candidate, other: Candidate) -> float:
    return score_drop(best.main_score, best.score, other.score)


def _loss(candidate: Candidate) -> float:
    return candidate.score if candidate.main_score == "rmse" else -candidate.score
