"""What teachers say about inputs, and how far a student is from that."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, isfinite
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from branchify.core.answer import Answer
from branchify.core.outputs import main_output
from branchify.core.running import AS_GIVEN, as_input_of, running_on
from branchify.core.task import Task
from branchify.errors import BranchifyError


@dataclass(frozen=True)
class Teacher:
    model: Callable[[Tensor], Any]  # a module in eval mode, or any function of a batch
    task: Task
    share: float = 1.0  # of the mix, among several
    name: str = "The teacher"


@dataclass(frozen=True)
class TaughtBatch:
    inputs: Tensor
    targets: list[Tensor]  # the mixed logits, then the mean of any further outputs

    @property
    def bytes(self) -> int:
        return self.inputs.nbytes + sum(target.nbytes for target in self.targets)


@torch.no_grad()
def taught_by(teachers: Iterable[Teacher], batches: Sequence[Tensor]) -> list[TaughtBatch]:
    """Each answers all the batches in turn, so an iterable that loads them has one in memory at a time."""
    mixed: list[list[Tensor]] = [[] for _ in batches]
    share_so_far = 0.0
    for teacher in teachers:
        weights = torch.tensor([share_so_far, teacher.share]) / (share_so_far + teacher.share)
        for index, inputs in enumerate(batches):
            outputs = [output.cpu() for output in _outputs_of(teacher.model, inputs, teacher.task)]
            if any(output.isnan().any() or output.isposinf().any() for output in outputs):
                raise BranchifyError(f"{teacher.name} predicts NaN or infinity. Leave it out.")
            if share_so_far:
                main, *others = map(torch.stack, _paired(mixed[index], outputs, teacher.name))
                outputs = [teacher.task.mix(main, weights), *(AS_GIVEN.mix(each, weights) for each in others)]
            mixed[index] = outputs
        share_so_far += teacher.share
        del teacher
    return list(map(TaughtBatch, batches, mixed))


def loss_on(batch: TaughtBatch, student: nn.Module, task: Task, temperature: float = 1.0) -> Tensor:
    """The divergence of the main output, and the squared gap of any others over their variance."""
    (taught, logits), *others = _paired(
        batch.targets, _outputs_of(student, batch.inputs, task), "The student"
    )
    if others and task.kind == "regression":
        loss = _relative_gap(logits, taught)
    else:
        loss = task.divergence(logits, taught.to(logits), temperature)
    return loss + sum(_relative_gap(output, target) for target, output in others)


@torch.no_grad()
def distance(batches: Sequence[TaughtBatch], student: nn.Module, task: Task, temperature: float = 1) -> float:
    """The mean loss for an input, and infinity where that is no number."""
    total = sum(len(batch.inputs) * float(loss_on(batch, student, task, temperature)) for batch in batches)
    return total / sum(len(batch.inputs) for batch in batches) if isfinite(total) else inf


def _outputs_of(model: Callable[[Tensor], Any], inputs: Tensor, task: Task) -> list[Tensor]:
    """The main output as logits, and then the model's other real-valued outputs."""
    with running_on(inputs):
        output = model(as_input_of(model, inputs) if isinstance(model, nn.Module) else inputs.clone())
    main = main_output(output)
    others = (leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor) and leaf is not main)
    logits = Answer.of(output, task, len(inputs)).logits
    return [logits, *(other.float() for other in others if other.is_floating_point())]


def _paired(targets: list[Tensor], outputs: list[Tensor], name: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Further outputs count only where both sides have the same."""
    if targets[0].shape != outputs[0].shape:
        raise BranchifyError(
            f"{name} gives outputs of shape {tuple(outputs[0].shape[1:])}, and the first teacher of "
            f"{tuple(targets[0].shape[1:])}. All must answer the same question."
        )
    are_alike = [target.shape for target in targets] == [output.shape for output in outputs]
    return zip(targets, outputs, strict=True) if are_alike else iter([(targets[0], outputs[0])])


def _relative_gap(output: Tensor, target: Tensor) -> Tensor:
    target = target.to(output)
    spread = target.var(correction=0) if target.numel() > 1 else target.square().sum()
    return (output - target).square().mean() / spread.clamp_min(1e-6)
