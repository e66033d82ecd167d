"""`widths="latency"`: find a plan whose optimized ensemble takes the optimized source's time."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

from torch import nn

from branchify.nn.plan import Deviation
from branchify.rewrite.solve.planner import Planner
from branchify.rewrite.solve.scheme import Scheme

# Within this of the source's time, no parameter is given up. It leaves a point of 1.05x for timing noise.
ALLOWED_SLOWDOWN = 0.04
LEAST_GAIN = 0.01  # a change that saves less time than this is not kept
LEAST_SHARE = 0.05
MOST_SHARES = 5


class Timer(Protocol):
    """As text, it says where it measures."""

    def slowdown(self, model: nn.Module) -> float:
        """The model's time as a multiple of the source's."""


def match_latency(
    planner: Planner, best: Scheme, build: Callable[[Scheme], nn.Module], stopwatch: Timer, tolerance: float
) -> tuple[Scheme, Deviation]:
    """From `best` on, plans at parity go first. Only if none is fast enough do the branches get narrower."""
    timed: dict[object, float] = {}

    def slowdown(scheme: Scheme) -> float:
        plan = planner.decide(scheme).plan
        if (layers := (plan.split, plan.trunk, plan.branches)) not in timed:
            timed[layers] = stopwatch.slowdown(build(scheme))
        return timed[layers]

    allowed = 1 + max(tolerance, ALLOWED_SLOWDOWN)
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
            stacklevel=4,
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
