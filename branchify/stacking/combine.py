"""The two ways to combine checkpoints: mix their predictions, or average their weights."""

import warnings
from collections.abc import Iterator
from math import hypot
from pathlib import Path

import torch
from torch import nn

from branchify._utils.introspect import first_weight
from branchify.errors import BranchifyError
from branchify.nn.batches import Batches
from branchify.nn.info import ModelInfo
from branchify.nn.norms import refresh_norms
from branchify.nn.stack import Stack
from branchify.stacking.checkpoints import Checkpoint, Checkpoints, put
from branchify.stacking.listing import Paths, list_files
from branchify.stacking.matching import State, slots
from branchify.stacking.weighting import Numbers, normalised

Shares = dict[Path, float]

# The mean of two unrelated weight matrices keeps 0.71 of their norm.
_LEAST_NORM_KEPT = 0.8


def stack(
    model: nn.Module,
    paths: Paths,
    weights: Numbers | None = None,
    *,
    ema: bool | None = None,
    key: str | None = None,
) -> Stack:
    """A module, in eval mode, that gives the log of the weighted mean of the checkpoints' probabilities.

    Args:
        model: The architecture, dtype and device. Its weights are not used, and it is not changed.
        paths: Files, or their folder. Copies of one checkpoint count once.
        weights: One for each file; they are scaled to sum to 1. By default they are equal.
        ema: Whether to take a file's EMA weights or its raw ones. By default EMA if present, with a notice.
        key: Where the weights are, if a file has several sets, such as "student".
    """
    checkpoints = Checkpoints(model, ema, key)
    return build_stack(checkpoints, _shares(checkpoints, paths, weights))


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
    result, norm_kept = build_average(checkpoints, _shares(checkpoints, paths, weights), refresh)
    if norm_kept < _LEAST_NORM_KEPT:
        warnings.warn(
            "These checkpoints lie far apart, so their average may be worse than its members. "
            "Check it with stacking.compare, or use stacking.stack.",
            stacklevel=2,
        )
    return result


def _shares(checkpoints: Checkpoints, paths: Paths, weights: Numbers | None) -> Shares:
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


def build_stack(checkpoints: Checkpoints, shares: Shares) -> Stack:
    members = {put(checkpoints.blank(), c.state): share for c, share in _weighted(checkpoints, shares)}
    like = first_weight(checkpoints.model)
    weights = normalised(list(members.values())).to(
        like.device, torch.promote_types(like.dtype, torch.float32)
    )
    return ModelInfo.of(checkpoints.model).attach_to(Stack(members, weights).eval())


def build_average(
    checkpoints: Checkpoints, shares: Shares, refresh: Batches | None
) -> tuple[nn.Module, float]:
    """Also the share of the members' norm that the mean of their weight matrices keeps."""
    model = checkpoints.blank()
    # For a float32 model these are its own tensors, so the sum takes no further memory.
    totals = {
        name: slot.to(torch.promote_types(slot.dtype, torch.float32)).zero_()
        if slot.is_floating_point()
        else slot
        for name, slot in slots(model).items()
    }
    matrices = [name for name, weight in model.named_parameters() if weight.ndim > 1 and name in totals]
    total_share = members_norm = 0.0
    for checkpoint, share in _weighted(checkpoints, shares):
        _add(totals, checkpoint.state, share)
        total_share += share
        members_norm += share * hypot(*(checkpoint.norms.get(name, 0) for name in matrices))
    norm = hypot(*(float(totals[name].float().norm()) for name in matrices))
    put(model, {name: t.div_(total_share) if t.is_floating_point() else t for name, t in totals.items()})
    if refresh is not None:
        refresh_norms(model, refresh)
    return model, norm / members_norm if members_norm else 1.0


def _add(totals: State, state: State, share: float) -> None:
    """Whole numbers, such as a count of batches, are those of the last checkpoint."""
    for name, total in totals.items():
        if total.is_floating_point():
            total.add_(state[name].to(total.device), alpha=share)
        else:
            total.copy_(state[name])
