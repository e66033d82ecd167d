"""The difference between two arms that were run with the same seeds."""

from dataclasses import dataclass
from math import inf, sqrt
from statistics import fmean, stdev

from scipy import stats

from benchmarks.record import Row


@dataclass(frozen=True)
class Difference:
    """A mean over seeds with its 95% interval, by Student's t. One seed gives an unbounded interval."""

    mean: float
    low: float
    high: float
    seeds: int

    def text(self, scale: float = 100, digits: int = 1) -> str:
        """Such as "+1.2 (+0.3 to +2.1)". By default a share is shown in points."""
        mean, low, high = (f"{scale * value:+.{digits}f}" for value in (self.mean, self.low, self.high))
        return f"{mean} ({low} to {high})" if self.seeds > 1 else f"{mean} (one seed)"


def difference(rows: list[Row], baseline: list[Row], key: str) -> Difference:
    """`key` in `rows` less `key` in `baseline`, over the seeds that both have."""
    ours, theirs = _by_seed(rows, key), _by_seed(baseline, key)
    gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    mean, count = fmean(gaps), len(gaps)
    margin = float(stats.t.ppf(0.975, count - 1)) * stdev(gaps) / sqrt(count) if count > 1 else inf
    return Difference(mean, mean - margin, mean + margin, count)


def _by_seed(rows: list[Row], key: str) -> dict[int, float]:
    values = {row["seed"]: row[key] for row in rows}
    if len(values) < len(rows):
        raise ValueError("A seed occurs twice. Give the rows of one arm on one data set.")
    return values
