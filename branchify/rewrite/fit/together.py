"""Let the branches' copies of one layer cancel each other's errors, so that their mean is the source's."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from branchify.rewrite.fit.regression import Regression, solve_damped


class JointRegression:
    """Of the mean of the branches' targets, on all their features side by side.

    With weight `together` it minimises the error of the mean, and with the rest that of each branch alone.
    """

    def __init__(self, together: float, intercept: bool) -> None:
        self.together, self.intercept = together, intercept
        self.regression: Regression | None = None

    def add(self, features: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """One of each for every branch, in its own groups."""
        side_by_side = torch.cat([_without_groups(own) for own in features], 2)
        mean = torch.stack([_without_groups(own) for own in targets]).mean(0)
        self.regression = self.regression or Regression(side_by_side, mean, self.intercept)
        self.regression.add(side_by_side, mean)

    def solve(self, alone: Sequence[Tensor], dealt: Sequence[Tensor]) -> list[Tensor]:
        """Each branch's weights, (groups, features, outputs of a group).

        `alone` are its best on its own, and `dealt` its share of the source's. Where the data says nothing,
        the result is a blend of the two.
        """
        assert self.regression
        (gram,), (cross,) = self.regression.moments()
        best, share = (torch.cat([torch.block_diag(*own) for own in part]) for part in (alone, dealt))
        weights, shared = best.lerp(share, self.together), self.together / len(alone)
        unexplained = self.together * cross - shared * gram @ weights
        spans = [
            slice(*ends) for ends in pairwise([0, *accumulate(len(own) * own.shape[1] for own in alone)])
        ]
        gram *= shared
        for span in spans:
            unexplained[span] += (1 - self.together) / shared * gram[span, span] @ (best - weights)[span]
            gram[span, span] *= (1 - self.together + shared) / shared

        # Between two boundaries of groups, all outputs read the same features.
        outputs = weights.shape[1]
        boundaries = sorted({start for own in alone for start in range(0, outputs + 1, own.shape[2])})
        for start, stop in pairwise(boundaries):
            firsts = (
                span.start + start // own.shape[2] * own.shape[1]
                for span, own in zip(spans, alone, strict=True)
            )
            read = torch.cat(
                [torch.arange(first, first + own.shape[1]) for first, own in zip(firsts, alone, strict=True)]
            ).to(gram.device)
            change = solve_damped(
                gram[read[:, None], read][None], unexplained[None, read, start:stop], self.regression.rows
            )
            if change is None:
                return list(alone)
            weights[read, start:stop] += change[0]
        return [_in_groups(weights[span], len(own)) for span, own in zip(spans, alone, strict=True)]


def deal(source: Tensor, kept_inputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """Divide the source's weights, (features, outputs), so that the branches' mean has all that they kept."""
    holders, places = torch.zeros_like(source), []
    for channels, own in zip(kept_inputs, like, strict=True):
        taps = len(own) * own.shape[1] // len(channels)
        rows = (channels[:, None] * taps + torch.arange(taps)).flatten().to(source.device)
        holders.index_add_(0, rows, torch.block_diag(*torch.ones_like(own)))
        places.append(rows)
    shares = source * len(like) / holders.clamp_min(1)
    return [_in_groups(shares[rows], len(own)) for rows, own in zip(places, like, strict=True)]


def _without_groups(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1).flatten(1)[None]


def _in_groups(block_diagonal: Tensor, groups: int) -> Tensor:
    rows = block_diagonal.chunk(groups)
    return torch.stack([block.chunk(groups, 1)[group] for group, block in enumerate(rows)])
