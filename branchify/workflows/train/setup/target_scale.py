"""Regression learns standardised numbers, while every saved model gives them in the data's own units."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from branchify._utils.checks import InputSize
from branchify._utils.introspect import private_copy
from branchify.core.classifier import Weighted, classifier_layers, rows_of
from branchify.core.running import run_batch


@dataclass(frozen=True)
class TargetScale:
    """Each column's mean and deviation over the training images."""

    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, targets: Tensor) -> "TargetScale":
        std, mean = torch.std_mean(targets.double(), 0, correction=0)
        return cls(mean.float(), std.where(std > 0, 1).float())

    def to(self, device: torch.device) -> "TargetScale":
        return TargetScale(self.mean.to(device), self.std.to(device))

    def standardise(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def fold_into(self, layers: list[Weighted]) -> None:
        """Layers that gave standardised numbers then give real ones."""
        for weight, bias in map(rows_of, layers):
            weight *= self.std.to(weight).view(-1, *[1] * (weight.ndim - 1))
            bias.mul_(self.std.to(bias)).add_(self.mean.to(bias))

    @contextmanager
    def taken_out_of(self, layers: list[Weighted]) -> Iterator[None]:
        TargetScale(-self.mean / self.std, 1 / self.std).fold_into(layers)
        try:
            yield
        finally:
            self.fold_into(layers)


def can_hold_scale(model: nn.Module, size: InputSize) -> bool:
    """Whether the outputs follow the classifiers' biases, with no activation in between."""
    probe, blank = private_copy(model).float().eval(), torch.zeros(2, *size)
    biases = [layer.bias for layer in classifier_layers(probe, size)]
    before = run_batch(probe, blank).logits
    for shift, total in ((100, 100), (-200, -100)):
        for bias in biases:
            if bias is not None:
                bias.data += shift
        if not torch.allclose(run_batch(probe, blank).logits, before + total, rtol=1e-3, atol=0.1):
            return False
    return True
