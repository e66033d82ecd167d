"""The module that `stacking.stack` returns."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.pickling import stored
from branchify.core.info import ModelInfo, task_of
from branchify.core.outputs import main_output, map_outputs, stack_members, with_batch_axis
from branchify.core.task import CLASS_AXIS, Task, TaskKind


@stored
class Stack(nn.Module):
    """Whole models whose probabilities, or numbers, are mixed by weight. Make one with `stacking.stack`."""

    weights: Tensor
    # The members' task, as plain values that a file can hold. Stacks of the first release have neither.
    kind: TaskKind | None = "multiclass"  # None until the first batch shows it
    members_give_probabilities = False

    def __init__(self, members: Iterable[nn.Module], weights: Tensor) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.register_buffer("weights", weights)
        self.kind = None
        if self.members and (task := ModelInfo.of(self.members[0]).task):
            self.settle(task)

    def settle(self, task: Task) -> None:
        """Say what the members' outputs mean. The stack's own are logits, whatever the members end in."""
        self.kind, self.members_give_probabilities = task.kind, task.gives_probabilities
        ModelInfo.of(self).with_changes(task=Task(task.kind, task.ignore_index)).attach_to(self)

    def forward(self, x: Tensor, members: bool = False) -> Any:
        """The log of the mixed probabilities; for tags their log-odds, and for numbers the mean.

        With `members` nothing is mixed, and each tensor has a leading axis for the model.
        """
        if self.kind is None and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            self.settle(task_of(self.members[0], x))
        stacked = stack_members([self._with_logits(member(x), x.shape[0]) for member in self.members])
        return stacked if members else self.combine(stacked)

    def combine(self, members: Any) -> Any:
        """The main output is mixed as its task asks. Any others get their weighted mean."""
        main = main_output(members)

        def combined(one: Tensor) -> Tensor:
            if one is main:
                return mix(one, self.weights, self.kind or "multiclass")
            return mix(one, self.weights, "regression") if one.is_floating_point() else one[0]

        return map_outputs(combined, members)

    def _with_logits(self, output: Any, batch: int) -> Any:
        output = logits_of(output)
        main = main_output(output)
        task = Task(self.kind or "multiclass", gives_probabilities=self.members_give_probabilities)
        logits = task.logits(with_batch_axis(main, batch))
        return map_outputs(lambda one: logits if one is main else one, output)


def mix(member_logits: Tensor, weights: Tensor, kind: TaskKind = "multiclass") -> Tensor:
    """From (members, B, classes, ...) to (B, classes, ...). The weights sum to 1."""
    weights = weights.reshape(-1, *[1] * (member_logits.ndim - 1))
    if kind == "regression":
        return (member_logits * weights).sum(0)

    def log_mean(log_probs: Tensor) -> Tensor:
        return (log_probs + weights.log()).logsumexp(0)

    if kind == "multiclass":
        return log_mean(member_logits.log_softmax(1 + CLASS_AXIS))
    return log_mean(_log_sigmoid(member_logits)) - log_mean(_log_sigmoid(-member_logits))


def _log_sigmoid(logits: Tensor) -> Tensor:
    # F.logsigmoid is exported as the log of a sigmoid, which is infinite for a confident model.
    return -F.softplus(-logits)


def logits_of(output: Any) -> Any:
    """Some libraries wrap the logits in a record or a dict."""
    return output.get("logits", output) if isinstance(output, dict) else getattr(output, "logits", output)
