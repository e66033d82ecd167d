"""The score and the threshold that turn away inputs which are unlike the validation data."""

from math import floor

import torch
from torch import Tensor

from branchify.nn.known_features import KnownFeatures

FEWEST_KNOWN = 4  # with fewer, the spread of their distances is mostly noise
_MOST_KNOWN = 256
_MOST_VALUES = 2**19  # 2 MB
_WEIGHT_OF_ENERGY = 0.7  # beside the distance's 1, each in its own standard deviations
_ROUNDING = 1e-9  # 0.05 * 20 must not count as less than 1


def fit_known_features(features: Tensor, energy: Tensor) -> KnownFeatures:
    """From inputs in a random order."""
    most = min(_MOST_KNOWN, max(_MOST_VALUES // features.shape[1], FEWEST_KNOWN))
    folds = torch.arange(len(features)) % FEWEST_KNOWN
    # An input is at no distance from itself, so each is measured from the others.
    distances = [
        KnownFeatures(features[folds != fold][:most]).distance(features[folds == fold])
        for fold in range(FEWEST_KNOWN)
    ]
    known, (mean, spread) = KnownFeatures(features[:most]), mean_and_spread(energy)
    known.scale = spread / mean_and_spread(torch.cat(distances))[1] / _WEIGHT_OF_ENERGY
    known.least_energy = mean  # some networks are surest of what they have never seen
    return known


def count_to_turn_away(count: int, share: float | None) -> int:
    """A new input lies beyond the farthest k of `count` others with a chance of k / (count + 1)."""
    return 0 if share is None else floor((count + 1) * share + _ROUNDING)


def mean_and_spread(values: Tensor) -> tuple[float, float]:
    return values.mean().item(), max(values.std(correction=0).item(), 1e-6)
