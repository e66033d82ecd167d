"""Accuracy, calibration, diversity and uncertainty.

`probs` is (B, classes) and `member_probs` is (N, B, classes), both after softmax. `labels` is (B,).
Tensors on any device and NumPy arrays are accepted, and results are on the CPU.
"""

from branchify.metrics.abstaining import accepted_at_risk, aurc, fpr_at_recall, novelty_auroc, risk_coverage
from branchify.metrics.classification import (
    accuracy,
    brier,
    cosine_similarity,
    disagreement,
    ece,
    entropy,
    fit_temperature,
    member_accuracy,
    mutual_information,
    nll,
    reliability,
)
from branchify.metrics.members import pairwise_dice, spread, uncertainty_map

__all__ = [
    "accepted_at_risk",
    "accuracy",
    "aurc",
    "brier",
    "cosine_similarity",
    "disagreement",
    "ece",
    "entropy",
    "fit_temperature",
    "fpr_at_recall",
    "member_accuracy",
    "mutual_information",
    "nll",
    "novelty_auroc",
    "pairwise_dice",
    "reliability",
    "risk_coverage",
    "spread",
    "uncertainty_map",
]
