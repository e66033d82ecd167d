"""Checkpoints as teachers. They are loaded in turn, so that one of each architecture is in memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor, nn

from branchify.core.task import TaskKind
from branchify.distil.targets import TaughtBatch, Teacher, distance
from branchify.errors import BranchifyError
from branchify.stacking.checkpoints import Checkpoints
from branchify.stacking.combine import LEAST_NORM_KEPT, build_average, shares_of
from branchify.stacking.listing import Paths, list_files
from branchify.stacking.matching import OtherArchitecture
from branchify.stacking.members_task import members_task
from branchify.stacking.weighting import Numbers


class CheckpointTeachers:
    def __init__(
        self,
        architectures: Sequence[Checkpoints],
        paths: Paths,
        weights: Numbers | None,
        inputs: Tensor,
        stated: TaskKind | None,
    ) -> None:
        self.checkpoints = checkpoints = architectures[0]
        if len(architectures) > 1:
            checkpoints.others = {file: _architecture_of(file, architectures) for file in list_files(paths)}
        shares = shares_of(checkpoints, paths, weights)
        self.shares = {each.path: shares[each.path] for each in checkpoints.distinct(shares)}
        self.info = checkpoints.agreed(self.shares)
        # One architecture may end in a softmax, and another not.
        examples = {checkpoints.reader_of(file): file for file in self.shares}
        self.tasks = {
            own: members_task(checkpoints, [file], inputs, stated) for own, file in examples.items()
        }
        self.kind, *others = {task.kind for task in self.tasks.values()}
        if others:
            raise BranchifyError(f"Some checkpoints are {self.kind}, and some {others[0]}. Pass task=.")

    def __iter__(self) -> Iterator[Teacher]:
        for file, model in zip(self.shares, self.checkpoints.in_turn(self.shares), strict=True):
            yield Teacher(model, self.tasks[self.checkpoints.reader_of(file)], self.shares[file], str(file))

    def closest_start(self, sample: Sequence[TaughtBatch]) -> nn.Module:
        """The checkpoint that predicts most like the stack, or their average if they share a start."""
        first = self.checkpoints
        shares = {file: share for file, share in self.shares.items() if first.reader_of(file) is first}
        if not shares:
            raise BranchifyError(
                "No checkpoint is of the first model. Put another first, or pass it as student."
            )

        def starts() -> Iterator[nn.Module]:
            yield from map(first.load, shares)
            if len(shares) > 1:
                average, norm_kept = build_average(first, shares, None)
                if norm_kept >= LEAST_NORM_KEPT:
                    yield average

        return min(starts(), key=lambda start: distance(sample, start, self.tasks[first]))


def _architecture_of(file: Path, architectures: Sequence[Checkpoints]) -> Checkpoints:
    fitting = []
    for checkpoints in architectures:
        try:
            checkpoints.read(file)
            fitting.append(checkpoints)
        except OtherArchitecture:
            continue
    if not fitting:
        raise BranchifyError(f"{file} fits none of the {len(architectures)} models. Add its own.")
    if len({repr(checkpoints.model) for checkpoints in fitting}) > 1:
        raise BranchifyError(f"{file} fits several of the models, so its own cannot be told. Leave one out.")
    return fitting[0]
