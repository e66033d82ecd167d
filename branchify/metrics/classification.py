"""Accuracy, calibration and diversity, for one class an input."""

from functools import partial
from itertools import combinations
from math import exp, log

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify._utils.checks import check_count
from branchify._utils.rows import by_rows
from branchify.errors import BranchifyError
from branchify.metrics._inputs import (
    Values,
    are_probabilities,
    as_labels,
    as_probabilities,
    as_scores,
    require_several,
)

_TEMPERATURES = (0.01, 100.0)


def class_tally(probs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Each sample's scores, from checked inputs."""
    confidence, prediction = probs.max(1)
    of_label = probs.gather(1, labels[:, None])[:, 0]
    return {
        "prediction": prediction,
        "confidence": confidence,
        "accuracy": prediction == labels,
        "error": prediction != labels,
        "nll": -of_label.clamp(min=torch.finfo(probs.dtype).tiny).log(),
        "brier": probs.square().sum(1) - 2 * of_label + 1,
    }


def diversity_tally(member_probs: Tensor) -> dict[str, Tensor]:
    """For each sample, as a mean over all pairs of members."""
    differ = [a != b for a, b in combinations(require_several(member_probs).argmax(2), 2)]
    cosines = [F.cosine_similarity(a, b) for a, b in combinations(member_probs, 2)]
    return {
        "disagreement": torch.stack(differ).double().mean(0),
        "cosine_similarity": torch.stack(cosines).mean(0),
    }


def accuracy(probs: Values, labels: Values) -> float:
    """The fraction of samples whose likeliest class is right."""
    return _tally(probs, labels)["accuracy"].double().mean().item()


def nll(probs: Values, labels: Values) -> float:
    """The mean negative log-likelihood, in nats. A probability of 0 counts as float64's smallest."""
    return _tally(probs, labels)["nll"].mean().item()


def brier(probs: Values, labels: Values) -> float:
    """The mean squared distance from the one-hot label, summed over classes: from 0 to 2."""
    return _tally(probs, labels)["brier"].mean().item()


def reliability(probs: Values, labels: Values, bins: int = 15) -> tuple[Tensor, Tensor, Tensor]:
    """The mean confidence, accuracy and sample count in equal bins of confidence, each (low, high].

    An empty bin's confidence and accuracy are NaN.
    """
    tally = _tally(probs, labels)
    return binned(tally["confidence"], tally["accuracy"], check_count("bins", bins, 10**6))


def binned(confidence: Tensor, right: Tensor, bins: int = 15) -> tuple[Tensor, Tensor, Tensor]:
    """`reliability`, from each sample's top probability and whether it was right."""
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    counts = index.bincount(minlength=bins)
    return index.bincount(confidence, bins) / counts, index.bincount(right.double(), bins) / counts, counts


def ece(probs: Values, labels: Values, bins: int = 15) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy over `reliability`."""
    return mean_gap(*reliability(probs, labels, bins))


def mean_gap(confidence: Tensor, right: Tensor, counts: Tensor) -> float:
    return (((confidence - right).abs() * counts).nansum() / counts.sum()).item()


def member_accuracy(member_probs: Values, labels: Values) -> list[float]:
    return [accuracy(probs, labels) for probs in as_probabilities(member_probs, 3)]


def disagreement(member_probs: Values) -> float:
    """The fraction of samples that two members classify differently, as a mean over all pairs."""
    return diversity_tally(as_probabilities(member_probs, 3))["disagreement"].mean().item()


def cosine_similarity(member_probs: Values) -> float:
    """The cosine between two members' probabilities, as a mean over samples and pairs."""
    return diversity_tally(as_probabilities(member_probs, 3))["cosine_similarity"].mean().item()


def entropy(probs: Values) -> Tensor:
    """Each sample's predictive entropy in nats, (B,). Given members, that of their mean probabilities."""
    p = as_probabilities(probs, 2, 3)
    result: Tensor = torch.special.entr(p.mean(0) if p.ndim == 3 else p).sum(-1)
    return result


def mutual_information(member_probs: Values) -> Tensor:
    """For each sample, the part of the entropy that comes from the members' disagreement, (B,)."""
    p = as_probabilities(member_probs, 3)
    return (entropy(p) - torch.stack([entropy(member) for member in p]).mean(0)).clamp(min=0)


def fit_temperature(logits: Values, labels: Values) -> float:
    """The T, from 0.01 to 100, that minimises the NLL of `softmax(logits / T)`. Fit it on held-out data."""
    z = as_scores(logits, 2)
    y = as_labels(labels, z)
    if are_probabilities(z):
        raise BranchifyError("fit_temperature takes logits, and these sum to 1. Pass probs.log().")
    return _lowest_nll_temperature(z, y)


def calibrating_temperature(logits: Tensor, labels: Tensor) -> float:
    """`fit_temperature` for checked inputs, but 1 where none is wrong.

    With no error to learn from, the best temperature is 0 and every answer would look certain.
    """
    has_errors = (logits.argmax(1) != labels).any()
    return _lowest_nll_temperature(logits, labels) if has_errors else 1.0


def _lowest_nll_temperature(logits: Tensor, labels: Tensor) -> float:
    low, high = map(log, _TEMPERATURES)
    # The NLL is convex in 1 / T, so bisect on the sign of its slope.
    for _ in range(40):
        middle = (low + high) / 2
        slope = by_rows(partial(_nll_slopes, temperature=exp(middle)), logits, labels).sum()
        low, high = (middle, high) if slope > 0 else (low, middle)
    return exp(low)


def _nll_slopes(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Each sample's slope against 1 / T: the expected logit, less the label's."""
    z = logits.double()
    return ((z / temperature).softmax(1) * z).sum(1) - z.gather(1, labels[:, None])[:, 0]


def _tally(probs: Values, labels: Values) -> dict[str, Tensor]:
    p = as_probabilities(probs, 2)
    return class_tally(p, as_labels(labels, p))
