"""What abstaining gains, and whether a calibrated model keeps its promises."""

from typing import Any

import torch
from torch import Tensor

from branchify.metrics.abstaining import accepted_at_risk, aurc, risk_coverage
from branchify.metrics.classification import binned, mean_gap
from branchify.metrics.intervals import LEVEL, share_interval
from branchify.metrics.scorers.base import Row, Tally

_CURVE_POINTS = 100
_ROUNDING = 1e-3  # in standard deviations, between two engines that run one model


def abstaining_scores(confidence: Tensor, errors: Tensor, risk: float) -> Row:
    """`errors` is True for each wrong answer, or each image's loss."""
    accepted, risks = risk_coverage(confidence, errors)
    shares = torch.linspace(0, 1, _CURVE_POINTS + 1, dtype=accepted.dtype)[1:]
    shown = torch.searchsorted(accepted, shares - 1e-9).unique()
    scores: Row = {
        "aurc": aurc(confidence, errors),
        "random_aurc": errors.double().mean().item(),
        "best_aurc": aurc(-errors.double(), errors),
        "risk_coverage": {"accepted": accepted[shown].tolist(), "risk": risks[shown].tolist()},
    }
    if errors.dtype == torch.bool:
        scores |= {"risk": risk, "accepted_at_risk": accepted_at_risk(confidence, errors, risk)}
    return scores


def calibrated_scores(decisions: Tally, promised: dict[str, Any]) -> Row:
    def mean(name: str) -> float:
        return decisions[name].double().mean().item()

    accepted_errors = decisions["error"][decisions["accept"]]
    accepts_any = len(accepted_errors) > 0
    return {
        "nll": mean("nll"),
        "ece": mean_gap(*binned(decisions["confidence"], decisions["accuracy"])),
        "brier": mean("brier"),
        "accepted": mean("accept"),
        "unknown": 1 - mean("known") if "known" in decisions else None,
        "unknown_interval": share_interval(~decisions["known"]) if "known" in decisions else None,
        "promised_unknown": promised.get("turn_away"),
        "most_unknown": 1 - _least_share(1 - (promised.get("turn_away") or 0), promised),
        "risk": accepted_errors.double().mean().item() if accepts_any else None,
        "risk_interval": share_interval(accepted_errors) if accepts_any else None,
        "promised_risk": promised.get("risk"),
        "coverage": mean("covered"),
        "coverage_interval": share_interval(decisions["covered"]),
        "promised_coverage": promised.get("coverage"),
        "least_coverage": _least_share(promised.get("coverage"), promised),
        "set_size": mean("set_size"),
        "on_calibration_data": _is_calibration_data(decisions["novelty"], promised),
    }


def _least_share(share: float | None, promised: dict[str, Any]) -> float:
    """A share is promised on average. One calibration's own is drawn from a beta distribution around it."""
    from scipy.stats import beta

    if not share or share == 1:
        return share or 0.0
    draws = promised["inputs"] + 1
    return float(beta.ppf(LEVEL / 2, share * draws, (1 - share) * draws))


def _is_calibration_data(novelty: Tensor, promised: dict[str, Any]) -> bool:
    """For inputs that came as tensors: there alone the novelty has the recorded mean and deviation."""
    deviation, mean = torch.std_mean(novelty.double(), correction=0)
    own_mean, own_deviation = promised.get("novelty", (0, 1))
    is_alike = max(abs(mean.item() - own_mean), abs(deviation.item() - own_deviation)) < _ROUNDING
    return is_alike and len(novelty) == promised.get("inputs")
