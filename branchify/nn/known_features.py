"""How far an input lies from the validation data, in the features that the classifier reads."""

from math import inf

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.pickling import stored

_SHRINKAGE = 0.1  # in mean variances, added in every direction: there may be fewer inputs than features
_FLOOR = 0.01  # of a usual squared distance, added to each: the root of 0 would magnify rounding errors


@stored
class KnownFeatures(nn.Module):
    """Mahalanobis's distance to the nearest of some known inputs, between features of unit length."""

    centre: Tensor  # taken off first, so that rounding stays small where all features are alike
    directions: Tensor  # in which known inputs vary, and a gap counts for less
    weight: Tensor  # with `bias`, the terms of each squared distance that depend on the known input
    bias: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        centre, offsets, ridge = _centred(features)
        coordinates, lengths, axes = torch.linalg.svd(offsets, full_matrices=False)
        widened = (lengths.square() + ridge).sqrt()
        squared_norms = ridge * (coordinates * lengths / widened).square().sum(1)
        self.register_buffer("centre", centre.float())
        self.register_buffer("directions", ((lengths / widened)[:, None] * axes).float().contiguous())
        self.register_buffer("weight", (-2 * ridge * coordinates / widened).float().contiguous())
        self.register_buffer("bias", (squared_norms + _FLOOR * squared_norms.mean()).float())
        self.scale = 1.0  # of a distance, in the units of the energy
        self.least_energy = -inf  # so that being very sure cannot make a far input known

    def forward(self, features: Tensor, energy: Tensor) -> Tensor:
        return self.novelty(self.distance(features), energy)

    def novelty(self, distance: Tensor, energy: Tensor) -> Tensor:
        """The distance finds inputs of another kind, and the energy those of an unseen class of this one."""
        return self.scale * distance + energy.clamp_min(self.least_energy)

    def distance(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            offsets = F.normalize(features.float()) - self.centre
            along = F.linear(offsets, self.directions.float())
            own = offsets.square().sum(1) - along.square().sum(1)
            nearest = F.linear(along, self.weight.float(), self.bias.float()).amin(1)
        return (own + nearest).clamp_min(0).sqrt()


def distances_from_the_others(features: Tensor) -> Tensor:
    """For each input, the distance that `KnownFeatures` of all the others would give it."""
    _, offsets, ridge = _centred(features)
    count, gram = len(offsets), offsets @ offsets.T
    products = ridge * torch.linalg.solve(gram + ridge * torch.eye(count), gram)
    own = products.diagonal()[:, None]
    # Without an input the others vary less in its direction, by Sherman and Morrison's formula.
    widening = (own - products).square() / (ridge * (count - 1) / count - own)
    squared = (own + own.T - 2 * products + widening).fill_diagonal_(inf)
    return (squared.amin(1) + _FLOOR * own.mean()).clamp_min(0).sqrt().float()


def _centred(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The centre, the offsets from it, and what is added to their scatter in every direction."""
    unit = F.normalize(features.double())
    offsets = unit - unit.mean(0)
    return unit.mean(0), offsets, _SHRINKAGE * offsets.square().sum() / unit.shape[1] + 1e-12
