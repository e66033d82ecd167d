"""Time functions turn by turn, so that a change in the machine's speed meets them all alike."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import quantiles
from time import perf_counter
from typing import TypeVar

import torch

K = TypeVar("K")

_WARM_UP_CALLS = 2  # the first builds kernels, and the second still meets cold memory
_SHORTEST_TURN = 0.002  # seconds; the clock and the wait for a GPU must not count for much


@dataclass(frozen=True)
class Spread:
    """A median and the quartiles around it."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        low, middle, high = quantiles(values, n=4, method="inclusive")
        return Spread(middle, low, high)


def take_turns(
    functions: Mapping[K, Callable[[], object]], device: torch.device, seconds: float, least_turns: int = 5
) -> dict[K, list[float]]:
    """The seconds of one call, for each turn. Together the turns take about `seconds`."""

    def timed(function: Callable[[], object], calls: int) -> float:
        synchronize()
        start = perf_counter()
        for _ in range(calls):
            function()
        synchronize()
        return (perf_counter() - start) / calls

    def synchronize() -> None:
        torch.get_device_module(device).synchronize(*[device] * (device.type == "cuda"))

    warm = [min(timed(function, 1) for _ in range(_WARM_UP_CALLS)) for function in functions.values()]
    calls, order = ceil(_SHORTEST_TURN / max(warm)), list(functions)
    times: dict[K, list[float]] = {key: [] for key in functions}
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(max(round(seconds / (calls * sum(warm))), least_turns)):
            for key in order:
                times[key].append(timed(functions[key], calls))
            order.reverse()
    finally:
        if was_collecting:
            gc.enable()
    return times


def ratio(times: Sequence[float], reference: Sequence[float]) -> Spread:
    """Taken within each turn."""
    return Spread.of([a / b for a, b in zip(times, reference, strict=True)])
