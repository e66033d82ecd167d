"""What the checkpoints' outputs mean: as the caller says, as the model records, or as a run of it shows."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from branchify._utils.introspect import convs_of, default_input_size
from branchify.core.info import ModelInfo
from branchify.core.running import answer_to
from branchify.core.task import Task, TaskKind
from branchify.core.task_finding import task_of
from branchify.errors import BranchifyError


def task_shown(
    model: nn.Module, inputs: Tensor, kind: TaskKind | None = None, ignore_index: int | None = None
) -> Task:
    """A run shows a final softmax or sigmoid. Only the caller can tell tags and numbers from classes."""
    asked = Task(kind or "multiclass", ignore_index)
    outputs = answer_to(model, inputs[:2]).logits.shape[1]
    task = task_of(model, inputs, assumed="multiclass")
    if ignore_index is not None:
        task = replace(task, ignore_index=ignore_index)
    if kind == "regression":
        return Task(kind, task.ignore_index)
    if kind == "multilabel" and task.kind == "multiclass" and task.gives_probabilities:
        raise BranchifyError("The model ends in a softmax, which allows one class an input. Leave out task.")
    # A sigmoid or a single logit is mixed tag by tag, even where it has learned one class for each input.
    if kind is None or (task.kind == "multilabel" and (task.gives_probabilities or outputs == 1)):
        return task
    return replace(task, kind="multilabel" if outputs == 1 else asked.kind)


def task_without_data(model: nn.Module, kind: TaskKind | None) -> Task | None:
    """None if nothing is known, and no input that the model takes can be guessed."""
    recorded = ModelInfo.of(model).task
    if recorded and kind in (None, recorded.kind):
        return recorded
    for size in _likely_input_sizes(model):
        try:
            answer_to(model, inputs := torch.zeros(2, *size))
        except Exception:  # a guess, on which the user's code may raise anything
            continue
        return task_shown(model, inputs, kind)
    return None


def _likely_input_sizes(model: nn.Module) -> Iterator[tuple[int, ...]]:
    info = ModelInfo.of(model)
    if size := info.preprocessing.input_size if info.preprocessing else info.input_size:
        yield size
    if convs_of(model):
        channels, *sides = default_input_size(model)
        yield channels, *(32 for _ in sides)  # quick, and what most networks of a fixed size take
        yield channels, *sides
    elif first := next((layer for layer in model.modules() if isinstance(layer, nn.Linear)), None):
        yield (first.weight.shape[1],)
