"""Give the layers after a global average a row for each of many positions, and not one for each input.

A classifier may have more features than there are inputs to fit it on. It is linear, or nearly, so it can as
well be fitted to the vectors that are averaged.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ROWS_AN_INPUT = 16
_SPREAD = 0.3  # of a position's distance from the average. The average itself is what counts in the end


@dataclass(frozen=True)
class Pooling:
    step: int
    channel_axis: int

    def as_rows(self, maps: Tensor, average: Tensor, seed: int) -> Tensor:
        """In place of `average`, a larger batch. One seed picks the same positions in every network."""
        vectors = _by_position(maps, self.channel_axis)
        generator = torch.Generator().manual_seed(seed)
        order = torch.rand(vectors.shape[:2], generator=generator, device="cpu").argsort(1).to(maps.device)
        picked = vectors.take_along_dim(order[:, :_ROWS_AN_INPUT, None], 1)
        rows = average.reshape(len(maps), 1, -1) + _SPREAD * (picked - picked.mean(1, keepdim=True))
        return rows.reshape(-1, *average.shape[1:])


def averaged_axis(maps: Any, result: Any) -> int | None:
    """The channel axis of `maps`, if `result` is their average over all the other axes but the batch."""
    if not (isinstance(maps, Tensor) and isinstance(result, Tensor)) or maps.ndim < 3 or result.ndim < 2:
        return None
    for axis in (1, -1):
        if len(result) == len(maps) and result.numel() == len(maps) * maps.shape[axis] < maps.numel():
            average = _by_position(maps.float(), axis).mean(1)
            if (average - result.reshape(len(maps), -1)).norm() < 0.01 * average.norm():
                return axis
    return None


def _by_position(maps: Tensor, channel_axis: int) -> Tensor:
    return maps.movedim(channel_axis, -1).flatten(1, -2)
