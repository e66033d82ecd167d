"""Work on some rows at a time, so that a table with thousands of classes is never copied whole."""

from collections.abc import Callable

import torch
from torch import Tensor

_VALUES_AT_A_TIME = 2**18


def row_slices(rows: int, values_per_row: int) -> list[slice]:
    step = max(_VALUES_AT_A_TIME // max(values_per_row, 1), 1)
    return [slice(start, start + step) for start in range(0, rows, step)]


def by_rows(function: Callable[..., Tensor], table: Tensor, *columns: Tensor) -> Tensor:
    """`function(table, *columns)`, for a function that treats each row alone. The table must have a row."""
    slices = row_slices(len(table), table[0].numel())
    return torch.cat([function(table[rows], *(column[rows] for column in columns)) for rows in slices])
