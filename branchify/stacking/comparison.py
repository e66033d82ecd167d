"""What `compare` returns: every way to combine the checkpoints, scored."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from branchify.core.batches import Batches
from branchify.core.info import ModelInfo
from branchify.core.task import Task
from branchify.errors import BranchifyError
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.combine import build_average, build_stack
from branchify.stacking.scores import Scores
from branchify.stacking.weighting import RULE_BY_LABEL

NAMES = (
    *("best", "1x", "single"),
    *(f"stack-{rule}" for rule in (*RULE_BY_LABEL, "fitted", "budget")),
    *(f"average-{rule}{norms}" for norms in ("", "-refreshed") for rule in ("equal", "temperature")),
    "average-greedy",
)
TITLES = {"accuracy": "Accuracy", "nll": "NLL", "ece": "ECE", "dice": "Dice", "rmse": "RMSE"}


def check_name(name: str) -> None:
    if name not in NAMES:
        raise BranchifyError(f"No candidate is called {name!r}. Choose from {', '.join(NAMES)}.")


@dataclass(frozen=True)
class Candidate(Scores):
    """One row of a comparison. `weights` has one for each of its `paths`."""

    name: str
    weights: tuple[float, ...]
    averaged: bool  # or else the predictions are mixed
    refreshed: bool = False

    @property
    def members(self) -> int:
        return sum(weight > 0 for weight in self.weights)

    @property
    def cost(self) -> int:
        """Forward passes for one prediction."""
        return 1 if self.averaged else self.members


@dataclass(frozen=True, repr=False)
class Comparison:
    """The candidates, scored on samples that they were not fitted on. Make one with `compare`."""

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

    @property
    def best(self) -> Candidate:
        return min(self.candidates, key=lambda c: (c.rank(self.by), c.cost))

    @property
    def best_1x(self) -> Candidate:
        """The best of those that cost one forward pass."""
        return min((c for c in self.candidates if c.cost == 1), key=lambda c: c.rank(self.by))

    def __getitem__(self, name: str) -> Candidate:
        """By its name, or "best" or "1x"."""
        named = {"best": self.best, "1x": self.best_1x} | {c.name: c for c in self.candidates}
        check_name(name)
        if name not in named:
            raise BranchifyError(f"{name} needs training data and a model with BatchNorm. Pick another.")
        return named[name]

    def build(self, name: str = "best") -> nn.Module:
        """That candidate as a module: a `Stack`, or a copy of the model if it costs one pass."""
        chosen = self[name]
        shares = {path: weight for path, weight in zip(self.paths, chosen.weights, strict=True) if weight}
        if chosen.cost > 1:
            return build_stack(self._checkpoints, shares, self._task)
        model, _ = build_average(self._checkpoints, shares, self._train if chosen.refreshed else None)
        return ModelInfo.of(model).with_changes(task=self._task).attach_to(model)

    def to_dict(self) -> dict[str, Any]:
        return {
            "checkpoints": list(map(str, self.paths)),
            **{name: getattr(self, name) for name in ("by", "losses", "tau", "fitted_on", "scored_on")},
            "candidates": [_row(candidate) for candidate in self.candidates],
            "best": self.best.name,
            "best_1x": self.best_1x.name,
        }

    def __repr__(self) -> str:
        marks = {"best overall": self.best, "best at 1x": self.best_1x}
        lines = [
            f"{len(self.paths)} checkpoints, fitted on {self.fitted_on:,} samples and scored on "
            f"{self.scored_on:,} others. Rules use {self.losses} losses; tau is {self.tau:.3g}.",
            "",
            f"{'':28}{'Members':>8}{'Cost':>6}"
            + "".join(f"{TITLES[name]:>10}" for name in self.best.measured()),
        ]
        for c in self.candidates:
            mark = ", ".join(text for text, marked in marks.items() if marked is c)
            numbers = f"{c.members:8}{c.cost:5}x" + "".join(f" {v:9.4f}" for v in c.measured().values())
            lines.append(f"{c.name:28}{numbers}  {mark}".rstrip())
        return "\n".join(lines)


def _row(candidate: Candidate) -> dict[str, Any]:
    known = {name: value for name, value in asdict(candidate).items() if value is not None}
    return {"name": candidate.name, "cost": candidate.cost} | known
