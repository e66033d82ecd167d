"""The checkpoints that `distil` learns from. They answer in turn, so that one at a time is in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf, isfinite
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from branchify._utils.introspect import first_weight
from branchify.core.info import ModelInfo
from branchify.core.outputs import main_output, with_batch_axis
from branchify.core.task import Task, TaskKind
from branchify.core.task_finding import task_of
from branchify.errors import BranchifyError, summarise
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.combine import LEAST_NORM_KEPT, build_average, shares_of
from branchify.stacking.listing import Paths, list_files
from branchify.stacking.matching import OtherArchitecture
from branchify.stacking.weighting import Numbers, normalised


@dataclass(frozen=True)
class Lesson:
    inputs: Tensor
    targets: list[Tensor]  # the mixed logits, then the mean of any further outputs

    @property
    def bytes(self) -> int:
        return self.inputs.nbytes + sum(target.nbytes for target in self.targets)


@dataclass(frozen=True)
class TeachingCheckpoint:
    checkpoints: Checkpoints
    file: Path
    share: float


class Teachers:
    def __init__(
        self,
        models: nn.Module | Sequence[nn.Module],
        paths: Paths,
        weights: Numbers | None,
        inputs: Tensor,
        kind: TaskKind | None,
        ema: bool | None,
        key: str | None,
    ) -> None:
        listed = models if isinstance(models, list | tuple) and models else [models]
        self.architectures = [Checkpoints(model, ema, key) for model in listed]  # type: ignore[arg-type]
        self.members = self._matched(list_files(paths), weights)
        self.info = ModelInfo.of(self.architectures[0].model)
        for architecture in self.architectures:
            if not architecture.is_lazy:
                architecture.wake_lazy_layers(inputs)
        firsts = {member.checkpoints: member.file for member in reversed(self.members)}
        self.tasks = {
            own: task_of(own.load(file), inputs, kind, assumed="multiclass") for own, file in firsts.items()
        }
        self.task = self._student_task = self.tasks[self.members[0].checkpoints]
        for own, file in firsts.items():
            self._require_alike(own.model, self.tasks[own], str(file))

    def _matched(self, files: list[Path], weights: Numbers | None) -> list[TeachingCheckpoint]:
        if len(self.architectures) == 1:
            shares = shares_of(self.architectures[0], files, weights)
        else:
            values = [1.0] * len(files) if weights is None else normalised(weights).tolist()
            if len(values) != len(files):
                raise BranchifyError(f"There are {len(values)} weights for {len(files)} checkpoints.")
            shares = {file: value for file, value in zip(files, values, strict=True) if value}
        owners = {file: self._architecture_of(file) for file in shares}
        return [
            TeachingCheckpoint(own, checkpoint.path, shares[checkpoint.path])
            for own in self.architectures
            for checkpoint in own.distinct(file for file in shares if owners[file] is own)
        ]

    def _architecture_of(self, file: Path) -> Checkpoints:
        if len(self.architectures) == 1:
            return self.architectures[0]
        fitting = []
        for checkpoints in self.architectures:
            try:
                checkpoints.read(file)
                fitting.append(checkpoints)
            except OtherArchitecture:
                continue
        if not fitting:
            raise BranchifyError(f"{file} fits none of the {len(self.architectures)} models. Add its own.")
        if len({repr(checkpoints.model) for checkpoints in fitting}) > 1:
            raise BranchifyError(
                f"{file} fits several of the models, so its own cannot be told. Leave one out."
            )
        return fitting[0]

    def _require_alike(self, model: nn.Module, task: Task, name: str) -> None:
        if task.kind != self.task.kind:
            raise BranchifyError(
                f"{name} is {task.kind}, and the checkpoints are {self.task.kind}. Pass task."
            )
        names = ModelInfo.of(model).class_names
        if names and self.info.class_names and names != self.info.class_names:
            raise BranchifyError(f"{name} has other classes than the first model, or another order of them.")

    def task_of_student(self, student: nn.Module, lesson: Lesson) -> Task:
        """The student may end in a softmax where the teachers do not, or the other way round."""
        self._student_task = task_of(student, lesson.inputs, self.task.kind)
        self._require_alike(student, self._student_task, "The student")
        return self._student_task

    @torch.no_grad()
    def lessons(self, batches: list[Tensor]) -> list[Lesson]:
        lessons: list[Lesson] = []
        share_so_far = 0.0
        for member in self.members:
            model = member.checkpoints.load(member.file)
            weights = normalised([share_so_far, member.share]).float()
            for index, inputs in enumerate(batches):
                answers = [answer.cpu() for answer in _answers(model, inputs, self.tasks[member.checkpoints])]
                if any(answer.isnan().any() or answer.isposinf().any() for answer in answers):
                    raise BranchifyError(f"{member.file} predicts NaN or infinity. Leave it out.")
                if share_so_far:
                    lessons[index] = Lesson(
                        inputs, self._mixed(lessons[index].targets, answers, weights, member)
                    )
                else:
                    lessons.append(Lesson(inputs, answers))
            share_so_far += member.share
            del model
        return lessons

    def _mixed(
        self, so_far: list[Tensor], answers: list[Tensor], weights: Tensor, member: TeachingCheckpoint
    ) -> list[Tensor]:
        main, *others = map(torch.stack, _paired(so_far, answers, str(member.file)))
        return [self.task.mix(main, weights), *(Task("regression").mix(other, weights) for other in others)]

    def loss(self, student: nn.Module, lesson: Lesson, temperature: float = 1.0) -> Tensor:
        """The divergence of the main output, and the squared gap of any others over their variance."""
        answers = _answers(student, lesson.inputs, self._student_task)
        (taught, logits), *others = _paired(lesson.targets, answers, "The student")
        loss = self.task.divergence(logits, taught.to(logits), temperature)
        if others and self.task.kind == "regression":
            loss = _relative_gap(logits, taught)
        return loss + sum(_relative_gap(answer, target) for target, answer in others)

    @torch.no_grad()
    def distance(self, student: nn.Module, lessons: list[Lesson]) -> float:
        distance = fmean(float(self.loss(student, lesson)) for lesson in lessons)
        return distance if isfinite(distance) else inf

    def closest_start(self, lessons: list[Lesson]) -> nn.Module:
        """The checkpoint that predicts most like the stack, or their average if they share a start."""
        first = self.architectures[0]
        shares = {member.file: member.share for member in self.members if member.checkpoints is first}
        if not shares:
            raise BranchifyError(
                "No checkpoint is of the first model. Put another first, or pass it as student."
            )
        starts = [{file: 1.0} for file in shares]
        if len(shares) > 1 and build_average(first, shares, None)[1] >= LEAST_NORM_KEPT:
            starts.append(shares)
        closest = min(starts, key=lambda start: self.distance(build_average(first, start, None)[0], lessons))
        return build_average(first, closest, None)[0]


def _answers(model: nn.Module, inputs: Tensor, task: Task) -> list[Tensor]:
    """The main output as logits, and then the model's other real-valued outputs."""
    like = first_weight(model)
    try:
        output = model(inputs.to(like.device, like.dtype if inputs.is_floating_point() else None))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        raise BranchifyError(
            f"The model does not run on a batch of shape {tuple(inputs.shape)} ({summarise(error)})."
        ) from error
    main = main_output(output)
    others = (leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor) and leaf is not main)
    logits = task.logits(with_batch_axis(main, len(inputs)))
    return [logits, *(other.float() for other in others if other.is_floating_point())]


def _paired(targets: list[Tensor], answers: list[Tensor], name: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Further outputs count only where both sides have the same."""
    if targets[0].shape != answers[0].shape:
        raise BranchifyError(
            f"{name} gives outputs of shape {tuple(answers[0].shape[1:])}, and the first checkpoint of "
            f"{tuple(targets[0].shape[1:])}. All must answer the same question."
        )
    are_alike = [target.shape for target in targets] == [answer.shape for answer in answers]
    return zip(targets, answers, strict=True) if are_alike else iter([(targets[0], answers[0])])


def _relative_gap(answer: Tensor, target: Tensor) -> Tensor:
    target = target.to(answer)
    spread = target.var(correction=0) if target.numel() > 1 else target.square().sum()
    return (answer - target).square().mean() / spread.clamp_min(1e-6)
