"""`widths="latency"`: narrow the branches until the optimized ensemble takes the optimized source's time."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import nn

from branchify._utils.introspect import first_weight
from branchify._utils.timing import ratio, take_turns
from branchify.bench.workloads import random_images, settled, throughput_batch
from branchify.errors import BranchifyError
from branchify.inference.optimize import optimize
from branchify.nn.ensemble import Ensemble
from branchify.nn.plan import Deviation

LEAST_SHARE = 0.05
MOST_TRIALS = 5
_SECONDS = 1.5  # of timing, for each trial and batch size


def require_real_weights(source: nn.Module) -> None:
    if first_weight(source).is_meta:
        raise BranchifyError(
            'widths="latency" times the model, so build it on a real device and not on meta.'
        )


def match_latency(source: nn.Module, build: Callable[[float], Ensemble], tolerance: float) -> Ensemble:
    """No slower at batch 1 or at the throughput batch, and never above the source's parameters and MACs."""
    ensemble = build(1)
    size, device = ensemble.plan.input_size, first_weight(source).device
    batches = [random_images(source, count, size) for count in (1, throughput_batch(device))]
    source = settled(source, size)
    references = [partial(optimize(source, images), images) for images in batches]

    def slowdown(share: float) -> float:
        trial, ratios = settled(ensemble if share == 1 else build(share), size), []
        for images, reference in zip(batches, references, strict=True):
            ways = {"trial": partial(optimize(trial, images), images), "source": reference}
            times = take_turns(ways, device, _SECONDS)
            ratios.append(ratio(times["trial"], times["source"]).median)
        return max(ratios)

    share, measured = search(slowdown, tolerance)
    reason = (
        f"spend {share:.0%} of their budget, and the optimized ensemble took at most {measured:.2f}x the "
        f"source's time on {device.type} at batches of 1 and {len(batches[1])}"
    )
    if measured > 1 + tolerance:
        warnings.warn(
            f"No widths reached the source's time: the branches {reason}. "
            "Try fewer branches or a later split.",
            stacklevel=3,
        )
    ensemble = ensemble if share == 1 else build(share)
    deviations = (*ensemble.plan.deviations, Deviation("branches", reason))
    ensemble.plan = replace(ensemble.plan, deviations=deviations)
    return ensemble


def search(slowdown: Callable[[float], float], tolerance: float) -> tuple[float, float]:
    """The largest share tried that is fast enough, or else about as fast as any; and its slowdown."""
    tried = {1.0: slowdown(1.0)}
    while len(tried) < MOST_TRIALS:
        slow = [share for share in tried if tried[share] > 1 + tolerance]
        best = max(tried.keys() - slow, default=None)
        if best is not None and (best == 1 or tried[best] >= 1 - tolerance):
            break
        high = min(share for share in slow if share > (best or 0))
        if best is None:
            guess = high / tried[high] ** 3  # part of the time does not shrink with the widths
        else:
            guess = best + (high - best) * (1 - tried[best]) / (tried[high] - tried[best])
        if (guess := max(round(guess, 2), LEAST_SHARE)) in tried:
            break
        tried[guess] = slowdown(guess)
    fastest = min(tried.values())
    limit = (1 if fastest <= 1 + tolerance else fastest) + tolerance
    share = max(share for share in tried if tried[share] <= limit)
    return share, tried[share]
