"""The score and the threshold that turn away inputs which are unlike the validation data."""

from math import floor

from torch import Tensor

from branchify._utils.rows import by_rows
from branchify.decide.distance_if_new import DistanceIfNew
from branchify.nn.known_features import KnownFeatures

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
    held = features[order[:most]]
    if len(held.unique(dim=0)) < _FEWEST_KNOWN:
        return None, energy
    known = KnownFeatures(held)
    distances = by_rows(DistanceIfNew(known, held), features)
    mean, spread = mean_and_spread(energy)
    known.scale = spread / mean_and_spread(distances)[1] / _WEIGHT_OF_ENERGY
    known.least_energy = mean  # some networks are surest of what they have never seen
    return known, known.novelty(distances, energy)


def count_to_turn_away(count: int, share: float | None) -> int:
    """A new input lies beyond the farthest k of `count` others with a chance of k / (count + 1)."""
    return 0 if share is None else floor((count + 1) * share + _ROUNDING)


def mean_and_spread(values: Tensor) -> tuple[float, float]:
    return values.mean().item(), max(values.std(correction=0).item(), 1e-6)
