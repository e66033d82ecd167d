"""Leave a fitted branch ready to train, without changing what it predicts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.introspect import is_intercepted
from branchify.rewrite.fit.linear_maps import LinearMap


def is_batch_norm(module: nn.Module | None) -> bool:
    """One that keeps statistics, and normalises the very values that it is given."""
    if not isinstance(module, nn.modules.batchnorm._BatchNorm):
        return False
    return module.running_mean is not None and not is_intercepted(module)


class NormStatistics:
    """The mean and variance of what reaches a BatchNorm."""

    def __init__(self, norm: Any) -> None:
        self.norm, self.count = norm, 0
        self.sums = torch.zeros(2, len(norm.running_mean), dtype=torch.float64, device="cpu")

    def add(self, batches: Iterable[Tensor]) -> None:
        for batch in batches:
            values = batch.transpose(0, 1).flatten(1).float()
            variance, mean = (part.cpu().double() for part in torch.var_mean(values, 1, correction=0))
            self.sums += values.shape[1] * torch.stack([mean, variance + mean.square()])
            self.count += values.shape[1]

    def adopt(self, gains: Tensor | float = 1.0) -> None:
        """Train mode then normalises as eval mode does. The norm's input was just multiplied by `gains`."""
        norm = self.norm
        mean, mean_square = self.sums / self.count
        variance = (mean_square - mean.square()).clamp_min(0)
        weight, bias, old_mean, old_variance = (
            tensor.cpu().double() for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var)
        )
        slope = weight / (old_variance + norm.eps).sqrt()
        norm.bias.copy_(bias + slope * (mean - old_mean))
        norm.running_mean.copy_(mean * gains)
        norm.running_var.copy_(variance * gains**2)
        norm.weight.copy_(slope / gains * (norm.running_var.cpu().double() + norm.eps).sqrt())


def rescale(view: LinearMap, spread: float) -> Tensor:
    """Give each output's weights this spread, since large ones learn slowly. Returns the factors."""
    matrices = view.matrices()
    spreads = matrices.square().mean(1, keepdim=True).sqrt()
    gains = (spread / spreads).where((spreads > 1e-3 * spreads.mean()) & (spread > 0), 1)
    view.set_matrices(matrices * gains)
    if view.layer.bias is not None:
        view.layer.bias.mul_(gains.flatten())
    return gains.flatten().cpu().double()
