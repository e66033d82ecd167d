"""`distil`: one model that predicts as several checkpoints do together, learned from unlabelled inputs."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import nn

from branchify._utils.checks import check_count
from branchify._utils.introspect import private_copy, unwrap
from branchify.core.answer import without_thresholds
from branchify.core.batches import Batches, first_and_all, read_batches, repeatable
from branchify.core.info import ModelInfo
from branchify.core.task import Task, TaskKind
from branchify.core.task_finding import task_of
from branchify.distil.learning import batches_at_a_time, teach
from branchify.distil.targets import distance, taught_by
from branchify.errors import BranchifyError
from branchify.loop import MAX_EPOCHS
from branchify.stacking.agreement import agreed_info, filled
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.listing import Paths
from branchify.stacking.teachers import CheckpointTeachers
from branchify.stacking.weighting import Numbers

_SAMPLE = 512  # inputs, on which the start is chosen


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
    If training brings it no closer on inputs that are held out, the result is that start.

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
    check_count("seed", seed, 2**64 - 1, least=0)
    models = model if isinstance(model, list | tuple) and model else [model]
    loader = repeatable(loader)
    with torch.inference_mode(False):
        example = first_and_all(loader)[0].inputs.clone()
        architectures = [Checkpoints(each, ema, key) for each in models]  # type: ignore[arg-type]
        teachers = CheckpointTeachers(architectures, paths, weights, example, task)
        if student is None:
            count = min(batches_at_a_time(teachers, loader), max(_SAMPLE // len(example), 1))
            sample = [batch.inputs.clone() for batch in islice(read_batches(loader), count)]
            pupil = teachers.closest_start(taught_by(teachers, sample))
        else:
            pupil = private_copy(without_thresholds(unwrap(student))).eval()
        own_task = task_of(pupil, example, teachers.kind)
        _described(pupil, own_task, teachers)
        distance(taught_by(teachers, [example[:2]]), pupil, own_task)  # refuses outputs of another shape
        if epochs:
            teach(pupil, own_task, teachers, loader, epochs, seed)
    return pupil


def _described(student: nn.Module, task: Task, teachers: CheckpointTeachers) -> None:
    """It takes its teachers' inputs, and owes something to every image that they saw."""
    if task.kind != teachers.kind:
        raise BranchifyError(
            f"The student is {task.kind}, and the checkpoints are {teachers.kind}. Pass task=."
        )
    own, theirs = ModelInfo.of(student), teachers.info
    names = {"The student": own.class_names, "the checkpoints": theirs.class_names}
    agreed_info({title: ModelInfo(class_names=classes) for title, classes in names.items()})
    info = filled(ModelInfo(preprocessing=theirs.preprocessing), own, theirs).having_seen(own, theirs)
    info.with_changes(task=task, calibration=None).attach_to(student)
