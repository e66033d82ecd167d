"""`branchify stack --also`: checkpoints of several architectures, which only distillation can combine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from branchify import stacking
from branchify._utils.introspect import first_weight
from branchify.core.info import ModelInfo
from branchify.data.labelled import LabelledData
from branchify.errors import BranchifyError
from branchify.stacking.compare import score_as_compared
from branchify.stacking.comparison import TITLES
from branchify.stacking.matching import OtherArchitecture
from branchify.workflows.stack import inputs


def model_among(
    spec: str, files: Sequence[Path], num_classes: int | None, ema: bool | None, key: str | None
) -> nn.Module:
    """Built like the first file that fits it."""
    faults = []
    for file in files:
        try:
            return inputs.model_like(spec, file, num_classes, ema, key)
        except OtherArchitecture as fault:
            faults.append(fault)
    raise BranchifyError(f"No checkpoint fits {spec}. {faults[0]}")


def fed_like(
    first: nn.Module, spec: str, other: nn.Module, changes: dict[str, Any], dataset: LabelledData | None
) -> nn.Module:
    """All checkpoints get the first one's images. Another scaling of pixels would spoil their answers."""
    ours, theirs = ModelInfo.of(first).preprocessing, inputs.describe(other, changes, dataset)
    if ours and theirs and (ours.mean, ours.std) != (theirs.mean, theirs.std):
        raise BranchifyError(
            f"{spec} takes pixels with mean {theirs.mean} and std {theirs.std}, and the first model with "
            f"{ours.mean} and {ours.std}. If they were trained on the same, give that as --mean and --std."
        )
    return other.to(first_weight(first).device)


def scores_beside_teachers(
    student: nn.Module,
    models: Sequence[nn.Module],
    files: Sequence[Path],
    dataset: LabelledData,
    batches: Mapping[str, inputs.ImageBatches],
    **reading: Any,
) -> dict[str, dict[str, float]]:
    """For each checkpoint, and then for the student as "distilled"."""

    def scores(model: nn.Module) -> dict[str, float]:
        task = replace(ModelInfo.of(model).task or dataset.task, ignore_index=dataset.task.ignore_index)
        return score_as_compared(model, task, batches["val"], batches.get("test")).measured()

    found = {}
    for file in files:
        for model in models:
            try:
                found[str(file)] = scores(stacking.average(model, file, **reading))
            except OtherArchitecture:
                continue
    return found | {"distilled": scores(student)}


def table(scores: Mapping[str, Mapping[str, float]]) -> str:
    header = "".join(f"{TITLES[name]:>10}" for name in scores["distilled"])
    rows = ("".join(f"{value:10.4f}" for value in own.values()) + f"  {name}" for name, own in scores.items())
    return "\n".join([header, *rows])
