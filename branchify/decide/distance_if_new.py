"""A known input is at no distance from itself, and at little from its mirror image or the next video frame.

Thresholds must hold for new inputs, so each validation input is measured as if none of those were known.
"""

from math import inf

import torch
from torch import Tensor
from torch.nn import functional as F

from branchify.nn.known_features import KnownFeatures

# A near copy lies within this share of the way to an input's 20th neighbour, or to the median one.
_RANK, _OF_THAT_NEIGHBOUR, _OF_THE_MEDIAN = 20, 0.6, 0.2


class DistanceIfNew:
    """`known.distance`, had `known` been made without each input's near copies among `held`."""

    def __init__(self, known: KnownFeatures, held: Tensor) -> None:
        self._known, self._unit = known, F.normalize(held.double())
        self._among_held = known.products(held)[1].double()

    def __call__(self, features: Tensor) -> Tensor:
        own, products = (part.double() for part in self._known.products(features))
        squared = own[:, None] + self._known.bias - 2 * products
        for row, is_copy in enumerate(self._near_copies(features)):
            if is_copy.any():
                squared[row] += self._widening(products[row], is_copy)
                squared[row, is_copy] = inf
        return squared.amin(1).clamp_min(0).sqrt().float()

    def _near_copies(self, features: Tensor) -> Tensor:
        gaps = torch.cdist(F.normalize(features.double()), self._unit)
        neighbour = gaps.kthvalue(min(_RANK, len(self._unit) // 2), 1).values
        radius = torch.maximum(_OF_THAT_NEIGHBOUR * neighbour, _OF_THE_MEDIAN * gaps.median(1).values)
        return gaps < radius[:, None]

    def _widening(self, products: Tensor, is_copy: Tensor) -> Tensor:
        """Without the copies, the rest vary less in their directions. This is Woodbury's identity."""
        of_copies = self._among_held[is_copy]
        centring = torch.eye(len(of_copies), dtype=torch.float64) - 1 / len(self._unit)
        gaps = products[is_copy, None] - of_copies
        solved: Tensor = torch.linalg.solve(self._known.ridge * centring - of_copies[:, is_copy], gaps)
        return (gaps * solved).sum(0)
