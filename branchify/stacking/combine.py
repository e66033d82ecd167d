"""The two ways to combine checkpoints: mix their predictions, or average their weights."""

import warnings
from collections.abc import Iterable
from itertools import chain, islice
from math import hypot
from pathlib import Path

import torch
from torch import Tensor, nn

from branchify._utils.introspect import first_weight, private_copy
from branchify.core.batches import Batch, Batches, first_and_all
from branchify.core.info import ModelInfo
from branchify.core.norms import batch_norms, refresh_norms
from branchify.core.task import Task, TaskKind
from branchify.core.task_finding import task_of
from branchify.errors import BranchifyError
from branchify.metrics.evaluation import compare, evaluation_of
from branchify.nn.stack import Stack
from branchify.stacking.agreement import without_history
from branchify.stacking.checkpoints import Checkpoints, is_continuous, put
from branchify.stacking.listing import Paths, list_files
from branchify.stacking.matching import State, slots
from branchify.stacking.members_task import members_task
from branchify.stacking.weighting import Numbers, normalised

Shares = dict[Path, float]

# The mean of two unrelated weight matrices keeps 0.71 of their norm.
_LEAST_NORM_KEPT = 0.8
_CHECKED_BATCHES = 8
_CLEAR_LOSS = 0.05  # as a share of the score


def stack(
    model: nn.Module,
    paths: Paths,
    weights: Numbers | None = None,
    *,
    task: TaskKind | None = None,
    example: Tensor | None = None,
    ema: bool | None = None,
    key: str | None = None,
) -> Stack:
    """A module, in eval mode, that gives the log of the weighted mean of the checkpoints' probabilities.

    Args:
        model: The architecture, dtype and device. Its weights are not used, and it is not changed.
        paths: Files or runs, or their folder. Copies of one checkpoint count once.
        weights: One for each file; they are scaled to sum to 1. By default they are equal.
        task: "multilabel" mixes each tag's probability and gives log-odds; "regression" mixes the numbers. By
            default it is what the model records, else one class for each input or pixel.
        example: A batch of inputs, to see what the model ends in. Needed only if none can be made up.
        ema: Whether to take a file's EMA weights or its raw ones. By default EMA if present, with a notice.
        key: Where the weights are, if a file has several sets, such as "student".
    """
    checkpoints = Checkpoints(model, ema, key)
    shares = shares_of(checkpoints, paths, weights)
    return build_stack(checkpoints, shares, members_task(checkpoints, shares, example, task))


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
    Those that are the same in every checkpoint were frozen, and stay. The other arguments are as for `stack`.
    """
    checkpoints = Checkpoints(model, ema, key)
    shares = shares_of(checkpoints, paths, weights)
    result, norm_kept = build_average(checkpoints, shares, None)
    if norm_kept < _LEAST_NORM_KEPT:
        warnings.warn(
            "These checkpoints lie far apart, so their average may be worse than its members. "
            "Check it with stacking.compare, or use stacking.stack.",
            stacklevel=2,
        )
    if refresh is not None:
        batches, before = first_and_all(refresh)[1], private_copy(result)
        # Copied, since a loader may fill the same tensor again.
        sample = [batch._replace(inputs=batch.inputs.clone()) for batch in islice(batches, _CHECKED_BATCHES)]
        refresh_norms(result, chain(sample, batches), _frozen_norms(result, checkpoints, shares))
        if _is_clearly_worse(result, before, sample):
            warnings.warn(
                "Refreshed statistics score worse on their own batches, so the averaged ones are kept. "
                "Check that the batches are shuffled, and prepared as in training.",
                stacklevel=2,
            )
            return before
    return result


def shares_of(checkpoints: Checkpoints, paths: Paths, weights: Numbers | None) -> Shares:
    files = list_files(paths)
    values = [1.0] * len(files) if weights is None else normalised(weights).tolist()
    if len(values) != len(files):
        distinct = checkpoints.distinct_files(files)
        if len(values) != len(distinct):
            copies = f" ({len(distinct)} without copies)" if len(distinct) < len(files) else ""
            raise BranchifyError(
                f"There are {len(values)} weights for {len(files)} checkpoints{copies}. Give one for each."
            )
        files = distinct
    return {file: value for file, value in zip(files, values, strict=True) if value}


def build_stack(checkpoints: Checkpoints, shares: Shares, task: Task | None) -> Stack:
    files = checkpoints.distinct_files(shares)
    like = first_weight(checkpoints.model)
    weights = normalised([shares[file] for file in files])
    weights = weights.to(like.device, torch.promote_types(like.dtype, torch.float32))
    info = checkpoints.agreed(files)
    # One record serves the whole stack, whose file would otherwise hold a copy for each member.
    members = (without_history(ModelInfo.of(each)).attach_to(each) for each in map(checkpoints.load, files))
    result = Stack(members, weights, task or info.task).eval()
    return info.with_changes(task=ModelInfo.of(result).task).attach_to(result)


def build_average(
    checkpoints: Checkpoints, shares: Shares, refresh: Batches | None
) -> tuple[nn.Module, float]:
    """Also the share of the members' norm that the mean of their weight matrices keeps."""
    model = checkpoints.load(next(iter(shares)))
    # For a float32 model these are its own tensors, so the sum takes no further memory.
    totals = {
        name: slot.to(torch.promote_types(slot.dtype, torch.float32)).zero_() if is_continuous(slot) else slot
        for name, slot in slots(model).items()
    }
    matrices = [name for name, weight in model.named_parameters() if weight.ndim > 1 and name in totals]
    total_share = members_norm = 0.0
    for checkpoint in checkpoints.distinct(shares):
        _add(totals, checkpoint.state, share := shares[checkpoint.path])
        total_share += share
        members_norm += share * hypot(*(checkpoint.norms.get(name, 0) for name in matrices))
    norm = hypot(*(float(torch.linalg.vector_norm(totals[name])) for name in matrices))
    put(model, {name: t.div_(total_share) if is_continuous(t) else t for name, t in totals.items()})
    if refresh is not None:
        refresh_norms(model, refresh, _frozen_norms(model, checkpoints, shares))
    return checkpoints.agreed(shares).attach_to(model), norm / members_norm if members_norm else 1.0


def close_average(checkpoints: Checkpoints, shares: Shares) -> nn.Module | None:
    """None for several architectures, and for weights that lie too far apart to share a start."""
    if not checkpoints.share_an_architecture(shares):
        return None
    model, norm_kept = build_average(checkpoints, shares, None)
    return model if norm_kept >= _LEAST_NORM_KEPT else None


def _add(totals: State, state: State, share: float) -> None:
    """Whole numbers, such as a count of batches, are those of the last checkpoint."""
    for name, total in totals.items():
        if is_continuous(total):
            total.add_(state[name].to(total.device), alpha=share)
        else:
            total.copy_(state[name])


def _frozen_norms(model: nn.Module, checkpoints: Checkpoints, files: Iterable[Path]) -> list[nn.Module]:
    """Training moves a norm's statistics at every step, unless it is frozen."""
    norms = set(batch_norms(model))
    frozen = {f"{path}.running_var".lstrip("."): m for path, m in model.named_modules() if m in norms}
    states = (checkpoints.read(file).state for file in files)
    first = next(states)
    for state in states:
        frozen = {
            name: norm
            for name, norm in frozen.items()
            # A moving average of the weights rounds what stays the same.
            if torch.allclose(state[name].float().cpu(), first[name].float().cpu(), rtol=1e-4)
        }
    return list(frozen.values())


def _is_clearly_worse(model: nn.Module, other: nn.Module, sample: list[Batch]) -> bool:
    try:
        task = task_of(other, sample[0].inputs, assumed="multiclass")
        change = compare(evaluation_of(model, sample, task), evaluation_of(other, sample, task))
    except BranchifyError:
        return False  # the batches have no labels that can be scored
    gap = change.differences[change.main_score]
    return change.outcome(change.main_score) == "worse" and abs(gap.difference) > _CLEAR_LOSS * gap.second
