"""`widths="latency"`: find a plan whose optimized ensemble takes the optimized source's time."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import nn

from branchify._utils.checks import InputSize
from branchify._utils.introspect import first_weight
from branchify._utils.timing import ratio, take_turns
from branchify.engines.optimize import optimize
from branchify.engines.workloads import random_images, settled, throughput_batch
from branchify.errors import BranchifyError
from branchify.nn.plan import Deviation
from branchify.rewrite.solve.planner import Planner
from branchify.rewrite.solve.scheme import Scheme

# Within this of the source's time, no parameter is given up. It leaves a point of 1.05x for timing noise.
ALLOWED_SLOWDOWN = 0.04
LEAST_GAIN = 0.01  # a change that saves less time than this is not kept
LEAST_SHARE = 0.05
MOST_SHARES = 5
_SECONDS = 2.0  # of timing, for each trial and batch size


def require_real_weights(source: nn.Module) -> None:
    if first_weight(source).is_meta:
        raise BranchifyError(
            'widths="latency" times the model, so build it on a real device and not on meta.'
        )


class Stopwatch:
    """Times models against a source, in the engine that was asked for or that runs the source fastest."""

    def __init__(self, source: nn.Module, size: InputSize, engine: str) -> None:
        self._size, self._device = size, first_weight(source).device
        self._images = random_images(source, throughput_batch(self._device), size)
        self._source = optimize(settled(source, size), self._images, engine=engine)  # type: ignore[arg-type]

    def slowdown(self, model: nn.Module) -> float:
        """The larger of the ratios at batch 1 and at the throughput batch."""
        trial = optimize(settled(model, self._size), self._images, engine=self._source.engine)  # type: ignore[arg-type]
        ratios = []
        for images in (self._images[:1], self._images):
            ways = {"trial": partial(trial, images), "source": partial(self._source, images)}
            times = take_turns(ways, self._device, _SECONDS)
            ratios.append(ratio(times["trial"], times["source"]).median)
        return max(ratios)

    def __str__(self) -> str:
        return f"in {self._source.engine} on {self._device.type} at batches of 1 and {len(self._images)}"


def match_latency(
    planner: Planner, build: Callable[[Scheme], nn.Module], stopwatch: Stopwatch, tolerance: float
) -> tuple[Scheme, Deviation]:
    """Plans at parity are tried first. Only if none is fast enough do the branches get narrower."""
    timed: dict[object, float] = {}

    def slowdown(scheme: Scheme) -> float:
        plan = planner.decide(scheme).plan
        if (layers := (plan.split, plan.trunk, plan.branches)) not in timed:
            timed[layers] = stopwatch.slowdown(build(scheme))
        return timed[layers]

    allowed = 1 + max(tolerance, ALLOWED_SLOWDOWN)
    best = planner.default()
    for change in _changes(planner.later_splits(best.split)):
        if slowdown(best) <= allowed:
            break
        changed = change(best)
        if planner.try_to_decide(changed) and slowdown(changed) <= max(slowdown(best) - LEAST_GAIN, allowed):
            best = changed
    if slowdown(best) > allowed:
        share = largest_share(lambda share: slowdown(replace(best, share=share)), allowed)
        best = replace(best, share=share)

    reason = (
        f"spend {best.share:.0%} of their budget, and the optimized ensemble took at most "
        f"{slowdown(best):.2f}x the source's time {stopwatch}"
    )
    if slowdown(best) > allowed:
        warnings.warn(
            f"No widths reached the source's time: the branches {reason}. "
            "Try fewer branches or a later split.",
            stacklevel=3,
        )
    return best, Deviation("branches", reason)


def _changes(later_splits: list[str]) -> Iterator[Callable[[Scheme], Scheme]]:
    """Those that take least from the ensemble come first."""
    yield partial(replace, block=32)
    yield partial(replace, grouped="spatial")
    for split in later_splits[:1]:
        yield partial(replace, split=split)
    yield partial(replace, grouped="none")
    for split in later_splits[1:]:
        yield partial(replace, split=split)


def largest_share(slowdown: Callable[[float], float], allowed: float) -> float:
    """The largest share tried that is fast enough, or else about as fast as any."""
    tried, aim = {1.0: slowdown(1.0)}, allowed - LEAST_GAIN
    while len(tried) < MOST_SHARES:
        slow = [share for share in tried if tried[share] > allowed]
        best = max(tried.keys() - slow, default=None)
        if best is not None and (best == 1 or tried[best] >= aim - LEAST_GAIN):
            break
        high = min(share for share in slow if share > (best or 0))
        if best is None:
            guess = high * (aim / tried[high]) ** 4  # part of the time does not shrink with the widths
        else:
            guess = best + (high - best) * (aim - tried[best]) / (tried[high] - tried[best])
        if (guess := max(round(guess, 2), LEAST_SHARE)) in tried:
            break
        tried[guess] = slowdown(guess)
    fastest = min(tried.values())
    limit = allowed if fastest <= allowed else fastest + 2 * LEAST_GAIN
    return max(share for share in tried if tried[share] <= limit)
