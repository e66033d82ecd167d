"""Train a student towards its teachers, and keep the result only if it is closer than the start."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from math import cos, inf, pi

import torch
from torch import Tensor, nn

from branchify._utils.introspect import first_weight
from branchify.core.batches import Batches, first_and_all
from branchify.core.info import ModelInfo
from branchify.core.norms import batch_norms, refresh_norms
from branchify.core.seen import SeenImages
from branchify.core.task import Task
from branchify.distil.inputs import UnlabelledInputs
from branchify.distil.targets import TaughtBatch, Teacher, distance, loss_on, taught_by
from branchify.errors import BranchifyError
from branchify.loop import Diverged, TrainingLoop, progress_bar

# Of each tensor's own scale. An untrained network bears the first, and a fine-tuned one about a tenth of it.
_RATES: tuple[float, ...] = tuple(0.01 / 2**halvings for halvings in range(10))
_TEMPERATURE = 2.0
_WARMUP_SHARE = 0.1
_BYTES_AT_A_TIME = 2**28  # of inputs and targets

State = dict[str, Tensor]


def teach(
    student: nn.Module, task: Task, teachers: Iterable[Teacher], data: Batches, epochs: int, seed: int = 0
) -> None:
    """In place. `task` is the student's own. `teachers` and `data` are read several times."""
    dtype = first_weight(student).dtype
    student.to(torch.promote_types(dtype, torch.float32)).eval()
    if not any(parameter.requires_grad for parameter in student.parameters()):
        student.requires_grad_()
    inputs, start = UnlabelledInputs(data, batches_at_a_time(teachers, data), seed), _state_of(student)
    with suppress(Diverged):  # the start then stands
        _train(student, task, teachers, inputs, epochs, start)

    held_out = taught_by(teachers, inputs.held_out)
    after = distance(held_out, student.to(dtype).eval(), task)
    _swap(student, other := start)
    before = distance(held_out, student, task)
    if after < before:
        info = ModelInfo.of(student).having_seen(ModelInfo(chosen_by=SeenImages.of(inputs.digests)))
        _swap(info.attach_to(student), other)
    elif before == inf:
        raise BranchifyError("The student gives NaN or infinity. Check its weights and its inputs.")
    else:
        warnings.warn(
            "Distilling came no closer to the teachers on held-out inputs, so the result is its start. "
            "More inputs or more epochs may do better.",
            stacklevel=3,
        )


def batches_at_a_time(teachers: Iterable[Teacher], data: Batches) -> int:
    """As many as fit in memory with their targets."""
    (first,) = taught_by(islice(teachers, 1), [first_and_all(data)[0].inputs])
    return max(_BYTES_AT_A_TIME // first.bytes, 1)


def _train(
    student: nn.Module,
    task: Task,
    teachers: Iterable[Teacher],
    inputs: UnlabelledInputs,
    epochs: int,
    start: State,
) -> None:
    """Dropout stays off, and trained norms keep their statistics: the teachers answer in that state too."""
    data, norms = inputs.data, batch_norms(student)
    is_untrained = all(norm.running_var is not None and (norm.running_var == 1).all() for norm in norms)
    steps = epochs * (len(data) if isinstance(data, Sized) else sum(1 for _ in data))
    batches = _taught_in_groups(
        teachers, (x for _ in range(epochs) for x in inputs), inputs.most_batches_held
    )
    if (first := next(batches, None)) is None:
        return

    def loss_of(batch: TaughtBatch) -> Tensor:
        for norm in norms:
            norm.train(is_untrained and len(batch.inputs) > 1)
        return loss_on(batch, student, task, _TEMPERATURE)

    loop = _loop(student, _RATES[0], steps=1)
    before = float(loop.step(first, loss_of))
    rate = _bearable_rate(student, start, lambda: float(loss_of(first)) < before)
    with progress_bar("Distilling", steps) as advance:
        _loop(student, rate, steps).epoch(chain([first], batches), loss_of, advance)
    if is_untrained:
        refresh_norms(student, data)


def _loop(student: nn.Module, rate: float, steps: int) -> TrainingLoop:
    # Adafactor keeps next to no state, where Adam would hold two more copies of the model.
    optimizer = torch.optim.Adafactor([p for p in student.parameters() if p.requires_grad], rate)
    return TrainingLoop(student, optimizer, partial(_rate_factor, steps=steps))


@torch.no_grad()
def _bearable_rate(student: nn.Module, start: State, has_improved: Callable[[], bool]) -> float:
    """Shortens the one step that the student has taken from `start` until it helps, and then undoes it."""
    for rate in _RATES:  # noqa: B007
        if has_improved():
            break
        for name, parameter in student.named_parameters():
            parameter.lerp_(start[name].to(parameter), 0.5)
    _swap(student, dict(start))
    return rate


def _rate_factor(step: int, steps: int) -> float:
    warmed_up = min((step + 1) / (_WARMUP_SHARE * steps), 1)
    return warmed_up * (1 + cos(pi * min(step / steps, 1))) / 2


def _taught_in_groups(
    teachers: Iterable[Teacher], batches: Iterator[Tensor], size: int
) -> Iterator[TaughtBatch]:
    while group := list(islice(batches, size)):
        yield from taught_by(teachers, group)
        group.clear()


def _tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())


def _state_of(model: nn.Module) -> State:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in _tensors_of(model)}


@torch.no_grad()
def _swap(model: nn.Module, state: State) -> None:
    """One tensor at a time, so that no third copy of the model is needed."""
    for name, tensor in _tensors_of(model):
        other, state[name] = state[name], tensor.detach().to("cpu", copy=True)
        tensor.copy_(other)
