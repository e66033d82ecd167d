"""`distil`: one model that predicts as several checkpoints do together, learned from unlabelled inputs."""

from collections.abc import Iterator, Sequence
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
from branchify.distil.targets import Teacher, distance, taught_by
from branchify.errors import BranchifyError
from branchify.loop import MAX_EPOCHS
from branchify.stacking.agreement import agreed_info, filled
from branchify.stacking.checkpoints import Checkpoints, architecture_of
from branchify.stacking.combine import Shares, close_average, shares_of
from branchify.stacking.listing import Paths, list_files
from branchify.stacking.members_task import members_task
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
    with torch.inference_mode(False):
        architectures: dict[str, Checkpoints] = {}
        for each in (Checkpoints(each, ema, key) for each in models):  # type: ignore[arg-type]
            architectures.setdefault(repr(each.model), each)
        checkpoints, *others = architectures.values()
        if others:
            checkpoints.others = {f: architecture_of(f, [checkpoints, *others]) for f in list_files(paths)}
        teachers = CheckpointTeachers(checkpoints, shares_of(checkpoints, paths, weights), loader, task)
        return teachers.student(student, epochs, seed)


class CheckpointTeachers:
    """They are loaded in turn, so that one of each architecture is in memory."""

    def __init__(
        self, checkpoints: Checkpoints, shares: Shares, loader: Batches, stated: TaskKind | None
    ) -> None:
        self.checkpoints, self.loader = checkpoints, repeatable(loader)
        self.example = first_and_all(self.loader)[0].inputs.clone()
        self.shares = {file: shares[file] for file in checkpoints.distinct_files(shares)}
        self.info = checkpoints.agreed(self.shares)
        # One architecture may end in a softmax, and another not.
        examples = {checkpoints.reader_of(file): file for file in self.shares}
        self.tasks = {
            own: members_task(checkpoints, [f], self.example, stated) for own, f in examples.items()
        }
        self.kind, *others = {task.kind for task in self.tasks.values()}
        if others:
            raise BranchifyError(f"Some checkpoints are {self.kind}, and some {others[0]}. Pass task=.")

    def __iter__(self) -> Iterator[Teacher]:
        for file, model in zip(self.shares, self.checkpoints.in_turn(self.shares), strict=True):
            yield Teacher(model, self.tasks[self.checkpoints.reader_of(file)], self.shares[file], str(file))

    def student(self, start: nn.Module | None, epochs: int, seed: int = 0) -> nn.Module:
        """`start` is left as it is."""
        student = self._closest_start() if start is None else private_copy(without_thresholds(unwrap(start)))
        task = task_of(student.eval(), self.example, self.kind)
        self._describe(student, task)
        distance(taught_by(self, [self.example[:2]]), student, task)  # refuses outputs of another shape
        if epochs:
            teach(student, task, self, self.loader, epochs, seed)
        return student

    def _closest_start(self) -> nn.Module:
        """The checkpoint that predicts most like the stack, or their average if they share a start."""
        first = self.checkpoints
        shares = {file: share for file, share in self.shares.items() if first.reader_of(file) is first}
        if not shares:
            raise BranchifyError(
                "No checkpoint is of the first model. Put another first, or pass it as student."
            )
        count = min(batches_at_a_time(self, self.loader), max(_SAMPLE // len(self.example), 1))
        sample = taught_by(self, [batch.inputs.clone() for batch in islice(read_batches(self.loader), count)])

        def starts() -> Iterator[nn.Module]:
            yield from map(first.load, shares)
            if len(shares) > 1 and (average := close_average(first, shares)) is not None:
                yield average

        return min(starts(), key=lambda start: distance(sample, start, self.tasks[first]))

    def _describe(self, student: nn.Module, task: Task) -> None:
        """It takes its teachers' inputs, and owes something to every image that they saw."""
        if task.kind != self.kind:
            raise BranchifyError(
                f"The student is {task.kind}, and the checkpoints are {self.kind}. Pass task=."
            )
        own, theirs = ModelInfo.of(student), self.info
        names = {"The student": own.class_names, "the checkpoints": theirs.class_names}
        agreed_info({title: ModelInfo(class_names=classes) for title, classes in names.items()})
        info = filled(ModelInfo(preprocessing=theirs.preprocessing), own, theirs).having_seen(own, theirs)
        info.with_changes(task=task, calibration=None).attach_to(student)
