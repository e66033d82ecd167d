"""The paper's two learning-rate schedules, stretched to a run of any length."""

from collections.abc import Callable
from math import cos, pi

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from branchify._utils.checks import check_count

__all__ = ["cifar", "imagenet"]

_WARM_UP = 0.25


def _cifar(progress: float) -> float:
    return 1 - 0.99 * min(max((progress - 0.5) / 0.4, 0), 1)


def _imagenet(progress: float) -> float:
    return 0.1 ** sum(progress >= epoch / 150 for epoch in (50, 100, 130))


def _one_cycle(progress: float) -> float:
    if progress < _WARM_UP:
        return 0.04 + 0.96 * progress / _WARM_UP
    return (1 + cos(pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2


# The share of the base rate, from the share of training that is done.
FACTORS: dict[str, Callable[[float], float]] = {
    "cifar": _cifar,
    "imagenet": _imagenet,
    "one-cycle": _one_cycle,
}


def cifar(optimizer: Optimizer, total_steps: int) -> LambdaLR:
    """Constant for half of training, then falling linearly to 1% at nine tenths.

    `total_steps` is how often you will call `step()`, whether each batch or each epoch.
    """
    return _scheduler(_cifar, optimizer, total_steps)


def imagenet(optimizer: Optimizer, total_steps: int) -> LambdaLR:
    """Divided by 10 at the points where the paper's 150 epochs reach 50, 100 and 130."""
    return _scheduler(_imagenet, optimizer, total_steps)


def _scheduler(factor: Callable[[float], float], optimizer: Optimizer, total_steps: int) -> LambdaLR:
    total = check_count("total_steps", total_steps, 10**12)
    return LambdaLR(optimizer, lambda step: factor(step / total))
