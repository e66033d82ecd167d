"""What the checkpoints' outputs mean, also where there are no inputs to run them on."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from branchify._utils.introspect import private_copy
from branchify.core.info import ModelInfo, input_size_of
from branchify.core.running import answer_to
from branchify.core.task import Task, TaskKind
from branchify.core.task_finding import recorded_task, task_of
from branchify.errors import BranchifyError
from branchify.stacking.agreement import agreed_info
from branchify.stacking.checkpoints import Checkpoints

_LONGEST_SIDE_TRIED = 320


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
            inputs = _made_up(member) if inputs is None else inputs
            shapes[answer_to(member, inputs[:2]).logits.shape] = str(file)
        if recorded_task(member):
            task = task_of(member, torch.empty(0), stated)
        elif stated == "regression":
            task = Task(stated)
        else:
            task = task_of(member, _made_up(member) if inputs is None else inputs, stated, assumed=assumed)
        tasks[str(file)] = ModelInfo(task=task)
    if len(shapes) > 1:
        raise BranchifyError(
            f"{' and '.join(shapes.values())} have different numbers of classes. Leave one out."
        )
    agreed_info(tasks)
    return task if ignore_index is None else replace(task, ignore_index=ignore_index)


def _made_up(model: nn.Module) -> Tensor:
    for size in _likely_input_sizes(model):
        with suppress(Exception):  # a guess, on which the user's code may raise anything
            answer_to(model, inputs := torch.zeros(2, *size))
            return inputs
    raise BranchifyError(
        "The model records no task or input size, so it cannot be run to see whether it ends in a softmax. "
        "Give a batch of its inputs as example=, or in the command its input_size."
    )


def _likely_input_sizes(model: nn.Module) -> Iterator[tuple[int, ...]]:
    first = next((p for p in model.parameters() if p.ndim > 1), None)
    if first is not None and first.ndim == 2:
        yield (first.shape[1],)
    channels, *sides = input_size_of(model)
    yield channels, *(32 for _ in sides)  # quick, and what most networks take
    yield channels, *sides
    # A network that flattens its maps takes one size. Without weights, each try costs next to nothing.
    empty = private_copy(model, "meta")
    for side in range(1, _LONGEST_SIDE_TRIED):
        with suppress(Exception):
            empty(torch.empty(2, *(size := (channels, *(side for _ in sides))), device="meta"))
            yield size
