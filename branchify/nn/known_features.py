"""How far an input lies from the validation data, in the features that the classifier reads."""

from math import inf

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.pickling import stored

_MOST_DIRECTIONS = 128
_SHRINKAGE = 0.3  # in mean variances, added in every direction: there are fewer inputs than features


@stored
class KnownFeatures(nn.Module):
    """Mahalanobis's distance to the nearest of some known inputs, between features of unit length."""

    centre: Tensor  # taken off first, so that rounding stays small where all features are alike
    directions: Tensor  # in which known inputs vary most, and a gap counts for less
    weight: Tensor  # with `bias`, the terms of each squared distance that depend on the known input
    bias: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        unit = F.normalize(features.float())
        offsets = unit - unit.mean(0)
        _, lengths, axes = torch.linalg.svd(offsets, full_matrices=False)
        variances = lengths.square()
        discounts = variances / (variances + _SHRINKAGE * variances.sum() / unit.shape[1] + 1e-12)
        directions = (discounts.sqrt()[:, None] * axes)[:_MOST_DIRECTIONS]
        discounted = offsets - offsets @ directions.T @ directions
        self.register_buffer("centre", unit.mean(0))
        self.register_buffer("directions", directions.clone(memory_format=torch.contiguous_format))
        self.register_buffer("weight", -2 * discounted)
        self.register_buffer("bias", (discounted * offsets).sum(1))
        self.scale = 1.0  # of a distance, in the units of the energy
        self.least_energy = -inf  # so that being very sure cannot make a far input known

    def forward(self, features: Tensor, energy: Tensor) -> Tensor:
        """The distance finds inputs of another kind, and the energy those of an unseen class of this one."""
        return self.scale * self.distance(features) + energy.clamp_min(self.least_energy)

    def distance(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            offsets = F.normalize(features.float()) - self.centre
            own = offsets.square().sum(1) - F.linear(offsets, self.directions.float()).square().sum(1)
            nearest = F.linear(offsets, self.weight.float(), self.bias.float()).amin(1)
        return (own + nearest).clamp_min(0).sqrt()
