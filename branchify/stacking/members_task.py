"""What the checkpoints' outputs mean, also where there are no inputs to run them on."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from branchify.core.info import ModelInfo
from branchify.core.running import run_batch
from branchify.core.task import Task, TaskKind
from branchify.core.task_finding import recorded_task, task_of
from branchify.errors import BranchifyError
from branchify.nn.made_up_inputs import made_up_inputs
from branchify.stacking.agreement import agreed_info
from branchify.stacking.checkpoints import Checkpoints


def members_task(
    checkpoints: Checkpoints,
    files: Collection[Path],
    inputs: Tensor | None,
    stated: TaskKind | None,
    assumed: TaskKind | None = None,
    ignore_index: int | None = None,
) -> Task:
    """`task_of`, on which the files and their architectures must agree."""
    info, tasks, shapes = checkpoints.agreed(files), {}, {}
    examples = {checkpoints.reader_of(file): file for file in files}
    for reader, file in examples.items():
        if inputs is not None:
            checkpoints.read(file)  # which gives lazy layers their shapes
            reader.wake_lazy_layers(inputs)
        member = info.with_changes(task=checkpoints.info_of(file).task).attach_to(checkpoints.load(file))
        if len(examples) > 1:
            inputs = made_up_inputs(member) if inputs is None else inputs
            shapes[run_batch(member, inputs[:2]).logits.shape] = str(file)
        if recorded_task(member):
            task = task_of(member, torch.empty(0), stated)
        elif stated == "regression":
            task = Task(stated)
        else:
            task = task_of(
                member, made_up_inputs(member) if inputs is None else inputs, stated, assumed=assumed
            )
        tasks[str(file)] = ModelInfo(task=task)
    if len(shapes) > 1:
        raise BranchifyError(
            f"{' and '.join(shapes.values())} have different numbers of classes. Leave one out."
        )
    agreed_info(tasks)
    return task if ignore_index is None else replace(task, ignore_index=ignore_index)
