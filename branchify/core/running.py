"""The one loop that runs a model over batches. It owns the mode, device and dtype, NaN, and the error."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from branchify._utils.introspect import first_weight, private_copy
from branchify.core.answer import Answer, forward_answer
from branchify.core.batches import Batch, Batches, first_and_all
from branchify.core.task import Task
from branchify.errors import BranchifyError, summarise

AS_GIVEN = Task("regression")  # undoes no ending, so an answer holds the outputs themselves


def answers(
    model: nn.Module, data: Batches, task: Task, title: str = "The model"
) -> Iterator[tuple[Batch, Answer]]:
    """Each batch with the model's answer, which stays on the model's device. `task_of` gives the task."""
    model = in_eval_mode(model)
    for batch in first_and_all(data)[1]:
        answer = run_batch(model, batch.inputs, task)
        if not (is_sound := sound_rows(answer, task)).all():
            where = f"for {batch.names[int((~is_sound).nonzero()[0])]}" if batch.names else "on the data"
            raise BranchifyError(f"{title} gives NaN or infinity {where}. Check its weights and its inputs.")
        yield batch, answer


@torch.no_grad()
def run_batch(model: nn.Module, inputs: Tensor, task: Task = AS_GIVEN) -> Answer:
    """One step of `answers`: for inputs from any device and in any precision, in the model's present mode."""
    with running_on(inputs):
        return forward_answer(model, as_input_of(model, inputs), task)


def sound_rows(answer: Answer, task: Task) -> Tensor:
    """For each input, whether every member's answer is a number."""
    return task.is_sound(answer.member_logits).transpose(0, 1).flatten(1).all(1)


def in_eval_mode(model: nn.Module) -> nn.Module:
    """The model itself if it is, and otherwise a copy. An engine has no weights, and no mode."""
    is_training = any(module.training for module in model.modules())
    return private_copy(model).eval() if is_training and has_weights(model) else model


def has_weights(model: nn.Module) -> bool:
    return next(model.parameters(), None) is not None


def as_input_of(model: nn.Module, inputs: Tensor) -> Tensor:
    """A copy, since a model may normalise its input in place."""
    like = first_weight(model)
    return inputs.to(like.device, like.dtype if inputs.is_floating_point() else None, copy=True)


@contextmanager
def running_on(inputs: Tensor) -> Iterator[None]:
    """What a model raises on these inputs reaches the user as our error."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        raise BranchifyError(
            f"The model does not run on a batch of shape {tuple(inputs.shape)} ({summarise(error)})."
        ) from error


def fastest_layout(model: nn.Module, inputs: Tensor) -> torch.memory_format:
    """channels_last, unless a `view` in the model forbids it. The model must be in eval mode."""
    if inputs.ndim != 4:
        return torch.contiguous_format
    try:
        run_batch(model, inputs[:2].contiguous(memory_format=torch.channels_last))
    except BranchifyError:
        return torch.contiguous_format
    return torch.channels_last
