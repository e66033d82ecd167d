"""Resolve what a model's outputs mean, once, where it enters: by its record, its last steps, or the user."""

from contextlib import ExitStack
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor, nn

from branchify._utils.checks import check_choice
from branchify._utils.introspect import first_weight, private_copy
from branchify.core.answer import Answering
from branchify.core.detectors import boxes_are_not_read, is_detector
from branchify.core.endings import within_zero_and_one
from branchify.core.info import ModelInfo
from branchify.core.outputs import main_output, map_outputs, with_batch_axis
from branchify.core.running import as_input_of, in_eval_mode, run_batch, running_on
from branchify.core.task import Task, TaskKind
from branchify.errors import BranchifyError

_SURE_LOGIT = 50.0
_NEARLY = 0.01


def task_of(
    model: nn.Module, inputs: Tensor, stated: TaskKind | None = None, *, assumed: TaskKind | None = None
) -> Task:
    """The task of a model that takes batches like `inputs`.

    Args:
        stated: The user's word. It is refused where the model contradicts it.
        assumed: What the labels or the verb imply, for a model that records nothing. With neither, the
            user is asked about a single output that may be a logit or a number.
    """
    require_predictions(model)
    if stated is not None:
        check_choice("task", stated, get_args(TaskKind))
    if known := recorded_task(model):
        return _checked_against_record(known, stated)
    shown, kind = shown_task(in_eval_mode(model), inputs), stated or assumed
    if kind is not None:
        return _as_kind(shown, kind)
    is_one_bare_output = shown == Task("multilabel")
    if is_one_bare_output and len(ModelInfo.of(model).class_names or ()) != 2:
        raise BranchifyError(
            "The model has one output and records no task. Pass task='regression' if that is a number, or "
            "task='multilabel' if it is the logit of a yes or no."
        )
    return shown


def require_predictions(model: nn.Module) -> None:
    if is_detector(model):
        raise boxes_are_not_read()
    if getattr(model, "gives_features", False):
        raise BranchifyError("The model is a backbone, and predicts nothing. Put a head after it first.")


def recorded_task(model: nn.Module) -> Task | None:
    return ModelInfo.of(model).task or (model.built_for() if isinstance(model, Answering) else None)


def shown_task(model: nn.Module, inputs: Tensor) -> Task:
    """What a run in the model's present mode shows: a single output, or a final softmax or sigmoid."""
    if isinstance(model, Answering) and (shown := model.shown_task(inputs)):
        return shown
    with torch.inference_mode(False), torch.enable_grad(), running_on(inputs):
        probe = private_copy(model) if first_weight(model).is_inference() else model
        sample = as_input_of(probe, inputs[:2].detach())
        if sample.is_floating_point():
            sample = sample.requires_grad_().clone()
        outputs = with_batch_axis(main_output(probe(sample)), len(sample))
        task = Task().seen_in(outputs)
    if not task.gives_probabilities and within_zero_and_one(outputs) and _is_squashed(probe, inputs[:2]):
        return Task("multilabel", gives_probabilities=True)
    return task


def _is_squashed(model: nn.Module, inputs: Tensor) -> bool:
    """Whether sure scores come out as 0 and 1, however the sigmoid between them is written."""
    layers = [layer for layer in model.modules() if any(p.ndim > 1 for p in layer.parameters(recurse=False))]

    def outputs_at(score: float) -> Tensor:
        def constant(_layer: nn.Module, _inputs: object, output: object) -> object:
            return map_outputs(lambda one: torch.full_like(one, score), output)

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(constant))
            return run_batch(model, inputs).logits

    ends = torch.stack([outputs_at(-_SURE_LOGIT), outputs_at(_SURE_LOGIT)])
    low, high = ends.aminmax(dim=0)
    return bool((low.abs() < _NEARLY).all() and ((high - 1).abs() < _NEARLY).all())


def _as_kind(shown: Task, kind: TaskKind) -> Task:
    if kind == "regression":
        return Task(kind)
    if kind == "multilabel" and shown == Task(gives_probabilities=True):
        raise BranchifyError(
            "The model ends in a softmax, which allows one class an input, and cannot give tags. "
            "Remove that layer, or leave out task."
        )
    # A sigmoid or a single logit stays a tag, even where it has learned one class for each input.
    return shown if shown.kind == "multilabel" else replace(shown, kind=kind)


def _checked_against_record(known: Task, stated: TaskKind | None) -> Task:
    if stated in (None, known.kind) or (stated, known.kind) == ("multiclass", "multilabel"):
        return known
    if stated == "regression" and known.gives_probabilities:
        return Task(stated)  # `transform` records a final sigmoid, which may also bound a number
    raise BranchifyError(f"The model records that it is {known.kind}, and not {stated}. Leave out task.")
