"""Ridge regressions, one for each group of a layer, from sums that do not grow with the data."""

import torch
from torch import Tensor

_BLOCK = 384  # features; only the blocks on and under the diagonal of a symmetric product are computed
_RIDGE = 0.5  # times the features for each row, so that it fades as the data grows
_LEAST_RIDGE = 1e-3  # keeps the factorisation safe in single precision
_OWN = 0.5  # the share of a feature's ridge that follows its own variance, and not the typical one


class Regression:
    """Of targets, (groups, rows, outputs), on features, (groups, rows, features)."""

    def __init__(self, features: Tensor, targets: Tensor, intercept: bool) -> None:
        """The first rows give the shapes, and an origin near the mean, which saves the sums' precision."""
        self.intercept, self.rows = intercept, 0
        self.feature_origin, self.target_origin = (
            values.mean(1, keepdim=True) * intercept for values in (features, targets)
        )
        groups, _, count = features.shape
        self.feature_sum = torch.zeros_like(self.feature_origin)
        self.target_sum = torch.zeros_like(self.target_origin)
        self.gram = features.new_zeros(groups, count, count)
        self.cross = features.new_zeros(groups, count, targets.shape[2])

    def add(self, features: Tensor, targets: Tensor) -> None:
        features, targets = features - self.feature_origin, targets - self.target_origin
        self.rows += features.shape[1]
        self.feature_sum += features.sum(1, keepdim=True)
        self.target_sum += targets.sum(1, keepdim=True)
        self.cross.baddbmm_(features.mT, targets)
        for start in range(0, features.shape[2], _BLOCK):
            stop = start + _BLOCK
            self.gram[:, start:stop, :stop] += features[..., start:stop].mT @ features[..., :stop]

    def moments(self) -> tuple[Tensor, Tensor]:
        """The features' covariance, and that of features and targets."""
        feature_mean, target_mean = self._shifts()
        gram = self.gram.tril() + self.gram.tril(-1).mT
        gram.baddbmm_(feature_mean.mT, feature_mean, beta=1 / self.rows, alpha=-1)
        return gram, self.cross / self.rows - feature_mean.mT @ target_mean

    def means(self) -> tuple[Tensor, Tensor]:
        """Of the features and the targets. They count as 0 where there is no intercept."""
        feature_shift, target_shift = self._shifts()
        return self.feature_origin + feature_shift, self.target_origin + target_shift

    def _shifts(self) -> tuple[Tensor, Tensor]:
        return self.feature_sum * self.intercept / self.rows, self.target_sum * self.intercept / self.rows

    def solve(self, prior: Tensor) -> Tensor | None:
        """Weights, (groups, features, outputs). None if the sums are not finite.

        Where the data says nothing, the weights follow the best multiple of `prior`.
        """
        gram, cross = self.moments()
        explained = gram @ prior
        power, overlap = ((prior * moment).sum(1, keepdim=True) for moment in (explained, cross))
        # An output that this data never moves keeps its weights.
        slack = 1e-6 * power.abs().mean() + torch.finfo(power.dtype).tiny
        multiple = (overlap + slack) / (power.clamp_min(0) + slack)
        change = solve_damped(gram, cross - multiple * explained, self.rows)
        return None if change is None else multiple * prior + change

    def offsets(self, weights: Tensor) -> Tensor:
        """The intercepts that go with these weights."""
        feature_mean, target_mean = self.means()
        return (target_mean - feature_mean @ weights).flatten()


def solve_damped(gram: Tensor, cross: Tensor, rows: int) -> Tensor | None:
    """Adds the ridge to `gram` in place. None if there is no finite solution."""
    variances = gram.diagonal(dim1=1, dim2=2)
    strength = max(_RIDGE * gram.shape[1] / rows, _LEAST_RIDGE)
    typical = variances.mean(1, keepdim=True).clamp_min(1e-4 * variances.mean()).clamp_min(1e-12)
    variances += strength * (_OWN * variances + (1 - _OWN) * typical)
    factor, failed = torch.linalg.cholesky_ex(gram)
    halfway = torch.linalg.solve_triangular(factor, cross, upper=False)
    solution = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
    return None if failed.any() or not solution.isfinite().all() else solution
