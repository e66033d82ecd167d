"""Fit every way to combine checkpoints on one part of the data, and score it on another."""

import warnings
from pathlib import Path
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_choice, check_count
from branchify.core.batches import Batches, repeatable
from branchify.core.norms import batch_norms
from branchify.core.task import Task, TaskKind
from branchify.errors import BranchifyError
from branchify.stacking.checkpoints import Checkpoints, put
from branchify.stacking.combine import build_average
from branchify.stacking.comparison import Candidate, Comparison
from branchify.stacking.listing import MAX_CHECKPOINTS, Paths, list_files
from branchify.stacking.matching import slots
from branchify.stacking.outputs import halved, in_parts, run_checked, task_on
from branchify.stacking.predicting import predictions
from branchify.stacking.reading import common_loss, have_losses
from branchify.stacking.scores import RunningScores, Scores
from branchify.stacking.weighting import RULE_BY_LABEL, normalised, pruned, weights

LOSSES = ("recorded", "training", "validation")
CRITERIA = ("accuracy", "nll")
_ROUNDING = 1e-4
_NEAR_CHANCE = 0.05  # of the way from a constant guess to no errors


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
        val: Held-out (inputs, labels) batches in a fixed order, on which everything is fitted.
        test: The batches to score on. Without them, half of `val` is kept back for that.
        train: Shuffled training batches. With them, averages are also tried with refreshed norms.
        losses: What the paper's rules weigh. By default the recorded ones if every file has one.
        budget: The most members of the "stack-budget" candidate.
        by: What "best" means, also for the single checkpoint and the greedy soup. Masks are as accurate as
            their Dice, and numbers always go by their RMSE.
        ignore_index: The label of pixels or tags that do not count.

    The other arguments are those of `stack`.
    """
    check_count("budget", budget, MAX_CHECKPOINTS)
    check_choice("by", by, CRITERIA)
    if losses is not None and check_choice("losses", losses, LOSSES) == "training" and train is None:
        raise BranchifyError("Training losses need the training data. Pass it, or choose other losses.")
    val, test, train = repeatable(val), *(None if d is None else repeatable(d) for d in (test, train))
    checkpoints = Checkpoints(model, ema, key)
    recorded = {c.path: c.losses for c in checkpoints.distinct(list_files(paths))}
    files = list(recorded)
    losses = losses or ("recorded" if have_losses(list(recorded.values())) else "validation")
    values = common_loss(files, list(recorded.values())) if losses == "recorded" else None

    shown = task_on(checkpoints, files[0], val, task, ignore_index)
    trial = _Trial(checkpoints, files, shown, val, test)
    if values is None:
        values = (
            [s.loss for s in trial.members_on_fit] if losses == "validation" else trial.losses_on(train or ())
        )
    tau = trial.fit.fit_tau(values)
    rules = {label: pruned(weights(values, rule, tau)) for label, rule in RULE_BY_LABEL.items()}
    rules |= {"fitted": trial.fit.fit_weights(), "budget": trial.fit.fit_weights(budget)}
    order = sorted(range(len(files)), key=lambda index: trial.members_on_fit[index].rank(by))
    candidates = [trial.mixed("single", torch.eye(len(files))[order[0]])]
    candidates += [trial.mixed(f"stack-{name}", shares) for name, shares in rules.items()]
    for refresh in [None, train] if train is not None and batch_norms(checkpoints.model) else [None]:
        candidates += [trial.averaged(name, rules[name], refresh) for name in ("equal", "temperature")]
    candidates.append(trial.greedy_soup(order, by))
    if shown.kind == "multiclass" and trial.scored.labels.ndim == 1:
        _warn_if_at_chance(candidates[0], trial.scored.labels)
    _warn_of_bad_averages(candidates, [scores.loss for scores in trial.members_on_scored])
    sizes = len(trial.fit.labels), len(trial.scored.labels)
    return Comparison(tuple(files), tuple(candidates), by, losses, tau, *sizes, checkpoints, train, shown)


def score_as_compared(model: nn.Module, task: Task, val: Batches, test: Batches | None) -> Scores:
    """Of any model, on the samples that `compare` scores its candidates on."""
    if test is not None:
        return RunningScores(task, predictions(model, test, task)).scores()
    predicted, labels = (torch.cat(parts) for parts in zip(*predictions(model, val, task), strict=True))
    is_scored = ~_every_second(labels)
    return RunningScores(task, [(predicted[is_scored], labels[is_scored])]).scores()


class _Trial:
    def __init__(
        self, checkpoints: Checkpoints, files: list[Path], task: Task, val: Batches, test: Batches | None
    ) -> None:
        self.checkpoints, self.files, self.task, self.val, self.test = checkpoints, files, task, val, test
        self.fit = run_checked(checkpoints, files, val, task)
        if test is not None:
            self.scored = run_checked(checkpoints, files, test, task)
        else:
            self.is_fit = _every_second(self.fit.labels)
            self.fit, self.scored = halved(self.fit, self.is_fit)
        self.members_on_fit, self.members_on_scored = (
            [RunningScores(task, in_parts(outputs, alone)).scores() for alone in torch.eye(len(files))]
            for outputs in (self.fit, self.scored)
        )

    def losses_on(self, data: Batches) -> list[float]:
        model = self.checkpoints.blank()
        return [
            self._score_on(put(model, self.checkpoints.read(file).state), data).loss for file in self.files
        ]

    def mixed(self, name: str, shares: Tensor) -> Candidate:
        scores = RunningScores(self.task, in_parts(self.scored, shares)).scores()
        return Candidate(**vars(scores), name=name, weights=tuple(shares.tolist()), averaged=False)

    def averaged(self, rule: str, shares: Tensor, refresh: Batches | None) -> Candidate:
        by_file = {file: share for file, share in zip(self.files, shares.tolist(), strict=True) if share}
        _, scores = self._score_model(build_average(self.checkpoints, by_file, refresh)[0])
        name = f"average-{rule}{'' if refresh is None else '-refreshed'}"
        return Candidate(
            **vars(scores),
            name=name,
            weights=tuple(shares.tolist()),
            averaged=True,
            refreshed=refresh is not None,
        )

    def greedy_soup(self, order: list[int], by: str) -> Candidate:
        """Best first, a checkpoint joins the equal average if that improves it (Wortsman et al., 2022)."""
        model = put(self.checkpoints.blank(), self.checkpoints.read(self.files[order[0]]).state)
        soup = {name: slot.clone() for name, slot in slots(model).items() if slot.is_floating_point()}
        chosen = torch.eye(len(order))[order[0]]
        best, scores = self.members_on_fit[order[0]], self.members_on_scored[order[0]]
        for index in order[1:]:
            trial = slots(put(model, self.checkpoints.read(self.files[index]).state))
            for name, mean in soup.items():
                trial[name].add_(mean, alpha=int(chosen.sum())).div_(int(chosen.sum()) + 1)
            on_fit, on_scored = self._score_model(model)
            if on_fit.rank(by) < best.rank(by):
                best, scores, chosen[index] = on_fit, on_scored, 1
                for name, mean in soup.items():
                    mean.copy_(trial[name])
        shares = tuple(normalised(chosen).tolist())
        return Candidate(**vars(scores), name="average-greedy", weights=shares, averaged=True)

    def _score_on(self, model: nn.Module, data: Batches) -> Scores:
        return RunningScores(self.task, predictions(model, data, self.task)).scores()

    def _score_model(self, model: nn.Module) -> tuple[Scores, Scores]:
        """On the samples that are fitted on, and on those that are scored."""
        if self.test is not None:
            return self._score_on(model, self.val), self._score_on(model, self.test)
        on_fit, on_scored, remaining = RunningScores(self.task), RunningScores(self.task), self.is_fit
        for predicted, labels in predictions(model, self.val, self.task):
            is_fit, remaining = remaining[: len(labels)], remaining[len(labels) :]
            on_fit.add(predicted[is_fit], labels[is_fit])
            on_scored.add(predicted[~is_fit], labels[~is_fit])
        return on_fit.scores(), on_scored.scores()


def _every_second(labels: Tensor) -> Tensor:
    """Of each class, if the samples have one class each."""
    if len(labels) < 2:
        raise BranchifyError("One held-out sample cannot be divided to fit on and score on. Add more.")
    positions = labels.argsort(stable=True).argsort() if labels.ndim == 1 else torch.arange(len(labels))
    return positions % 2 == 0


def _warn_if_at_chance(single: Scores, labels: Tensor) -> None:
    commonest = float(labels.unique(return_counts=True)[1].max()) / len(labels)
    if (single.accuracy or 0) <= commonest + _NEAR_CHANCE * (1 - commonest):
        warnings.warn(
            f"The best checkpoint's accuracy, {single.accuracy:.2f}, is near that of a constant guess. "
            "Check that the input size, mean, deviation and class order are those of training.",
            stacklevel=3,
        )


def _warn_of_bad_averages(candidates: list[Candidate], member_losses: list[float]) -> None:
    def is_worse(average: Candidate) -> bool:
        of_members = fmean(member_losses, average.weights)
        return not average.loss <= of_members + _ROUNDING * max(of_members, 1)

    worse = [candidate for candidate in candidates if candidate.averaged and is_worse(candidate)]
    if worse:
        cause = (
            "Norms must be refreshed on shuffled batches that are like those of training."
            if all(candidate.refreshed for candidate in worse)
            else "Averaging needs checkpoints that lie close together in one run; a stack does not."
        )
        names = " and ".join(candidate.name for candidate in worse)
        warnings.warn(
            f"The average is worse than its members, by its loss, in {names}. {cause}", stacklevel=3
        )
