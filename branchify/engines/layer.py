"""A conv, a linear layer or a norm in one form, with what has been fused into it."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

Pair = tuple[int, int]


@dataclass(frozen=True)
class Activation:
    name: str  # in torch.ops.aten
    args: tuple[Any, ...] = ()
    approximate: str | None = None  # of GELU


@dataclass(frozen=True, eq=False)
class Layer:
    """activation(conv(x) + residual). A linear layer is a 1x1 conv whose channels are on the last axis."""

    weight: Tensor
    bias: Tensor
    groups: int = 1
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    axis: int = 1
    activation: Activation | None = None

    @property
    def geometry(self) -> tuple[object, ...]:
        return self.weight.shape[2:], self.stride, self.padding, self.dilation, self.axis, self.activation

    @property
    def is_pointwise(self) -> bool:
        return (self.weight.shape[2:], self.stride, self.padding) == ((1, 1), (1, 1), (0, 0))

    @property
    def is_scale(self) -> bool:
        """Whether it only scales and shifts each channel, as a norm does."""
        return self.is_pointwise and self.weight.shape[:2] == (self.groups, 1)

    def then(self, scale: Tensor, shift: Tensor) -> "Layer":
        return replace(self, weight=self.weight * scale.view(-1, 1, 1, 1), bias=self.bias * scale + shift)
