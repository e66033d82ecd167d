"""By how much two arms differ, with an interval that covers both the choice of images and that of seeds."""

import numpy as np
from scipy import stats

Runs = list[list[float]]  # for each run, a score for each image


def difference(own: Runs, other: Runs) -> list[float]:
    """The mean of `own` less that of `other`, and the ends of its 95% interval. The images are paired."""
    arms = np.array(own), np.array(other)
    gaps = arms[0].mean(0) - arms[1].mean(0)
    # Each source of chance, as its part of the mean's variance and its degrees of freedom.
    parts = [(gaps.var(ddof=1) / len(gaps), len(gaps) - 1)]
    parts += [(_variance_between_runs(runs) / len(runs), len(runs) - 1) for runs in arms if len(runs) > 1]
    variance = sum(part for part, _ in parts)
    if not variance:
        return [float(gaps.mean())] * 3
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)  # Satterthwaite's rule
    margin = stats.t.ppf(0.975, freedom) * variance**0.5
    return [float(gaps.mean() + end) for end in (0, -margin, margin)]


def _variance_between_runs(runs: np.ndarray) -> float:
    """Beyond what each run's luck on single images explains, which the images' part holds already."""
    count, images = runs.shape
    luck = runs - runs.mean(0) - runs.mean(1, keepdims=True) + runs.mean()
    luck_variance = (luck**2).sum() / ((count - 1) * (images - 1))
    return max(runs.mean(1).var(ddof=1) - luck_variance / images, 0)
