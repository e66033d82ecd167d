"""What `compare` returns: every way to combine the checkpoints, scored."""

from dataclasses import dataclass, field, fields
from math import inf
from pathlib import Path
from typing import Any

from torch import nn

from branchify._utils.text import Table, counted
from branchify.core.batches import Batches
from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages
from branchify.core.task import Task
from branchify.errors import BranchifyError
from branchify.metrics.evaluation import Evaluation, headline, rank
from branchify.metrics.wording import TITLES, in_a_sentence, number
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.combine import build_average, build_stack, shares_of
from branchify.stacking.weighting import RULE_BY_LABEL

NAMES = (
    *("best", "1x", "single"),
    *(f"stack-{rule}" for rule in (*RULE_BY_LABEL, "fitted", "budget")),
    *(f"average-{rule}{norms}" for norms in ("", "-refreshed") for rule in ("equal", "temperature")),
    "average-greedy",
)


def check_name(name: str) -> None:
    if name not in NAMES:
        raise BranchifyError(f"No candidate is called {name!r}. Choose from {', '.join(NAMES)}.")


@dataclass(frozen=True)
class Scores:
    """As `evaluate` gives them, but a mask's accuracy is of its pixels. Those that do not apply are None."""

    accuracy: float | None
    nll: float | None
    ece: float | None
    dice: float | None = field(default=None, kw_only=True)
    rmse: float | None = field(default=None, kw_only=True)
    tag_accuracy: float | None = field(default=None, kw_only=True)
    mean_average_precision: float | None = field(default=None, kw_only=True)

    @staticmethod
    def of(evaluation: Evaluation) -> "Scores":
        scores: dict[str, Any] = evaluation.scores()
        scores |= {"accuracy": scores.get("pixel_accuracy", scores.get("accuracy"))}
        scores |= {"ece": evaluation.scorer.ece()}
        return Scores(**{score.name: scores.get(score.name) for score in fields(Scores)})

    @property
    def loss(self) -> float:
        """The NLL, or the mean squared error."""
        return self.rmse**2 if self.rmse is not None else inf if self.nll is None else self.nll

    def rank(self, by: str) -> tuple[float, float]:
        """Lower is better. By "accuracy" means by the task's main score."""
        main = rank(self.measured())[0] if self.measured() else inf
        return (main, self.loss) if by == "accuracy" else (self.loss, main)

    def measured(self) -> dict[str, float]:
        values = {score.name: getattr(self, score.name) for score in fields(Scores)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Candidate(Scores):
    """One row of a comparison. `weights` has one for each of its `paths`."""

    name: str
    weights: tuple[float, ...]
    averaged: bool  # or else the predictions are mixed
    refreshed: bool = False
    on_fit: Scores | None = None  # on the samples that choose; its own scores choose nothing

    @property
    def members(self) -> int:
        return sum(weight > 0 for weight in self.weights)

    @property
    def cost(self) -> int:
        """Forward passes for one prediction."""
        return 1 if self.averaged else self.members

    def rank_on_fit(self, by: str) -> tuple[float, float]:
        return (self.on_fit or self).rank(by)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The candidates, scored on samples that neither fitted nor chose them. Make one with `compare`."""

    paths: tuple[Path, ...]
    candidates: tuple[Candidate, ...]
    by: str
    losses: str  # where the rules' losses came from
    tau: float
    fitted_on: int
    scored_on: int
    _checkpoints: Checkpoints = field(compare=False)
    _train: Batches | None = field(compare=False)
    _task: Task | None = None
    _chosen_by: SeenImages | None = None

    @property
    def best(self) -> Candidate:
        return self._best_of(self.candidates)

    @property
    def best_1x(self) -> Candidate:
        """The best of those that cost one forward pass."""
        return self._best_of(tuple(c for c in self.candidates if c.cost == 1))

    def _best_of(self, candidates: tuple[Candidate, ...]) -> Candidate:
        if not self.fitted_on:
            return candidates[0]  # they are then listed from the likeliest to be best
        return min(candidates, key=lambda c: (c.rank_on_fit(self.by), c.cost))

    def __getitem__(self, name: str) -> Candidate:
        """By its name, or "best" or "1x"."""
        named = {"best": self.best, "1x": self.best_1x} | {c.name: c for c in self.candidates}
        if name not in named:
            check_name(name)
            raise BranchifyError(f"{name} needs {self._needs_of(name)}. Choose from {', '.join(named)}.")
        return named[name]

    def _needs_of(self, name: str) -> str:
        if name.startswith("average") and not self._checkpoints.share_an_architecture(self.paths):
            return "checkpoints of one architecture"
        if name.endswith("refreshed"):
            return "training images and a model with BatchNorm"
        return "validation images that no checkpoint has learned"

    def build(self, name: str = "best") -> nn.Module:
        """That candidate as a module: a `Stack`, or a copy of the model if it costs one pass."""
        chosen = self[name]
        shares = shares_of(self._checkpoints, self.paths, chosen.weights)
        if chosen.cost > 1:
            model: nn.Module = build_stack(self._checkpoints, shares, self._task)
        else:
            model, _ = build_average(self._checkpoints, shares, self._train if chosen.refreshed else None)
            ModelInfo.of(model).with_changes(task=self._task).attach_to(model)
        is_by_rule = "equal" in name or (
            self.losses != "validation" and name in ("stack-inverse-loss", "stack-likelihood")
        )
        labels = ModelInfo(chosen_by=None if is_by_rule else self._chosen_by)
        return ModelInfo.of(model).having_seen(labels).attach_to(model)

    def to_dict(self) -> dict[str, Any]:
        return {
            "checkpoints": list(map(str, self.paths)),
            **{name: getattr(self, name) for name in ("by", "losses", "tau", "fitted_on", "scored_on")},
            "candidates": [_row(candidate) for candidate in self.candidates],
            "best": self.best.name,
            "best_1x": self.best_1x.name,
        }

    def __repr__(self) -> str:
        columns, on_fit = list(self.best.measured()), self.best.on_fit and self.best.on_fit.measured()
        chooser = on_fit and ("nll" if self.by == "nll" and "nll" in on_fit else headline(on_fit))
        marks = {"best overall": self.best, "best at 1x": self.best_1x} if self.fitted_on else {}

        def cells(c: Candidate) -> list[str]:
            scores = [getattr(c.on_fit, chooser, None)] if chooser else []
            scores += [getattr(c, name) for name in columns]
            mark = ", ".join(text for text, marked in marks.items() if marked is c)
            return [c.name, str(c.members), f"{c.cost}x", *map(number, scores), mark]

        header = [
            "",
            "Members",
            "Cost",
            *["To choose"] * bool(chooser),
            *map(TITLES.__getitem__, columns),
            "",
        ]
        chosen = (
            f"{counted(self.fitted_on, 'sample')} fit the weights, and choose by {in_a_sentence(chooser)}. "
            if chooser
            else ""
        )
        scored = f"The scores are of {counted(self.scored_on, 'sample')} that chose nothing. " * bool(columns)
        rules = f"Rules use {self.losses} losses; tau is {self.tau:.3g}." * (self.losses != "none")
        summary = f"{counted(len(self.paths), 'checkpoint')}. {chosen}{scored}{rules}".rstrip()
        return f"{summary}\n\n{Table(header, list(map(cells, self.candidates)))}"


def _row(c: Candidate) -> dict[str, Any]:
    facts = {name: getattr(c, name) for name in ("name", "cost", "weights", "averaged", "refreshed")}
    return facts | c.measured() | ({"on_fit": c.on_fit.measured()} if c.on_fit else {})
