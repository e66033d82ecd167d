"""`compare`: try every way to combine checkpoints. Some samples fit and choose, and others score."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_choice, check_count
from branchify.core.batches import Batches, first_and_all, repeatable
from branchify.core.norms import batch_norms
from branchify.core.seen import SeenImages
from branchify.core.task import Task, TaskKind
from branchify.errors import BranchifyError
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.combine import build_average, close_average, shares_of
from branchify.stacking.comparison import Candidate, Comparison, Scores
from branchify.stacking.halves import HeldOutBatches, divided
from branchify.stacking.listing import MAX_CHECKPOINTS, Paths, list_files
from branchify.stacking.matching import slots
from branchify.stacking.members_task import members_task
from branchify.stacking.outputs import Outputs, outputs_of, require_same_order, scores_of
from branchify.stacking.reading import common_loss, have_losses
from branchify.stacking.weighting import RULE_BY_LABEL, normalised, pruned, weights

LOSSES = ("recorded", "training", "validation")
CRITERIA = ("accuracy", "nll")
AT_CHANCE = (
    "The best checkpoint's accuracy is near that of a constant guess. "
    "Check that the input size, mean, deviation and class order are those of training."
)
_NEAR_CHANCE = 0.05  # of the way from a constant guess to no errors
_UNSCORED = Scores(None, None, None)


def compare(
    model: nn.Module,
    paths: Paths,
    val: Batches,
    *,
    test: Batches | None = None,
    train: Batches | None = None,
    losses: Literal["recorded", "training", "validation"] | None = None,
    budget: int = 4,
    by: Literal["accuracy", "nll"] = "accuracy",
    task: TaskKind | None = None,
    ignore_index: int | None = None,
    ema: bool | None = None,
    key: str | None = None,
) -> Comparison:
    """Score the best checkpoint, each weighting and the averages. Print the result, or `build` from it.

    Args:
        val: Held-out (inputs, labels) batches in a fixed order, which fit the weights and choose the best.
        test: The batches to score on. Without them, half of `val` is kept back for that.
        train: Shuffled training batches. With them, averages are also tried with refreshed norms.
        losses: What the paper's rules weigh. By default the recorded ones if every file has one.
        budget: The most members of the "stack-budget" candidate.
        by: What "best" means, also for the single checkpoint and the greedy soup. "accuracy" stands for the
            Dice of masks and the mean average precision of tags. Numbers always go by their RMSE.
        ignore_index: The label of pixels or tags that do not count.

    The other arguments are those of `stack`.
    """
    check_options(losses, budget, by)
    val, test, train = repeatable(val), *(None if d is None else repeatable(d) for d in (test, train))
    checkpoints = Checkpoints(model, ema, key)
    files = checkpoints.distinct_files(list_files(paths))
    shown = members_task(checkpoints, files, first_and_all(val)[0].inputs, task, "multiclass", ignore_index)
    held_out = divided(val, test, checkpoints.agreed(files).chosen_by or SeenImages())
    trials = Trials(checkpoints, files, shown, held_out, train)
    comparison = trials.comparison(losses, budget, by)
    if trials.are_at_chance():
        warnings.warn(AT_CHANCE, stacklevel=2)
    return comparison


def check_options(losses: str | None, budget: int, by: str) -> None:
    check_choice("losses", losses or LOSSES[0], LOSSES)
    check_count("budget", budget, MAX_CHECKPOINTS)
    check_choice("by", by, CRITERIA)


@dataclass(frozen=True)
class Trials:
    """Without samples that choose, only what needs no labels is tried. Without others, nothing is scored."""

    checkpoints: Checkpoints
    files: list[Path]
    task: Task
    held_out: HeldOutBatches | None
    train: Batches | None

    def comparison(self, losses: str | None, budget: int, by: str) -> Comparison:
        losses, values = self._losses(losses)
        tau = self._sides[0].fit_tau(values) if self._fitted_on else 1.0
        rules = {label: pruned(weights(values, rule, tau)) for label, rule in RULE_BY_LABEL.items()}
        if self._fitted_on:
            fit = self._sides[0]
            rules |= {"fitted": fit.fit_weights(), "budget": fit.fit_weights(budget)}
            order = sorted(range(len(self.files)), key=lambda index: self._members[index].rank(by))
            candidates = [self._mixed("single", self._alone(order[0])), *self._stacks(rules)]
            candidates += self._averages(rules, ("equal", "temperature"))
            candidates += [self._greedy_soup(order, by)] if self._can_average else []
        else:
            usual = ("equal",) if losses == "none" else ("temperature", "equal")
            rules = {name: rules[name] for name in (usual if losses == "none" else (*usual, *rules))}
            last_of_the_best = min(reversed(range(len(values))), key=values.__getitem__)
            single = self._mixed("single", self._alone(last_of_the_best))
            averages = sorted(self._averages(rules, usual), key=lambda row: not row.refreshed)
            are_close = close_average(self.checkpoints, self._by_file(rules[usual[0]])) is not None
            candidates = [*self._stacks(rules), *([*averages, single] if are_close else [single, *averages])]
        scored_on = len(self._sides[1].labels) if self.held_out else 0
        return Comparison(
            *(tuple(self.files), tuple(candidates), by, losses, tau, self._fitted_on, scored_on),
            *(self.checkpoints, self.train, self.task, self.chosen_by),
        )

    def are_at_chance(self) -> bool:
        """Whether no checkpoint beats a constant guess at the classes of the samples that choose."""
        labels = self._sides[0].labels
        if labels.ndim > 1 or len(labels.unique()) < 2:
            return False
        commonest = float(labels.unique(return_counts=True)[1].max()) / len(labels)
        best = max(member.accuracy or 0 for member in self._members)
        return best <= commonest + _NEAR_CHANCE * (1 - commonest)

    def scored(self, name: str, model: nn.Module, shares: Sequence[float]) -> Candidate:
        """The row of any model that costs one pass."""
        on_fit = scores = _UNSCORED
        if self.held_out:
            try:
                outputs = outputs_of([model], [Path(name)], self.held_out, self.task, self.held_out.chooses)
            except BranchifyError:
                pass  # the members ran on this data, so their average has overflowed
            else:
                require_same_order(outputs.labels, self._outputs.labels)
                on_fit, scores = (scores_of(side, torch.ones(1)) for side in self._sides_of(outputs))
        return self._row(name, shares, on_fit, scores, averaged=True)

    @property
    def chosen_by(self) -> SeenImages | None:
        return self.held_out.chosen_by if self.held_out else None

    @property
    def _fitted_on(self) -> int:
        return int(self.held_out.chooses.sum()) if self.held_out else 0

    @property
    def _can_average(self) -> bool:
        return self.checkpoints.share_an_architecture(self.files)

    @cached_property
    def _outputs(self) -> Outputs:
        assert self.held_out is not None
        members = self.checkpoints.in_turn(self.files)
        return outputs_of(members, self.files, self.held_out, self.task, self.held_out.chooses)

    @cached_property
    def _sides(self) -> tuple[Outputs, Outputs]:
        return self._sides_of(self._outputs)

    @cached_property
    def _members(self) -> list[Scores]:
        return [scores_of(self._sides[0], self._alone(index)) for index in range(len(self.files))]

    def _sides_of(self, outputs: Outputs) -> tuple[Outputs, Outputs]:
        """The samples that choose, and those that score."""
        return outputs.subset(slice(self._fitted_on)), outputs.subset(slice(self._fitted_on, None))

    def _alone(self, index: int) -> Tensor:
        return (torch.arange(len(self.files)) == index).double()

    def _losses(self, source: str | None) -> tuple[str, list[float]]:
        recorded = [self.checkpoints.read(file).losses for file in self.files]
        if source == "recorded" or (source is None and have_losses(recorded)):
            return "recorded", common_loss(self.files, recorded)
        if source == "training":
            if self.train is None:
                raise BranchifyError("Training losses need the training data. Give it, or leave out losses.")
            runs = zip(self.checkpoints.in_turn(self.files), self.files, strict=True)
            return source, [float(outputs_of([m], [f], self.train, self.task).losses()) for m, f in runs]
        if self._fitted_on:
            if not self._members[0].measured():
                raise BranchifyError("Every label is the ignore_index. Give data that has labels.")
            return "validation", [member.loss for member in self._members]
        if source is not None:
            raise BranchifyError("Validation losses need validation images. Give them, or leave out losses.")
        return "none", [0.0] * len(self.files)

    def _row(
        self, name: str, shares: Sequence[float], on_fit: Scores, scores: Scores, averaged: bool
    ) -> Candidate:
        return Candidate(
            **vars(scores),
            name=name,
            weights=tuple(shares),
            averaged=averaged,
            refreshed=name.endswith("refreshed"),
            on_fit=on_fit if self._fitted_on else None,
        )

    def _mixed(self, name: str, shares: Tensor) -> Candidate:
        on_fit, scores = (
            (scores_of(side, shares) for side in self._sides) if self.held_out else [_UNSCORED] * 2
        )
        return self._row(name, shares.tolist(), on_fit, scores, averaged=False)

    def _stacks(self, rules: dict[str, Tensor]) -> list[Candidate]:
        return [self._mixed(f"stack-{name}", shares) for name, shares in rules.items()]

    def _by_file(self, shares: Tensor) -> dict[Path, float]:
        return shares_of(self.checkpoints, self.files, shares)

    def _averages(self, rules: dict[str, Tensor], names: Sequence[str]) -> list[Candidate]:
        rows = []
        refreshes = self.train is not None and batch_norms(self.checkpoints.model)
        for suffix, refresh in [("", None), *[("-refreshed", self.train)] * bool(refreshes)]:
            for name in names if self._can_average else ():
                model, _ = build_average(self.checkpoints, self._by_file(rules[name]), refresh)
                rows.append(self.scored(f"average-{name}{suffix}", model, rules[name].tolist()))
        return rows

    def _greedy_soup(self, order: list[int], by: str) -> Candidate:
        """Best first, a checkpoint joins the equal average if that improves it (Wortsman et al., 2022)."""
        name, chosen = "average-greedy", self._alone(order[0])
        models = self.checkpoints.in_turn(self.files[index] for index in order)
        soup = {key: slot.clone() for key, slot in slots(next(models)).items() if slot.is_floating_point()}
        best = self._row(
            name, chosen.tolist(), self._members[order[0]], scores_of(self._sides[1], chosen), True
        )
        for index, model in zip(order[1:], models, strict=True):
            tensors, count = slots(model), int(chosen.sum())
            for key, mean in soup.items():
                tensors[key].add_(mean, alpha=count).div_(count + 1)
            trial = self.scored(name, model, normalised(chosen + self._alone(index)).tolist())
            if trial.rank_on_fit(by) < best.rank_on_fit(by):
                best, chosen[index] = trial, 1
                for key, mean in soup.items():
                    mean.copy_(tensors[key])
        return best
