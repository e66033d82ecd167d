"""Whether an ensemble follows its source, judged on inputs that were held out of the fit."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from branchify.core.outputs import main_output, with_batch_axis
from branchify.core.task import Task
from branchify.metrics.agreement import Agreement, agreement_of
from branchify.nn.plan import FitReport
from branchify.rewrite.trace.node_facts import tensors_in

GOOD, POOR = Agreement(0.8, 0.9), Agreement(0.7, 0.7)
_PART, _SHORTEST = 0.8, 8  # of each axis that an altered input shows, unless the axis is shorter than that

Outputs = tuple[Any, Any, int]  # the source's and the ensemble's, and for how many inputs


def follows(report: FitReport) -> bool:
    """Whether the ensemble can take its source's place."""
    return _reaches(report, GOOD)


def is_poor(report: FitReport) -> bool:
    return not _reaches(report, POOR)


def _reaches(report: FitReport, bar: Agreement) -> bool:
    """Agreement on generated inputs says little, since the source is sure of none of them."""
    decides_alike = (
        report.is_generated or report.agreement is None or report.agreement >= (bar.decisions or 0)
    )
    return decides_alike and report.explained_variance >= bar.explained_variance


def altered(one: Tensor) -> Tensor:
    """A random part of an input, enlarged to its size.

    A source is surest of the very inputs that it learned from, so that even a poor copy agrees on those.
    """
    for axis in range(min(1, one.ndim - 1), one.ndim):
        if (length := one.shape[axis]) >= _SHORTEST:
            start = (1 - _PART) * (length - 1) * torch.rand((), device="cpu")
            places = start + _PART * torch.arange(length, device="cpu")
            before, after = (
                one.index_select(axis, near.long().clamp_max(length - 1)) for near in (places, places + 1)
            )
            one = before.lerp(after, places.frac().view(-1, *[1] * (one.ndim - axis - 1)).to(one.dtype))
    return one


def measure(held_out: Iterable[Outputs], unfamiliar: Iterable[Outputs], task: Task) -> Agreement:
    """Decisions are the main output's, on the worse of the two sets. The variance is the worst output's."""
    plain, others = (
        [
            list(zip(logits_in(theirs, count, task), logits_in(ours, count, task), strict=True))
            for theirs, ours, count in part
        ]
        for part in (held_out, unfamiliar)
    )
    main, *rest = zip(*plain, strict=True)
    decisions, explained = agreement_of(main, task)
    explained = min([explained, *(agreement_of(pairs, Task("regression"))[1] for pairs in rest)])
    if others and decisions is not None:
        decisions = min(decisions, agreement_of((pairs[0] for pairs in others), task).decisions or 0)
    return Agreement(decisions, explained)


def logits_in(output: Any, batch: int, task: Task) -> list[Tensor]:
    """Each tensor of an output with a class axis, the main one first and with its ending undone."""
    others, main = list(tensors_in(output)), main_output(output)
    del others[next(index for index, one in enumerate(others) if one is main)]
    # One number for a whole batch, such as a penalty, has no variance to explain.
    columns = (one.reshape(-1, 1) if one.ndim < 2 else one for one in others if one.ndim)
    return [task.logits(with_batch_axis(main, batch)), *columns]
