"""Leave a fitted branch ready to train, without changing what it predicts."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.introspect import is_frozen_batch_norm, is_intercepted
from branchify.nn.programs.subnet import Subnet
from branchify.rewrite.build.initialise import FreshWeights
from branchify.rewrite.fit.linear_maps import LinearMap, StandardisedConvMap, linear_map
from branchify.rewrite.fit.walk import Walk


def is_batch_norm(module: nn.Module | None) -> bool:
    """One that keeps statistics, and normalises the very values that it is given."""
    if not isinstance(module, nn.modules.batchnorm._BatchNorm):
        return False
    return module.running_mean is not None and not is_intercepted(module)


def norm_after(walk: Walk, index: int, view: LinearMap) -> int | None:
    """A BatchNorm that reads the channels of the layer about to run, if neither has anything else to do."""
    reader, *others = walk.readers[index] or [index]
    norm = walk.module(reader)
    is_norm = is_batch_norm(norm) or (norm and is_frozen_batch_norm(norm) and not is_intercepted(norm))
    if others or not is_norm or not all(map(walk.is_only_use, (index, reader))):
        return None
    if is_intercepted(view.layer):
        return None
    return reader if view.channel_axis == 1 or walk.inputs(index)[0].ndim == 2 else None


def prepare_for_training(
    branch: Subnet, features: Iterable[Any], fitted: Container[str], source: Subnet, fresh: FreshWeights
) -> None:
    """Each norm takes the statistics of its new inputs, and a fitted layer before it a fresh one's size."""
    walk, norms, feeders = Walk(branch), dict[int, NormStatistics](), {}
    for batch in features:
        walk.start([batch])
        for index in range(1, len(walk.steps)):
            module: Any = walk.module(index)
            path, view = str(walk.steps[index].target), linear_map(module)
            if view and path in fitted and not isinstance(view, StandardisedConvMap):
                feeders[norm_after(walk, index, view)] = f"{path}.weight", view
            if is_batch_norm(module) and None not in (module.weight, module.bias) and walk.is_only_use(index):
                norms.setdefault(index, NormStatistics(module)).add(walk.inputs(index)[0])
            walk.advance(index)
    for index, statistics in norms.items():
        if index not in feeders:
            statistics.adopt()
            continue
        path, view = feeders[index]
        drawn = fresh.draw(path, source.get_parameter(path), tuple(view.layer.weight.shape), view.groups)
        statistics.adopt(_rescale(view, drawn.float().square().mean().sqrt().item()))


class NormStatistics:
    """The mean and variance of what reaches a BatchNorm."""

    def __init__(self, norm: Any) -> None:
        self.norm, self.count = norm, 0
        self.sums = torch.zeros(2, len(norm.running_mean), dtype=torch.float64, device="cpu")

    def add(self, batch: Tensor) -> None:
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


def _rescale(view: LinearMap, spread: float) -> Tensor:
    """Give each output's weights this spread, since large ones learn slowly. Returns the factors."""
    matrices = view.matrices()
    spreads = matrices.square().mean(1, keepdim=True).sqrt()
    gains = (spread / spreads).where((spreads > 1e-3 * spreads.mean()) & (spread > 0), 1)
    view.set_matrices(matrices * gains)
    if view.layer.bias is not None:
        view.layer.bias.mul_(gains.flatten())
    return gains.flatten().cpu().double()
