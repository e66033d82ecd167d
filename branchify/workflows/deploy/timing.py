"""Time ONNX files in turns, on real images: with early exit the time depends on them."""

from collections.abc import Callable, Mapping
from itertools import cycle
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from branchify._utils.timing import take_turns
from branchify.engines.onnx_engines import OnnxRuntime

K = TypeVar("K")

IMAGES = 128
_IMAGES_IN_A_TURN = 8
_SECONDS = 4.0  # which small models fill with further turns


def milliseconds_of(graphs: Mapping[K, Path | bytes], images: Tensor, batch_size: int) -> dict[K, float]:
    """The mean for one image. In each turn, all meet the same images."""
    size = max(_IMAGES_IN_A_TURN // batch_size, 1) * batch_size
    rows = torch.arange(max(len(images) // size, 1) * size) % len(images)
    turns = [turn.split(batch_size) for turn in images[rows].split(size)]

    def turn_of(run: OnnxRuntime) -> Callable[[], object]:
        coming = cycle(turns)
        return lambda: [run(batch) for batch in next(coming)]

    calls = {key: turn_of(OnnxRuntime(graph)) for key, graph in graphs.items()}
    times = take_turns(calls, torch.device("cpu"), _SECONDS, max(len(turns), 5))
    return {key: 1000 * sum(seconds) / (len(seconds) * size) for key, seconds in times.items()}
