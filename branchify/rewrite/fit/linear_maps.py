"""A conv or linear layer as one matrix for each group, which multiplies a row of features."""

from math import prod
from typing import Any

import torch
from timm import layers as timm_layers
from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.introspect import private_copy
from branchify.nn.layers import GroupedLinear

_STANDARDISED = (
    timm_layers.StdConv2d,
    timm_layers.StdConv2dSame,
    timm_layers.ScaledStdConv2d,
    timm_layers.ScaledStdConv2dSame,
)


class LinearMap:
    """A linear layer. It has a position for each vector of channels in its input."""

    channel_axis = -1

    def __init__(self, layer: Any) -> None:
        self.layer, self.groups = layer, getattr(layer, "groups", 1)

    def matrices(self) -> Tensor:
        """(groups, features, outputs of a group)"""
        return self.as_matrices(self.layer.weight.detach().float()).clone()

    def set_matrices(self, matrices: Tensor) -> None:
        self.layer.weight.copy_(self.as_weight(matrices))

    def as_matrices(self, weight: Tensor) -> Tensor:
        return weight.reshape(self.groups, len(weight) // self.groups, -1).mT

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices.mT.reshape(self.layer.weight.shape)

    def by_position(self, values: Tensor) -> Tensor:
        """(batch, positions, channels)"""
        values = values.movedim(self.channel_axis, -1)
        return values.reshape(len(values), -1, values.shape[-1])

    def features(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """(groups, rows, features), with a row for each input at each of these output positions."""
        return self.in_groups(self.by_position(inputs)[:, positions])

    def in_groups(self, rows: Tensor) -> Tensor:
        return rows.reshape(len(rows) * rows.shape[1], self.groups, -1).transpose(0, 1).float()

    def describes(self, inputs: Tensor) -> bool:
        """A subclass may do more, such as apply an activation."""
        try:
            outputs = self.by_position(self.layer(inputs))
            positions = torch.arange(outputs.shape[1], device=inputs.device)[:: 1 + outputs.shape[1] // 64]
            product = self.features(inputs, positions) @ self.matrices()
            bias = 0 if self.layer.bias is None else self.layer.bias
            gap = product - self.in_groups(outputs[:, positions] - bias)
        except (RuntimeError, IndexError, ValueError):
            return False
        return bool(gap.norm() <= 0.02 * self.in_groups(outputs[:, positions]).norm())


class ConvMap(LinearMap):
    """A conv of any rank, stride, dilation and padding."""

    channel_axis = 1

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._shape: torch.Size | None = None

    def features(self, inputs: Tensor, positions: Tensor) -> Tensor:
        if inputs.shape[2:] != self._shape:
            self._shape = inputs.shape[2:]
            self._taps = self._find_taps(self._shape).to(inputs.device)
        padded = F.pad(self.by_position(inputs), (0, 0, 1, 0))
        return self.in_groups(padded[:, self._taps[positions]].mT)

    def _find_taps(self, shape: torch.Size) -> Tensor:
        """The input position that each weight meets at each output position, from 1; 0 is padding.

        The layer itself tells, when it is given numbered positions and kernels that pick one each.
        """
        kernel = self.layer.kernel_size
        probe = self._plain_copy()
        pickers = torch.eye(prod(kernel), dtype=torch.float64, device="cpu").view(-1, 1, *kernel)
        probe.weight = nn.Parameter(pickers.transpose(0, 1) if self.layer.transposed else pickers)
        probe.bias, probe.groups, probe.in_channels, probe.out_channels = None, 1, 1, len(pickers)
        numbered = torch.arange(1, prod(shape) + 1, dtype=torch.float64, device="cpu").view(1, 1, *shape)
        return self.by_position(probe(numbered))[0].round().long().clamp(0, prod(shape))

    def _plain_copy(self) -> Any:
        return private_copy(self.layer, "meta")


class StandardisedConvMap(ConvMap):
    """Each output's weights are brought to a mean of 0 and a variance of 1, and then scaled by any gain."""

    def matrices(self) -> Tensor:
        stored = super().matrices()
        variance, mean = torch.var_mean(stored, 1, correction=0, keepdim=True)
        standardised: Tensor = (stored - mean) * (variance + self.layer.eps).rsqrt()
        return standardised * self._gains()

    def set_matrices(self, matrices: Tensor) -> None:
        """Without a gain only their direction can be kept, and the next layers make up for the rest."""
        stored = super().matrices().std(1, correction=0, keepdim=True)
        spread, mean = torch.std_mean(matrices, 1, correction=0, keepdim=True)
        super().set_matrices((matrices - mean) * stored / spread.clamp_min(1e-20))
        if hasattr(self.layer, "gain"):
            gains = spread * (stored.square() + self.layer.eps).sqrt() / stored.clamp_min(1e-20)
            self.layer.gain.copy_(gains.view_as(self.layer.gain) / self.layer.scale)

    def features(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """Weights that sum to 0 cannot see what all the features have in common."""
        features = super().features(inputs, positions)
        return features - features.mean(2, keepdim=True)

    def _gains(self) -> Tensor | float:
        gain = getattr(self.layer, "gain", None)
        return 1 if gain is None else gain.detach().float().view(self.groups, 1, -1) * self.layer.scale

    def _plain_copy(self) -> Any:
        probe = super()._plain_copy()
        probe.__class__ = timm_layers.Conv2dSame if getattr(probe, "same_pad", False) else nn.Conv2d
        return probe


class TransposedConvMap(ConvMap):
    """Its weight is (inputs, outputs of a group, *kernel)."""

    def as_matrices(self, weight: Tensor) -> Tensor:
        return weight.movedim(1, -1).reshape(self.groups, -1, weight.shape[1])

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices.reshape(self.layer.weight.movedim(1, -1).shape).movedim(-1, 1)


def linear_map(layer: nn.Module | None) -> LinearMap | None:
    if isinstance(layer, _STANDARDISED):
        return StandardisedConvMap(layer)
    if isinstance(layer, nn.modules.conv._ConvNd):
        return TransposedConvMap(layer) if layer.transposed else ConvMap(layer)
    return LinearMap(layer) if isinstance(layer, nn.Linear | GroupedLinear) else None
