"""The two ways to combine checkpoints: mix their predictions, or average their weights."""

import warnings
from collections.abc import Iterator
from math import hypot
from pathlib import Path

import torch
from torch import nn

from branchify._utils.introspect import first_weight
from branchify.core.batches import Batches
from branchify.core.info import ModelInfo
from branchify.core.norms import refresh_norms
from branchify.core.task import Task, TaskKind
from branchify.errors import BranchifyError
from branchify.nn.stack import Stack
from branchify.stacking.checkpoints import Checkpoint, Checkpoints, is_continuous, put
from branchify.stacking.listing import Paths, list_files
from branchify.stacking.matching import State, slots
from branchify.stacking.tasks import task_without_data
from branchify.stacking.weighting import Numbers, normalised

Shares = dict[Path, float]

# The mean of two unrelated weight matrices keeps 0.71 of their norm.
LEAST_NORM_KEPT = 0.8


def stack(
    model: nn.Module,
    paths: Paths,
    weights: Numbers | None = None,
    *,
    task: TaskKind | None = None,
    ema: bool | None = None,
    key: str | None = None,
) -> Stack:
    """A module, in eval mode, that gives the log of the weighted mean of the checkpoints' probabilities.

    Args:
        model: The architecture, dtype and device. Its weights are not used, and it is not changed.
        paths: Files, or their folder. Copies of one checkpoint count once.
        weights: One for each file; they are scaled to sum to 1. By default they are equal.
        task: "multilabel" mixes each tag's probability and gives log-odds; "regression" mixes the numbers. By
            default it is what the model records, else one class for each input or pixel.
        ema: Whether to take a file's EMA weights or its raw ones. By default EMA if present, with a notice.
        key: Where the weights are, if a file has several sets, such as "student".
    """
    checkpoints = Checkpoints(model, ema, key)
    result = build_stack(checkpoints, shares_of(checkpoints, paths, weights), None)
    shown = task_without_data(result.members[0], task)
    if shown is None and task is not None:
        shown = Task(task)
    if shown is not None:
        result.settle(shown)
    if task is None and shown == Task("multilabel") and ModelInfo.of(checkpoints.model).task is None:
        warnings.warn(
            "The model has one output, which is mixed as the logit of a yes or no. "
            "Pass task='regression' if it is a number, or task='multilabel' to confirm.",
            stacklevel=2,
        )
    return result


def average(
    model: nn.Module,
    paths: Paths,
    weights: Numbers | None = None,
    *,
    refresh: Batches | None = None,
    ema: bool | None = None,
    key: str | None = None,
) -> nn.Module:
    """A copy of the model, in eval mode, with the weighted mean of the checkpoints' parameters.

    BatchNorm statistics are averaged too, or with `refresh` are measured on those shuffled training batches.
    The other arguments are those of `stack`.
    """
    checkpoints = Checkpoints(model, ema, key)
    result, norm_kept = build_average(checkpoints, shares_of(checkpoints, paths, weights), refresh)
    if norm_kept < LEAST_NORM_KEPT:
        warnings.warn(
            "These checkpoints lie far apart, so their average may be worse than its members. "
            "Check it with stacking.compare, or use stacking.stack.",
            stacklevel=2,
        )
    return result


def shares_of(checkpoints: Checkpoints, paths: Paths, weights: Numbers | None) -> Shares:
    files = list_files(paths)
    values = [1.0] * len(files) if weights is None else normalised(weights).tolist()
    if len(values) != len(files):
        distinct = [checkpoint.path for checkpoint in checkpoints.distinct(files)]
        if len(values) != len(distinct):
            copies = f" ({len(distinct)} without copies)" if len(distinct) < len(files) else ""
            raise BranchifyError(
                f"There are {len(values)} weights for {len(files)} checkpoints{copies}. Give one for each."
            )
        files = distinct
    return {file: value for file, value in zip(files, values, strict=True) if value}


def _weighted(checkpoints: Checkpoints, shares: Shares) -> Iterator[tuple[Checkpoint, float]]:
    return ((checkpoint, shares[checkpoint.path]) for checkpoint in checkpoints.distinct(shares))


def build_stack(checkpoints: Checkpoints, shares: Shares, task: Task | None) -> Stack:
    members = {put(checkpoints.blank(), c.state): share for c, share in _weighted(checkpoints, shares)}
    like = first_weight(checkpoints.model)
    weights = normalised(list(members.values())).to(
        like.device, torch.promote_types(like.dtype, torch.float32)
    )
    result = ModelInfo.of(checkpoints.model).attach_to(Stack(members, weights).eval())
    if task is not None:
        result.settle(task)
    return result


def build_average(
    checkpoints: Checkpoints, shares: Shares, refresh: Batches | None
) -> tuple[nn.Module, float]:
    """Also the share of the members' norm that the mean of their weight matrices keeps."""
    model = checkpoints.load(next(iter(shares))) if checkpoints.is_lazy else checkpoints.blank()
    # For a float32 model these are its own tensors, so the sum takes no further memory.
    totals = {
        name: slot.to(torch.promote_types(slot.dtype, torch.float32)).zero_() if is_continuous(slot) else slot
        for name, slot in slots(model).items()
    }
    matrices = [name for name, weight in model.named_parameters() if weight.ndim > 1 and name in totals]
    total_share = members_norm = 0.0
    for checkpoint, share in _weighted(checkpoints, shares):
        _add(totals, checkpoint.state, share)
        total_share += share
        members_norm += share * hypot(*(checkpoint.norms.get(name, 0) for name in matrices))
    norm = hypot(*(float(torch.linalg.vector_norm(totals[name])) for name in matrices))
    put(model, {name: t.div_(total_share) if is_continuous(t) else t for name, t in totals.items()})
    if refresh is not None:
        refresh_norms(model, refresh)
    return model, norm / members_norm if members_norm else 1.0


def _add(totals: State, state: State, share: float) -> None:
    """Whole numbers, such as a count of batches, are those of the last checkpoint."""
    for name, total in totals.items():
        if is_continuous(total):
            total.add_(state[name].to(total.device), alpha=share)
        else:
            total.copy_(state[name])
