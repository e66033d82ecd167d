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
    weight: Tensor  # the known inputs, along those directions
    bias: Tensor  # their squared lengths

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        unit = F.normalize(features.double())
        coordinates, lengths, axes = torch.linalg.svd(unit - unit.mean(0), full_matrices=False)
        self.ridge = _SHRINKAGE * lengths.square().sum().item() / unit.shape[1] + 1e-12
        widened = (lengths.square() + self.ridge).sqrt()
        squared_norms = self.ridge * (coordinates * lengths / widened).square().sum(1)
        self.register_buffer("centre", unit.mean(0).float())
        self.register_buffer("directions", ((lengths / widened)[:, None] * axes).float().contiguous())
        self.register_buffer("weight", (self.ridge * coordinates / widened).float().contiguous())
        self.register_buffer("bias", (squared_norms + _FLOOR * squared_norms.mean()).float())
        self.scale = 1.0  # of a distance, in the units of the energy
        self.least_energy = -inf  # so that being very sure cannot make a far input known

    def forward(self, features: Tensor, energy: Tensor) -> Tensor:
        return self.novelty(self.distance(features), energy)

    def novelty(self, distance: Tensor, energy: Tensor) -> Tensor:
        """The distance finds inputs of another kind, and the energy those of an unseen class of this one."""
        return self.scale * distance + energy.clamp_min(self.least_energy)

    def distance(self, features: Tensor) -> Tensor:
        own, products = self.products(features)
        return (own + (self.bias.float() - 2 * products).amin(1)).clamp_min(0).sqrt()

    def products(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The inner products behind the distance: of each input with itself, and with each known one."""
        with torch.autocast(features.device.type, enabled=False):
            offsets = F.normalize(features.float()) - self.centre
            along = F.linear(offsets, self.directions.float())
            return offsets.square().sum(1) - along.square().sum(1), F.linear(along, self.weight.float())
