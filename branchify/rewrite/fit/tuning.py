"""A short match of the outputs from end to end, which sees what the activations do to each layer's error."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from branchify.core.outputs import main_output
from branchify.core.task import Task
from branchify.loop import progress_bar
from branchify.metrics.agreement import comparable_rows
from branchify.rewrite.fit.following import logits_in
from branchify.rewrite.fit.walk import Walk

STEPS = 100
_RATE = 0.003  # of each tensor's spread
_ALONE = 0.1  # the weight of each branch's own error, beside that of their mean


def tune(source: Walk, branches: Sequence[Walk], batches: Sequence[Any], task: Task) -> None:
    """In place, with Adam. A step takes one batch of the trunk's features."""
    held = (p for branch in branches for p in branch.subnet.parameters() if p.is_floating_point())
    parameters = list(dict.fromkeys(held))
    rates = [{"params": [p], "lr": _RATE * p.square().mean().sqrt().item()} for p in parameters]
    optimizer = torch.optim.Adam(rates, betas=(0.8, 0.95), eps=1e-12)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 4, 1 - step / STEPS)
    )
    with progress_bar("Matching the outputs", STEPS) as count_one:
        for step in range(STEPS):
            features = batches[step % len(batches)]
            goals = _rows(source.run(features, step), task)
            # As for the channels' importance: a model may overwrite what a backward pass needs.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                outputs = [_rows(branch.run(features, step), task) for branch in branches]
                errors = [
                    _error(torch.stack(ours), goal) for goal, *ours in zip(goals, *outputs, strict=True)
                ]
                slopes = torch.autograd.grad(
                    [one for one in errors if one.requires_grad], parameters, materialize_grads=True
                )
            for parameter, slope in zip(parameters, slopes, strict=True):
                parameter.grad = slope
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            count_one()


def _rows(output: Any, task: Task) -> list[Tensor]:
    main, *others = logits_in(output, len(main_output(output)) if main_output(output).ndim else 1, task)
    return [comparable_rows(main, task), *(comparable_rows(one, Task("regression")) for one in others)]


def _error(members: Tensor, goal: Tensor) -> Tensor:
    """As a share of the goal's variance."""
    together, alone = (members.mean(0) - goal).square().mean(), (members - goal).square().mean()
    return together.lerp(alone, _ALONE) / goal.var(0, correction=0).mean().clamp_min(1e-12)
