"""`distil`: one model that predicts as several checkpoints do together, learned from unlabelled inputs."""

import warnings
from collections.abc import Iterator, Sequence, Sized
from itertools import islice
from math import cos, isfinite, pi

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from branchify._utils.checks import check_count
from branchify._utils.introspect import first_weight, private_copy, unwrap
from branchify.core.batches import Batches, first_and_all, repeatable
from branchify.core.info import ModelInfo
from branchify.core.norms import batch_norms, refresh_norms
from branchify.core.task import TaskKind
from branchify.errors import BranchifyError
from branchify.stacking.listing import Paths
from branchify.stacking.teachers import Teachers
from branchify.stacking.weighting import Numbers

MAX_EPOCHS = 100_000
_RATE = 0.01  # of each tensor's own scale, so that one rate suits any model
_TEMPERATURE = 2.0
_WARMUP_SHARE = 0.1
_BYTES_AT_A_TIME = 2**28  # of inputs and targets
_SAMPLE = 512  # inputs, on which the start is chosen and the result is checked


def distil(
    model: nn.Module | Sequence[nn.Module],
    paths: Paths,
    loader: Batches,
    epochs: int = 3,
    *,
    student: nn.Module | None = None,
    weights: Numbers | None = None,
    task: TaskKind | None = None,
    seed: int = 0,
    ema: bool | None = None,
    key: str | None = None,
) -> nn.Module:
    """One model, in eval mode, trained to predict as the `stack` of the checkpoints does.

    It starts from their averaged weights or from one of them, whichever predicts most like the stack.

    Args:
        model: The architecture, dtype and device. For checkpoints of several architectures give a list, and
            the result is of the first.
        loader: Batches of inputs, augmented as in training if you can. Labels are not used.
        epochs: Passes over `loader`. With 0, the result is the start.
        student: A model to train instead, such as a branched one. A copy of it starts from its own weights.
        seed: Of the order and the blending of inputs.

    The other arguments are those of `stack`.
    """
    check_count("epochs", epochs, MAX_EPOCHS, least=0)
    generator = torch.Generator().manual_seed(check_count("seed", seed, 2**64 - 1, least=0))
    loader = repeatable(loader)
    with torch.inference_mode(False):
        first_inputs = next(_inputs(loader))
        teachers = Teachers(model, paths, weights, first_inputs, task, ema, key)
        (probe,) = teachers.lessons([first_inputs])
        batches_at_a_time = max(_BYTES_AT_A_TIME // probe.bytes, 1)
        sample_batches = min(batches_at_a_time, max(_SAMPLE // len(first_inputs), 1))
        sample = teachers.lessons(next(_in_groups(_inputs(loader), sample_batches)))
        pupil = teachers.closest_start(sample) if student is None else private_copy(unwrap(student)).eval()
        own_task = teachers.task_of_student(pupil, sample[0])
        if epochs:
            before = teachers.distance(pupil, sample)
            _train(pupil, teachers, loader, epochs, batches_at_a_time, generator)
            _check_progress(before, teachers.distance(pupil, sample))
    known = teachers.info.to_dict() | ModelInfo.of(pupil).to_dict()
    return ModelInfo.from_dict(known).with_changes(task=own_task, calibration=None).attach_to(pupil)


def _train(
    student: nn.Module,
    teachers: Teachers,
    loader: Batches,
    epochs: int,
    batches_at_a_time: int,
    generator: torch.Generator,
) -> None:
    """Dropout stays off, and trained norms keep their statistics: the teachers answer in that state too."""
    dtype, norms = first_weight(student).dtype, batch_norms(student)
    student.to(torch.promote_types(dtype, torch.float32))
    is_untrained = all(norm.running_var is not None and (norm.running_var == 1).all() for norm in norms)
    if not any(parameter.requires_grad for parameter in student.parameters()):
        student.requires_grad_()
    # Adafactor keeps next to no state, where Adam would hold two more copies of the model.
    optimizer = torch.optim.Adafactor([p for p in student.parameters() if p.requires_grad], _RATE)
    steps = epochs * (len(loader) if isinstance(loader, Sized) else sum(1 for _ in loader))
    blended = (_blended(inputs, generator) for _ in range(epochs) for inputs in _inputs(loader))

    console, step = Console(stderr=True), 0
    with (
        Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
        torch.enable_grad(),
    ):
        progress = bar.add_task("Distilling", total=steps)
        for group in _in_groups(blended, batches_at_a_time):
            for lesson in teachers.lessons(group):
                for norm in norms:
                    norm.train(is_untrained and len(lesson.inputs) > 1)
                optimizer.param_groups[0]["lr"] = _RATE * _rate_factor(step, steps)
                teachers.loss(student, lesson, _TEMPERATURE).backward()
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                bar.advance(progress)
            group.clear()
    if is_untrained:
        refresh_norms(student, loader)
    student.to(dtype).eval()


def _rate_factor(step: int, steps: int) -> float:
    warmed_up = min((step + 1) / (_WARMUP_SHARE * steps), 1)
    return warmed_up * (1 + cos(pi * min(step / steps, 1))) / 2


def _inputs(loader: Batches) -> Iterator[Tensor]:
    for inputs, *_ in first_and_all(loader)[1]:
        if not inputs.isfinite().all():
            raise BranchifyError("The inputs to distil on hold NaN or infinity. Check their preprocessing.")
        yield inputs.detach().clone()  # a loader may fill the same tensor again


def _in_groups(batches: Iterator[Tensor], size: int) -> Iterator[list[Tensor]]:
    while group := list(islice(batches, size)):
        yield group


def _blended(inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Teachers agree on what they were trained on. Between two such inputs, their mix has more to teach."""
    if not inputs.is_floating_point():
        return inputs
    count = len(inputs)
    shares = torch.rand(count, generator=generator).to(inputs) / 2
    partners = inputs[torch.randperm(count, generator=generator)]
    return inputs.lerp(partners, shares.view(-1, *[1] * (inputs.ndim - 1)))


def _check_progress(before: float, after: float) -> None:
    if not isfinite(after):
        raise BranchifyError("The student's outputs became NaN or infinite. Check it, or use stacking.stack.")
    if after > before + 1e-3:
        warnings.warn(
            f"Distillation left the model further from the checkpoints than it began ({before:.3g} before, "
            f"{after:.3g} after). Give more inputs or more epochs, or take the start with epochs=0.",
            stacklevel=3,
        )
