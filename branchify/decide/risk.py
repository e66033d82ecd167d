"""The threshold above which the error rate is provably low: Learn then Test (arXiv 2110.01052).

A small part of the data chooses the score, the thresholds to try and the order to try them in. The rest tests
them, so no label both shapes a hypothesis and confirms it.
"""

from math import ceil, inf, log, log1p

import torch
from torch import Tensor

from branchify._utils.rows import by_rows
from branchify.metrics.classification import calibrating_temperature
from branchify.nn.predictor import SCORES, ranking_score

CONFIDENCE = 0.95
_FEWEST_FOR_A_CHOICE = 100  # with fewer, a fitted temperature or a chosen score is mostly noise
_THRESHOLDS = 200
# A run of tests ends at its first failure, which chance can cause. So there are three runs, which start at
# these multiples of the most promising share, each with its part of the 5% chance of a broken promise.
_STARTS = ((0.3, 0.3), (0.7, 0.4), (1.2, 0.3))


def fewest_inputs(risk: float) -> int:
    """How many right answers in a row it takes to prove the risk."""
    return ceil(log(1 - CONFIDENCE) / log1p(-risk))


def proven_threshold(scores: Tensor, wrong: Tensor, tuning: Tensor, testing: Tensor, risk: float) -> float:
    """Infinite if nothing can be accepted. `tuning` and `testing` index two parts of the data."""
    thresholds, levels = _plan_tests(scores[tuning], wrong[tuning], risk, len(testing))
    return _lowest_proven(thresholds, _p_values(scores[testing], wrong[testing], thresholds, risk), levels)


def choose_score(logits: Tensor, labels: Tensor) -> tuple[str, float]:
    """The score that ranks errors last, and the temperature at which it is taken."""
    wrong = logits.argmax(1) != labels
    if len(labels) < _FEWEST_FOR_A_CHOICE or not wrong.any():
        return SCORES[0], 1.0
    temperature = calibrating_temperature(logits, labels)

    def mean_risk(score: str) -> float:
        return _running_risk(scores_of(logits, score, temperature), wrong).mean().item()

    return min(SCORES, key=mean_risk), temperature


def scores_of(logits: Tensor, score: str, temperature: float) -> Tensor:
    return by_rows(lambda some: ranking_score(some / temperature, score), logits)


def _running_risk(scores: Tensor, wrong: Tensor) -> Tensor:
    """The error rate of the best input, of the best two, and so on."""
    errors = wrong[scores.argsort(descending=True, stable=True)].double().cumsum(0)
    return errors / torch.arange(1, len(errors) + 1)


def _plan_tests(scores: Tensor, wrong: Tensor, risk: float, testing: int) -> tuple[Tensor, Tensor]:
    """Falling thresholds, the last of which accepts everything, and the significance that each is given."""
    if not len(scores):
        return torch.tensor([-inf]), torch.tensor([1 - CONFIDENCE]).double()
    shares = torch.arange(1, _THRESHOLDS + 1) / _THRESHOLDS
    thresholds = scores.quantile(1 - shares)
    thresholds[-1] = -inf

    # The evidence that each threshold should give, in standard deviations.
    rates = _running_risk(scores, wrong)[(shares * len(scores)).ceil().long().clamp(1, len(scores)) - 1]
    evidence = (risk - rates) * shares.sqrt()
    fewest_share = min(1.5 * fewest_inputs(risk) / testing, 1)
    promising = shares[evidence.masked_fill(shares < fewest_share, -inf).argmax()].item()

    levels = torch.zeros(_THRESHOLDS, dtype=torch.float64)
    for multiple, part in _STARTS:
        share = min(max(multiple * promising, fewest_share), 1)
        levels[ceil(share * _THRESHOLDS - 1e-3) - 1] += part * (1 - CONFIDENCE)
    return thresholds, levels


def _p_values(scores: Tensor, wrong: Tensor, thresholds: Tensor, risk: float) -> Tensor:
    """For each threshold, the chance of so few errors above it if their true rate were `risk`."""
    from scipy.stats import binom

    def count_above(values: Tensor) -> Tensor:
        return len(values) - torch.searchsorted(values.sort().values, thresholds)

    return torch.from_numpy(binom.cdf(count_above(scores[wrong]), count_above(scores), risk))


def _lowest_proven(thresholds: Tensor, p_values: Tensor, levels: Tensor) -> float:
    """Wiens's fallback procedure: a test that passes hands its significance on to the next."""
    proven, carried = inf, 0.0
    for threshold, p_value, level in zip(
        thresholds.tolist(), p_values.tolist(), levels.tolist(), strict=True
    ):
        carried += level
        if carried and p_value <= carried:
            proven = threshold
        else:
            carried = 0.0
    return proven
