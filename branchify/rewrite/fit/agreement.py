"""How closely an ensemble follows its source."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from branchify.core.task import CLASS_AXIS, Task
from branchify.nn.plan import FitReport

POOR_AGREEMENT = 0.8
POOR_EXPLAINED = 0.7


def compare(pairs: Iterable[tuple[Tensor, Tensor]], task: Task) -> tuple[float | None, float]:
    """From pairs of (source, ensemble) outputs: the share of equal decisions, and the variance explained."""
    same = decisions = count = 0
    error = total = squares = torch.zeros((), dtype=torch.float64, device="cpu")
    for pair in pairs:
        theirs, ours = (_rows(task.logits(outputs)) for outputs in pair)
        if task.kind == "multiclass":
            # A shift of all the logits changes no prediction.
            theirs, ours = (logits - logits.mean(1, keepdim=True) for logits in (theirs, ours))
            agrees = theirs.argmax(1) == ours.argmax(1)
        else:
            agrees = (theirs > 0) == (ours > 0)
        same, decisions, count = same + int(agrees.sum()), decisions + agrees.numel(), count + len(theirs)
        error = error + (theirs - ours).square().sum()
        total, squares = total + theirs.sum(0), squares + theirs.square().sum(0)
    variance = (squares - total.square() / count).sum()
    # Outputs that never vary are explained in full by an ensemble that matches them.
    floor = 1e-9 * squares.sum() + 1e-30
    explained = 1 - (error / variance.clamp_min(floor)).item()
    return None if task.kind == "regression" else same / decisions, explained


def _rows(logits: Tensor) -> Tensor:
    """One for each input or pixel."""
    return logits.movedim(CLASS_AXIS, -1).flatten(0, -2).cpu().double()


def warn_if_poor(report: FitReport) -> None:
    decides_alike = report.agreement is None or report.agreement >= POOR_AGREEMENT
    if not (decides_alike and report.explained_variance >= POOR_EXPLAINED):
        warnings.warn(
            f"The ensemble follows its source poorly: {report.summary()}. Give more inputs, split later, "
            "use fewer branches or groups, or fine-tune it before use.",
            stacklevel=5,
        )
