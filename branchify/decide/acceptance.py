"""Which inputs are known, and which of those are accepted. Each validation input has one of three jobs.

A random part shapes the two scores. Of the others, the most novel few set the threshold for `known`. Given
that threshold, the rest are a random sample of the known inputs, and test the risk.
"""

from dataclasses import dataclass, replace
from math import inf

import torch
from torch import Tensor

from branchify._utils.rows import by_rows
from branchify.decide import risk as risk_control
from branchify.decide.unknown import FEWEST_KNOWN, count_to_turn_away, fit_known_features, mean_and_spread
from branchify.nn.known_features import KnownFeatures
from branchify.nn.predictor import unfamiliarity

_SHAPING_SHARE, _MOST_FOR_SHAPING = 0.15, 1000
# Distances need some dozens of known inputs, so with features a small set gives up to a quarter.
_SCARCE_KNOWN, _AMPLE_KNOWN = 20, 128
_LEAST_ENERGY = 0.05  # log-probabilities have none, up to rounding
_TIES = 1e-3  # in standard deviations: two engines round one input's novelty differently


@dataclass(frozen=True)
class Scores:
    """What the shaping inputs chose, and each input's two scores."""

    kind: str
    temperature: float
    sureness: Tensor
    known_features: KnownFeatures | None
    novelty_mean: float
    novelty_std: float
    novelty: Tensor


@dataclass(frozen=True)
class Acceptance:
    scores: Scores
    known_threshold: float  # infinite if every input is known
    turned_away: float  # the chance that a known input is taken for unknown
    accept_threshold: float = -inf  # infinite if nothing can be accepted

    @property
    def share(self) -> float:
        is_known = self.scores.novelty <= self.known_threshold
        return (is_known & (self.scores.sureness >= self.accept_threshold)).double().mean().item()


class Evidence:
    """A model's answers on validation data, from which the thresholds for any risk can be fitted."""

    def __init__(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> None:
        self.logits, self.labels, self.features = logits, labels, features
        self.is_wrong = logits.argmax(1) != labels
        self.has_energy = bool(by_rows(lambda some: some.logsumexp(1), logits).abs().max() > _LEAST_ENERGY)
        # At random, since validation data is often sorted by class.
        self._order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self._scores: dict[int, Scores] = {}

    def acceptance(self, risk: float | None, turn_away: float | None) -> Acceptance:
        needed = 1 if risk is None else risk_control.fewest_inputs(risk)
        shaping, others = self._order.tensor_split([self._count_for_shaping(needed)])
        if len(shaping) not in self._scores:
            self._scores[len(shaping)] = self._shaped(shaping, others)
        scores = self._scores[len(shaping)]

        count = max(min(count_to_turn_away(len(others), turn_away), len(others) - needed), 0)
        by_novelty = others[scores.novelty[others].argsort(descending=True, stable=True)]
        threshold = scores.novelty[by_novelty[count - 1]].item() + _TIES if count else inf
        acceptance = Acceptance(scores, threshold, count / (len(others) + 1))
        if risk is None:
            return acceptance
        proven = risk_control.proven_threshold(
            scores.sureness, self.is_wrong, shaping, by_novelty[count:], risk
        )
        return replace(acceptance, accept_threshold=proven)

    def _count_for_shaping(self, needed: int) -> int:
        count = len(self.labels)
        wanted, spare = min(round(_SHAPING_SHARE * count), _MOST_FOR_SHAPING), count - 2 * needed
        if self.features is not None:
            wanted = max(wanted, min(count // 4, _AMPLE_KNOWN))
            spare = max(spare, min((count - needed) // 2, _SCARCE_KNOWN))
        return max(min(wanted, spare), 0)

    def _shaped(self, shaping: Tensor, others: Tensor) -> Scores:
        kind, temperature = risk_control.choose_score(self.logits[shaping], self.labels[shaping])
        novelty = by_rows(lambda some: unfamiliarity(some, 1.0, self.has_energy), self.logits)
        known = None
        if self.features is not None and len(shaping) >= FEWEST_KNOWN:
            known = fit_known_features(self.features[shaping], novelty[shaping])
            novelty = by_rows(known, self.features, novelty)
        mean, std = mean_and_spread(novelty[others])  # which changes no input's rank
        sureness = risk_control.scores_of(self.logits, kind, temperature)
        return Scores(kind, temperature, sureness, known, mean, std, (novelty - mean) / std)
