"""95% intervals: of a share, and of the difference between two models on the same images."""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

LEVEL = 0.05
_Z = 1.959964
_ROUNDING = 5e-3  # two engines that run one model, even in a GPU's TF32, differ by less than this share


@dataclass(frozen=True)
class PairedDifference:
    """The first model's mean less the second's. A single image gives no interval."""

    first: float
    second: float
    difference: float
    interval: tuple[float, float] | None
    p_value: float

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


def share_interval(hits: Tensor) -> list[float]:
    """Clopper and Pearson's exact interval for the share of True."""
    from scipy.stats import binomtest

    return [float(end) for end in binomtest(int(hits.sum()), len(hits)).proportion_ci(1 - LEVEL)]


def paired_difference(first: Tensor, second: Tensor) -> PairedDifference:
    """From each image's score under two models: right or wrong, or any number."""
    interval, p_value = (_of_shares if first.dtype == torch.bool else _of_means)(first, second)
    if interval and p_value > LEVEL:
        # Near the level, the test and the interval can disagree. The more cautious one stands.
        interval = min(interval[0], 0), max(interval[1], 0)
    means = first.double().mean().item(), second.double().mean().item()
    return PairedDifference(*means, means[0] - means[1], interval, p_value)


def _of_shares(first: Tensor, second: Tensor) -> tuple[tuple[float, float], float]:
    """Bonett and Price's interval, and McNemar's exact test. Only images on which the two differ count."""
    from scipy.stats import binomtest

    won, lost = int((first & ~second).sum()), int((second & ~first).sum())
    size = len(first) + 2
    centre = (won - lost) / size
    margin = _Z * sqrt(((won + lost + 2) / size - centre**2) / size)
    p_value = float(binomtest(won, won + lost).pvalue) if won + lost else 1.0
    return (max(centre - margin, -1), min(centre + margin, 1)), p_value


def _of_means(first: Tensor, second: Tensor) -> tuple[tuple[float, float] | None, float]:
    """Student's paired t."""
    from scipy.stats import t

    gaps, freedom = first.double() - second.double(), len(first) - 1
    if not freedom:
        return None, 1.0
    mean, error = gaps.mean().item(), gaps.std().item() / sqrt(len(gaps))
    margin = float(t.ppf(1 - LEVEL / 2, freedom)) * error
    if gaps.abs().max() <= _ROUNDING * first.abs().max():
        p_value = 1.0
    else:
        p_value = float(2 * t.sf(abs(mean) / error, freedom)) if error else 0.0
    return (mean - margin, mean + margin), p_value
