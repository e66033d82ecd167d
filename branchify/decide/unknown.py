"""The score and the threshold that turn away inputs which are unlike the validation data."""

from math import floor

import torch
from torch import Tensor

from branchify._utils.rows import by_rows
from branchify.nn.known_features import KnownFeatures, distances_from_the_others

_FEWEST_KNOWN = 4  # with fewer, the spread of their distances is mostly noise
_MOST_KNOWN = 512
_MOST_VALUES = 750_000  # 3 MB
_WEIGHT_OF_ENERGY = 0.5  # beside the distance's 1, each in its own standard deviations
_ROUNDING = 1e-9  # 0.05 * 20 must not count as less than 1


def fit_known_features(
    features: Tensor, energy: Tensor, order: Tensor
) -> tuple[KnownFeatures | None, Tensor]:
    """Of the first inputs in a random `order`, and the novelty that each input would have if it were new.

    Too few different inputs give None, and their energy.
    """
    most = min(_MOST_KNOWN, max(_MOST_VALUES // features.shape[1], _FEWEST_KNOWN))
    # An input is at no distance from itself or a copy, so it is measured from the others.
    held = features[order[:most]].unique(dim=0)
    if len(held) < _FEWEST_KNOWN:
        return None, energy
    known = KnownFeatures(held)
    of_held = dict(zip(map(_as_key, held), distances_from_the_others(held).tolist(), strict=True))
    of_all = zip(features, by_rows(known.distance, features).tolist(), strict=True)
    distances = torch.tensor([of_held.get(_as_key(row), distance) for row, distance in of_all])

    mean, spread = mean_and_spread(energy)
    known.scale = spread / mean_and_spread(distances)[1] / _WEIGHT_OF_ENERGY
    known.least_energy = mean  # some networks are surest of what they have never seen
    return known, known.novelty(distances, energy)


def _as_key(row: Tensor) -> bytes:
    return row.numpy().tobytes()


def count_to_turn_away(count: int, share: float | None) -> int:
    """A new input lies beyond the farthest k of `count` others with a chance of k / (count + 1)."""
    return 0 if share is None else floor((count + 1) * share + _ROUNDING)


def mean_and_spread(values: Tensor) -> tuple[float, float]:
    return values.mean().item(), max(values.std(correction=0).item(), 1e-6)
