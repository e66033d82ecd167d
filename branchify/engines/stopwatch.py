"""Time models against their source, once both are optimized."""

from functools import partial

from torch import nn

from branchify._utils.checks import InputSize
from branchify._utils.introspect import first_weight
from branchify._utils.timing import ratio, take_turns
from branchify.engines.optimize import optimize
from branchify.engines.workloads import random_images, settled, throughput_batch

_SECONDS = 2.0  # of timing, for each trial and batch size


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
