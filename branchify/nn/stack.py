"""The module that `stacking.stack` returns."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.pickling import stored
from branchify.core.answer import Answer, Answering, without_thresholds
from branchify.core.info import ModelInfo
from branchify.core.outputs import main_output, map_outputs, stack_members, with_batch_axis
from branchify.core.task import Task, TaskKind
from branchify.core.task_finding import recorded_task, task_of
from branchify.errors import BranchifyError
from branchify.nn.made_up_inputs import made_up_inputs


@stored
class Stack(Answering):
    """Whole models whose probabilities, or numbers, are mixed by weight. Make one with `stacking.stack`."""

    noun = "a stack"
    weights: Tensor
    # The members' task, as plain values that a file can hold. Stacks of the first release have neither.
    kind: TaskKind | None = "multiclass"  # None if it was never settled
    members_give_probabilities = False

    def __init__(self, members: Iterable[nn.Module], weights: Tensor, task: Task | None = None) -> None:
        """`task` is the members'. By default it is what the first records, or shows when it runs."""
        super().__init__()
        self.members = nn.ModuleList(map(without_thresholds, members))  # those would not hold for the mix
        self.register_buffer("weights", weights)
        self.kind = None
        if (first := next(iter(self.members), None)) is not None:
            with suppress(BranchifyError):  # it is then found on each call
                self.settle(task or recorded_task(first) or task_of(first, made_up_inputs(first)))

    def settle(self, task: Task) -> None:
        """Say what the members' outputs mean. The stack's own are logits, whatever the members end in."""
        self.kind, self.members_give_probabilities = task.kind, task.gives_probabilities
        ModelInfo.of(self).with_changes(task=Task(task.kind, task.ignore_index)).attach_to(self)

    def forward(self, x: Tensor, members: bool = False) -> Any:
        """The log of the mixed probabilities; for tags their log-odds, and for numbers the mean.

        With `members` nothing is mixed, and each tensor has a leading axis for the model.
        """
        task = self._members_task(x)
        stacked = self._outputs(x, task)
        return stacked if members else self.combine(stacked, task)

    def answer(self, x: Tensor, task: Task) -> Answer:
        theirs = self._members_task(x)
        members = self._outputs(x, theirs)
        return Answer.of(self.combine(members, theirs), task, x.shape[0], members)

    def built_for(self) -> Task | None:
        return self.kind and Task(self.kind)

    def combine(self, members: Any, task: Task | None = None) -> Any:
        """The main output is mixed as its task asks. Any others get their weighted mean."""
        main, mixing = main_output(members), task or Task(self.kind or "multiclass")

        def combined(one: Tensor) -> Tensor:
            if one is main:
                return mixing.mix(one, self.weights)
            return Task("regression").mix(one, self.weights) if one.is_floating_point() else one[0]

        return map_outputs(combined, members)

    def _members_task(self, x: Tensor) -> Task:
        """A stack that was never settled has to look at a member on each call, which a trace cannot."""
        if self.kind is None and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            return task_of(self.members[0], x, assumed="multiclass")
        return Task(self.kind or "multiclass", gives_probabilities=self.members_give_probabilities)

    def _outputs(self, x: Tensor, task: Task) -> Any:
        def with_logits(output: Any) -> Any:
            main = main_output(output)
            logits = task.logits(with_batch_axis(main, x.shape[0]))
            return map_outputs(lambda one: logits if one is main else one, output)

        return stack_members([with_logits(logits_of(member(x))) for member in self.members])


def logits_of(output: Any) -> Any:
    """Some libraries wrap the logits in a record or a dict."""
    return output.get("logits", output) if isinstance(output, dict) else getattr(output, "logits", output)
