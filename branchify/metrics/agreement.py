"""How closely one model's outputs follow another's."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from branchify.core.task import CLASS_AXIS, Task


class Agreement(NamedTuple):
    decisions: float | None  # the share of equal labels, tags or pixels. None for regression
    explained_variance: float  # of the reference's logits: 1 is a perfect match


def agreement_of(pairs: Iterable[tuple[Tensor, Tensor]], task: Task) -> Agreement:
    """From the logits of a reference and of the model that follows it, a batch at a time."""
    same = decisions = count = 0
    error = total = squares = torch.zeros((), dtype=torch.float64, device="cpu")
    for pair in pairs:
        theirs, ours = (comparable_rows(logits, task).cpu().double() for logits in pair)
        first, second = task.decisions(theirs), task.decisions(ours)
        if first is not None and second is not None:
            same, decisions = same + int((first == second).sum()), decisions + first.numel()
        count, error = count + len(theirs), error + (theirs - ours).square().sum()
        total, squares = total + theirs.sum(0), squares + theirs.square().sum(0)
    variance = (squares - total.square() / count).sum()
    # Outputs that never vary are explained in full by a model that matches them.
    floor = 1e-9 * squares.sum() + 1e-30
    return Agreement(same / decisions if decisions else None, 1 - (error / variance.clamp_min(floor)).item())


def comparable_rows(logits: Tensor, task: Task) -> Tensor:
    """One for each input or pixel. A shift of all the classes' logits changes nothing, and is taken out."""
    rows = logits.movedim(CLASS_AXIS, -1).flatten(0, -2)
    return rows - rows.mean(1, keepdim=True) if task.kind == "multiclass" else rows
