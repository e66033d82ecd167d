"""From every stage's answers to the cheapest thresholds that keep within the allowed drop.

A stage's threshold is its own unit of doubt times one level of caution that all stages share. With enough
inputs, a third chooses the route and the units, and the rest tests the levels from the most cautious down,
until one fails. That spends the 5% chance of a broken promise once (Learn then Test, arXiv 2110.01052).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from typing import Any

import torch
from torch import Tensor

from branchify.decide.exit_routes import Route
from branchify.decide.risk import CONFIDENCE, fewest_inputs
from branchify.metrics.classification import calibrating_temperature
from branchify.nn.early_exit import margin

# As the log-odds that an input which leaves keeps its answer.
_CAUTIONS = torch.cat([torch.tensor([inf]), torch.logspace(1.5, -1.5, 200), torch.zeros(1)])
_MOST_MACS = 0.9  # a smaller saving is lost to the routing, and to engines' higher cost for each small layer
_MACS_OF_A_STAGE = 0.02  # what a further stage must save to be worth having
_SHARES = torch.linspace(0, 0.5, 26)

LogitsOf = Callable[[Route], Iterable[Tensor]]  # each stage's class logits, for every input


@dataclass(frozen=True)
class Choice:
    route: Route
    thresholds: tuple[float, ...]
    figures: dict[str, Any]  # on all the inputs


def choose_exits(
    macs: Mapping[Route, Sequence[float]],
    logits_of: LogitsOf,
    labels: Tensor | None,
    may_test: Tensor,
    max_drop: float,
) -> Choice:
    """The model's own path if no route pays. `may_test` marks the inputs that a bound may rest on."""
    can_bound = max_drop > 0 and int(may_test.sum()) >= fewest_inputs(max_drop) and not may_test.all()
    tuning = ~may_test if can_bound else torch.ones_like(may_test)
    (whole,) = logits_of(Route())
    judge = _Judge(whole[tuning], None if labels is None else labels[tuning])

    def estimated(route: Route) -> tuple[float, Route, Tensor, int]:
        logits = [stage[tuning] for stage in logits_of(route)]
        units = judge.units(logits)
        trial = _Trial(logits, units, macs[route], judge.labels)
        # Luck on a few inputs can hide a loss. The models' own probabilities give a steadier figure.
        drops = torch.maximum(trial.drop, trial.mean(judge.expected_losses(logits, units)))
        level = int(trial.macs.masked_fill(drops > max_drop + 1e-9, inf).argmin())
        return trial.macs[level].item() + _MACS_OF_A_STAGE * len(units), route, units, level

    routes = (estimated(route) for route in macs if route != Route())
    _, route, units, level = min(routes, key=lambda found: found[0], default=estimated(Route()))
    logits = list(logits_of(route))
    if can_bound:
        tested = None if labels is None else labels[may_test]
        bounds = _Trial([stage[may_test] for stage in logits], units, macs[route], tested).bounds()
        level = len(list(takewhile(lambda bound: bound <= max_drop, bounds[1:])))
    trial = _Trial(logits, units, macs[route], labels)
    if trial.macs[level] > _MOST_MACS:
        route, trial = Route(), _Trial([whole], units[:0], macs[Route()], labels)
    figures = {"pays": route != Route(), "is_bound": can_bound or route == Route()} | trial.figures(level)
    return Choice(route, tuple(trial.thresholds[level].tolist()), figures)


class _Trial:
    """What a route does at each level of caution. Without labels, the last stage's answers stand in."""

    def __init__(
        self, logits: Sequence[Tensor], units: Tensor, macs: Sequence[float], labels: Tensor | None
    ) -> None:
        self._stage_macs, self._has_labels = macs, labels is not None
        self.thresholds = _CAUTIONS[:, None] * units
        margins = torch.stack([margin(stage) for stage in logits])[:-1]
        self._exits = (~(margins >= self.thresholds[..., None])).cumprod(1, dtype=torch.uint8).sum(1)
        predicted = torch.stack([stage.argmax(1) for stage in logits])
        self._agrees = predicted == predicted[-1]
        self._right = self._agrees if labels is None else predicted == labels
        self._lost, self._won = (
            self.mean(changed) for changed in (self._right[-1] & ~self._right, ~self._right[-1] & self._right)
        )
        self.drop = self._lost - self._won
        self.macs = torch.tensor(macs, dtype=torch.float64)[self._exits].mean(1)

    def mean(self, values: Tensor) -> Tensor:
        """From (stages, inputs) to (levels,): each input counts at the stage where it leaves."""
        return values.gather(0, self._exits).double().mean(1)

    def bounds(self) -> list[float]:
        count = self._exits.shape[1]
        found: list[float] = drop_bound(
            (self._lost * count).round(), (self._won * count).round(), count
        ).tolist()
        return found

    def figures(self, level: int) -> dict[str, Any]:
        exits, accuracies = (
            self._exits[level],
            (self.mean(self._right)[level], self._right[-1].double().mean()),
        )
        accuracy, whole = (value.item() if self._has_labels else None for value in accuracies)
        return {
            "inputs": len(exits),
            "exits": (exits.bincount(minlength=len(self._stage_macs)).double() / len(exits)).tolist(),
            "agreement": self.mean(self._agrees)[level].item(),
            "accuracy": accuracy,
            "ensemble_accuracy": whole,
            "macs": self.macs[level].item(),
            "worst_macs": self._stage_macs[-1],
        }


def drop_bound(lost: Tensor, won: Tensor, count: int) -> Tensor:
    """From the answers that turned wrong and right, the most that accuracy falls, with 95% confidence.

    The exact limits of the two shares are joined by their distances from the estimates.
    """
    from scipy.stats import beta

    most_lost = torch.as_tensor(beta.ppf(CONFIDENCE, lost + 1, count - lost)).nan_to_num(1)
    least_won = torch.as_tensor(beta.ppf(1 - CONFIDENCE, won, count - won + 1)).nan_to_num(0)
    above, below = most_lost - lost / count, won / count - least_won
    opposition = (lost * won / ((count - lost) * (count - won)).clamp_min(1)).sqrt()  # no input does both
    return (lost - won) / count + (above**2 + below**2 + 2 * opposition * above * below).sqrt()


class _Judge:
    """Says from the logits how likely a stage's answer is to be worse than the whole model's."""

    def __init__(self, whole: Tensor, labels: Tensor | None) -> None:
        self.labels, self._predicted = labels, whole.argmax(1)
        self._temperature = 1.0 if labels is None else calibrating_temperature(whole, labels)

    def units(self, logits: Sequence[Tensor]) -> Tensor:
        """For each stage but the last, the margin that adds one to the log-odds that its answer stays."""

        def unit(stage: Tensor) -> float:
            margins, changes = margin(stage), stage.argmax(1) != self._predicted
            return calibrating_temperature(
                torch.stack([margins, torch.zeros_like(margins)], 1), changes.long()
            )

        return torch.tensor([unit(stage) for stage in logits[:-1]])

    def expected_losses(self, logits: Sequence[Tensor], units: Tensor) -> Tensor:
        """(stages, inputs). Without labels, the chance that the answer changes."""
        *early, whole = logits
        losses = [
            torch.sigmoid(-margin(stage) / unit)
            if self.labels is None
            else self._loss(stage, whole, self.labels)
            for stage, unit in zip(early, units, strict=True)
        ]
        return torch.stack([*losses, torch.zeros(len(whole))])

    def _loss(self, stage: Tensor, whole: Tensor, labels: Tensor) -> Tensor:
        """Where a sure stage contradicts the model, the model is often wrong. So both get a say."""
        classes = torch.stack([labels, self._predicted, stage.argmax(1)], 1)
        own, other = ((logits / self._temperature).softmax(1).gather(1, classes) for logits in (whole, stage))
        mixed = torch.lerp(own, other, _SHARES[:, None, None])
        likelihoods = mixed[..., 0].clamp_min(1e-6).log().sum(1)
        # The stage gets the least share that is within one standard error of the likeliest.
        probs = mixed[(likelihoods >= likelihoods.max() - 0.5).int().argmax()]
        return probs[:, 1] - probs[:, 2]
