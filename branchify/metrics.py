"""Accuracy, calibration, diversity and uncertainty.

`probs` is (B, classes) and `member_probs` is (N, B, classes), both after softmax. `labels` is (B,).
Tensors on any device and NumPy arrays are accepted, and the arithmetic is in float64.
"""

from itertools import combinations
from math import exp, log

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from branchify._utils.checks import check_count
from branchify.errors import BranchifyError, summarise

__all__ = [
    "accuracy",
    "brier",
    "cosine_similarity",
    "disagreement",
    "ece",
    "entropy",
    "fit_temperature",
    "member_accuracy",
    "mutual_information",
    "nll",
    "reliability",
]

_Values = Tensor | ArrayLike
_TEMPERATURES = (0.01, 100.0)
# bfloat16 rounds each probability to three digits.
_SUM_TOLERANCE = 0.02


def accuracy(probs: _Values, labels: _Values) -> float:
    """The fraction of samples whose likeliest class is right."""
    p, y = _labelled(probs, labels)
    return (p.argmax(-1) == y).double().mean().item()


def nll(probs: _Values, labels: _Values) -> float:
    """The mean negative log-likelihood, in nats. A probability of 0 counts as float64's smallest."""
    p, y = _labelled(probs, labels)
    return -p.gather(1, y[:, None]).clamp(min=torch.finfo(p.dtype).tiny).log().mean().item()


def brier(probs: _Values, labels: _Values) -> float:
    """The mean squared distance from the one-hot label, summed over classes: from 0 to 2."""
    p, y = _labelled(probs, labels)
    return (p.square().sum(1) - 2 * p.gather(1, y[:, None])[:, 0] + 1).mean().item()


def reliability(probs: _Values, labels: _Values, bins: int = 15) -> tuple[Tensor, Tensor, Tensor]:
    """The mean confidence, accuracy and sample count in equal bins of confidence, each (low, high].

    An empty bin's confidence and accuracy are NaN.
    """
    p, y = _labelled(probs, labels)
    confidence, predicted = p.max(1)
    bins = check_count("bins", bins, 10**6)
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    counts = index.bincount(minlength=bins)
    right = (predicted == y).double()
    return index.bincount(confidence, bins) / counts, index.bincount(right, bins) / counts, counts


def ece(probs: _Values, labels: _Values, bins: int = 15) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy over `reliability`."""
    confidence, right, counts = reliability(probs, labels, bins)
    return (((confidence - right).abs() * counts).nansum() / counts.sum()).item()


def member_accuracy(member_probs: _Values, labels: _Values) -> list[float]:
    return [accuracy(probs, labels) for probs in _probabilities(member_probs, 3)]


def disagreement(member_probs: _Values) -> float:
    """The fraction of samples that two members classify differently, as a mean over all pairs."""
    return torch.stack([a.argmax(1) != b.argmax(1) for a, b in _pairs(member_probs)]).double().mean().item()


def cosine_similarity(member_probs: _Values) -> float:
    """The cosine between two members' probabilities, as a mean over samples and pairs."""
    return torch.stack([F.cosine_similarity(a, b) for a, b in _pairs(member_probs)]).mean().item()


def entropy(probs: _Values) -> Tensor:
    """Each sample's predictive entropy in nats, (B,). Given members, that of their mean probabilities."""
    p = _probabilities(probs, 2, 3)
    result: Tensor = torch.special.entr(p.mean(0) if p.ndim == 3 else p).sum(-1)
    return result


def mutual_information(member_probs: _Values) -> Tensor:
    """For each sample, the part of the entropy that comes from the members' disagreement, (B,)."""
    p = _probabilities(member_probs, 3)
    return (entropy(p) - torch.stack([entropy(member) for member in p]).mean(0)).clamp(min=0)


def fit_temperature(logits: _Values, labels: _Values) -> float:
    """The T, from 0.01 to 100, that minimises the NLL of `softmax(logits / T)`. Fit it on held-out data."""
    z = _tensor(logits, 2)
    y = _labels(labels, z)
    if _are_probabilities(z):
        raise BranchifyError("fit_temperature takes logits, and these sum to 1. Pass probs.log().")
    low, high = map(log, _TEMPERATURES)
    # The NLL is convex in 1 / T, so bisect on the sign of its slope.
    for _ in range(40):
        middle = (low + high) / 2
        slope = ((z / exp(middle)).softmax(1) * z).sum() - z.gather(1, y[:, None]).sum()
        low, high = (middle, high) if slope > 0 else (low, middle)
    return exp(low)


def _as_tensor(values: _Values) -> Tensor:
    """On the CPU. A list of tensors, such as a deep ensemble's outputs, is stacked."""
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BranchifyError(f"Expected numbers in a tensor or an array ({summarise(error)}).") from error


def _tensor(values: _Values, *ndims: int) -> Tensor:
    tensor = _as_tensor(values).double()
    if tensor.ndim not in ndims or not tensor.numel():
        wanted = " or ".join({2: "(B, classes)", 3: "(N, B, classes)"}[ndim] for ndim in ndims)
        raise BranchifyError(f"Expected values of shape {wanted}, none empty; got {tuple(tensor.shape)}.")
    if not tensor.isfinite().all():
        raise BranchifyError("The predictions hold NaN or infinity. Check the model that made them.")
    return tensor


def _are_probabilities(values: Tensor) -> bool:
    return bool(values.min() >= 0 and (values.sum(-1) - 1).abs().max() <= _SUM_TOLERANCE)


def _probabilities(values: _Values, *ndims: int) -> Tensor:
    p = _tensor(values, *ndims)
    if not _are_probabilities(p):
        raise BranchifyError(
            "Expected probabilities that sum to 1 on the last axis. Pass logits.softmax(-1)."
        )
    return p


def _labels(labels: _Values, scores: Tensor) -> Tensor:
    y, (batch, classes) = _as_tensor(labels), scores.shape
    if y.shape != (batch,) or y.is_floating_point() or y.long().min() < 0 or y.long().max() >= classes:
        raise BranchifyError(f"labels must be {batch} integer class indices from 0 to {classes - 1}.")
    return y.long()


def _labelled(probs: _Values, labels: _Values) -> tuple[Tensor, Tensor]:
    p = _probabilities(probs, 2)
    return p, _labels(labels, p)


def _pairs(member_probs: _Values) -> list[tuple[Tensor, Tensor]]:
    members = _probabilities(member_probs, 3)
    if len(members) < 2:
        raise BranchifyError("Diversity needs two members or more; got one.")
    return list(combinations(members, 2))
