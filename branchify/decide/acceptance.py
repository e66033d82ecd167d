"""Which inputs are known, and which of those are accepted. Each validation input has one of three jobs.

A random part shapes the sureness. Of the others, the most novel few set the threshold for `known`. Given
that threshold, the rest are a random sample of the known inputs, and test the risk.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

import torch
from torch import Tensor

from branchify._utils.rows import by_rows
from branchify.decide import risk as risk_control
from branchify.decide.unknown import count_to_turn_away, fit_known_features, mean_and_spread
from branchify.nn.known_features import KnownFeatures
from branchify.nn.predictor import unfamiliarity

_SHAPING_SHARE, _MOST_FOR_SHAPING = 0.15, 1000
_LEAST_ENERGY = 0.05  # log-probabilities have none, up to rounding
_TIES = 1e-3  # in standard deviations: two engines round one input's novelty differently


@dataclass(frozen=True)
class Sureness:
    """The score that the shaping inputs chose, and each input's."""

    kind: str
    temperature: float
    values: Tensor


@dataclass(frozen=True)
class Novelty:
    """How it is measured, and each input's, in standard deviations."""

    known_features: KnownFeatures | None
    mean: float
    std: float
    values: Tensor


@dataclass(frozen=True)
class Acceptance:
    sureness: Sureness
    novelty: Novelty
    known_threshold: float  # infinite if every input is known
    turned_away: float  # the chance that a known input is taken for unknown
    accept_threshold: float = -inf  # infinite if nothing can be accepted

    @property
    def share(self) -> float:
        is_known = self.novelty.values <= self.known_threshold
        return (is_known & (self.sureness.values >= self.accept_threshold)).double().mean().item()


class Evidence:
    """A model's answers on validation data, from which the thresholds for any risk can be fitted."""

    def __init__(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> None:
        self.logits, self.labels, self.features = logits, labels, features
        self.is_wrong = logits.argmax(1) != labels
        self.has_energy = bool(by_rows(lambda some: some.logsumexp(1), logits).abs().max() > _LEAST_ENERGY)
        self.energy = by_rows(lambda some: unfamiliarity(some, 1.0, self.has_energy), logits)
        # At random, since validation data is often sorted by class.
        self._order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self._sureness: dict[int, Sureness] = {}

    def acceptance(self, risk: float | None, turn_away: float | None) -> Acceptance:
        needed = 1 if risk is None else risk_control.fewest_inputs(risk)
        shaping, others = self._order.tensor_split([self._count_for_shaping(needed)])
        if len(shaping) not in self._sureness:
            self._sureness[len(shaping)] = self._shaped(shaping)
        sureness, novelty = self._sureness[len(shaping)], self._novelty

        count = max(min(count_to_turn_away(len(others), turn_away), len(others) - needed), 0)
        by_novelty = others[novelty.values[others].argsort(descending=True, stable=True)]
        threshold = novelty.values[by_novelty[count - 1]].item() + _TIES if count else inf
        acceptance = Acceptance(sureness, novelty, threshold, count / (len(others) + 1))
        if risk is None:
            return acceptance
        proven = risk_control.proven_threshold(
            sureness.values, self.is_wrong, shaping, by_novelty[count:], risk
        )
        return replace(acceptance, accept_threshold=proven)

    def novelty_as_predicted(self) -> Tensor:
        """What the predictor will give these very inputs, some of which it holds."""
        known = self._novelty.known_features
        if known is None or self.features is None:
            return self._novelty.values
        return (by_rows(known, self.features, self.energy) - self._novelty.mean) / self._novelty.std

    def _count_for_shaping(self, needed: int) -> int:
        """Twice what the risk needs is kept to test it, since only the accepted inputs count there."""
        count = len(self.labels)
        return max(min(round(_SHAPING_SHARE * count), _MOST_FOR_SHAPING, count - 2 * needed), 0)

    def _shaped(self, shaping: Tensor) -> Sureness:
        kind, temperature = risk_control.choose_score(self.logits[shaping], self.labels[shaping])
        return Sureness(kind, temperature, risk_control.scores_of(self.logits, kind, temperature))

    @cached_property
    def _novelty(self) -> Novelty:
        known, values = None, self.energy
        if self.features is not None:
            known, values = fit_known_features(self.features, self.energy, self._order)
        mean, std = mean_and_spread(values)
        return Novelty(known, mean, std, (values - mean) / std)
