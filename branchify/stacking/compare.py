"""Fit every way to combine checkpoints on one part of the data, and score it on another."""

import warnings
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor, nn

from branchify import metrics
from branchify._utils.checks import check_choice, check_count
from branchify.errors import BranchifyError
from branchify.nn.batches import Batches, predict, repeatable
from branchify.nn.norms import batch_norms
from branchify.stacking.checkpoints import Checkpoints, put
from branchify.stacking.combine import build_average
from branchify.stacking.comparison import Candidate, Comparison, Scores
from branchify.stacking.listing import MAX_CHECKPOINTS, Paths, list_files
from branchify.stacking.matching import slots
from branchify.stacking.outputs import Outputs, run_checked
from branchify.stacking.reading import common_loss, have_losses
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
        by: What "best" means, also for the single checkpoint and the greedy soup.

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

    trial = _Trial(checkpoints, files, val, test)
    if values is None:
        values = trial.fit.losses().tolist() if losses == "validation" else trial.losses_on(train or ())
    tau = trial.fit.fit_tau(values)
    rules = {label: pruned(weights(values, rule, tau)) for label, rule in RULE_BY_LABEL.items()}
    rules |= {"fitted": trial.fit.fit_weights(), "budget": trial.fit.fit_weights(budget)}
    order = sorted(range(len(files)), key=lambda index: _of_member(trial.fit, index).rank(by))
    candidates = [trial.mixed("single", torch.eye(len(files))[order[0]])]
    candidates += [trial.mixed(f"stack-{name}", shares) for name, shares in rules.items()]
    for refresh in [None, train] if train is not None and batch_norms(checkpoints.model) else [None]:
        candidates += [trial.averaged(name, rules[name], refresh) for name in ("equal", "temperature")]
    candidates.append(trial.greedy_soup(order, by))
    _warn_if_at_chance(candidates[0], trial.scored.labels)
    _warn_of_bad_averages(candidates, trial.scored)
    sizes = len(trial.fit.labels), len(trial.scored.labels)
    return Comparison(tuple(files), tuple(candidates), by, losses, tau, *sizes, checkpoints, train)


@dataclass(frozen=True)
class _Joined:
    parts: tuple[Batches, ...]

    def __iter__(self) -> "chain[object]":
        return chain(*self.parts)


class _Trial:
    def __init__(
        self, checkpoints: Checkpoints, files: list[Path], val: Batches, test: Batches | None
    ) -> None:
        self.checkpoints, self.files = checkpoints, files
        self.data = _Joined((val,) if test is None else (val, test))
        self.fit = self.scored = run_checked(checkpoints, files, val)
        count = len(self.fit.labels)
        if test is not None:
            self.scored = run_checked(checkpoints, files, test)
            self.is_fit = torch.arange(count + len(self.scored.labels)) < count
        elif count < 2:
            raise BranchifyError("One held-out sample cannot be divided to fit on and score on. Add more.")
        else:
            # Every second sample of each class.
            self.is_fit = self.fit.labels.argsort(stable=True).argsort() % 2 == 0
            self.fit, self.scored = self.fit.subset(self.is_fit), self.fit.subset(~self.is_fit)

    def losses_on(self, data: Batches) -> list[float]:
        model = self.checkpoints.blank()
        outputs = (predict(put(model, self.checkpoints.read(file).state), data) for file in self.files)
        return [float(nn.functional.nll_loss(*output)) for output in outputs]

    def mixed(self, name: str, shares: Tensor) -> Candidate:
        scores = _score(self.scored.probs(shares), self.scored.labels)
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
        best, scores = (_of_member(outputs, order[0]) for outputs in (self.fit, self.scored))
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

    def _score_model(self, model: nn.Module) -> tuple[Scores, Scores]:
        log_probs, labels = predict(model, self.data)
        on_fit, on_scored = (
            _score(log_probs[m].double().exp(), labels[m]) for m in (self.is_fit, ~self.is_fit)
        )
        return on_fit, on_scored


def _score(probs: Tensor, labels: Tensor) -> Scores:
    return Scores(*(measure(probs, labels) for measure in (metrics.accuracy, metrics.nll, metrics.ece)))


def _of_member(outputs: Outputs, index: int) -> Scores:
    return _score(outputs.log_probs[index].double().exp(), outputs.labels)


def _warn_if_at_chance(single: Candidate, labels: Tensor) -> None:
    commonest = float(labels.bincount().max()) / len(labels)
    if single.accuracy <= commonest + _NEAR_CHANCE * (1 - commonest):
        warnings.warn(
            f"The best checkpoint's accuracy, {single.accuracy:.2f}, is near that of a constant guess. "
            "Check that the input size, mean, deviation and class order are those of training.",
            stacklevel=3,
        )


def _warn_of_bad_averages(candidates: list[Candidate], scored: Outputs) -> None:
    members = [_of_member(scored, index).nll for index in range(len(scored.paths))]
    worse = [c for c in candidates if c.averaged and c.nll > fmean(members, c.weights) + _ROUNDING]
    if worse:
        cause = (
            "Norms must be refreshed on shuffled batches that are like those of training."
            if all(candidate.refreshed for candidate in worse)
            else "Averaging needs checkpoints that lie close together in one run; a stack does not."
        )
        names = " and ".join(candidate.name for candidate in worse)
        warnings.warn(f"The average is worse than its members, by NLL, in {names}. {cause}", stacklevel=3)
