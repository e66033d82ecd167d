"""The cycles of a run that takes snapshots."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from branchify._utils.checks import check_count
from branchify.errors import BranchifyError
from branchify.stacking.collect import Collector, check_positions, cyclic_factor
from branchify.stacking.listing import MAX_CHECKPOINTS
from branchify.workflows.train.options import SnapshotOptions


@dataclass(frozen=True)
class Cycles:
    """The last cycle ends with the run, so the steps that do not divide among them come first."""

    length: int
    spare_steps: int
    mid: bool
    offset: int
    window: int

    def factor(self, step: int) -> float:
        return cyclic_factor(max(step - self.spare_steps, 0), self.length)

    def collector(self, model: nn.Module, folder: Path, validate: Callable[[], float]) -> Collector:
        chooses = validate if self.window else None
        return Collector(
            model, folder, self.length, mid=self.mid, offset=self.offset, window=self.window, validate=chooses
        )


def plan_cycles(options: SnapshotOptions, steps: int) -> Cycles | None:
    snapshots, mid, offset, window = options.count, options.mid, options.offset, options.window
    if not check_count("snapshots", snapshots, MAX_CHECKPOINTS // 2, least=0):
        if mid or offset or window:
            raise BranchifyError("The other snapshot options need snapshots=, the number of cycles.")
        return None
    if steps < 2 * snapshots:
        raise BranchifyError(
            f"{snapshots} snapshots need two steps each, and the run has {steps}. "
            "Use fewer snapshots, more epochs or a smaller batch."
        )
    check_positions(steps // snapshots, offset, window)
    if snapshots == 1 and offset > 0:
        raise BranchifyError(
            "The run ends at its only minimum, so no step comes after it. Use more snapshots."
        )
    return Cycles(*divmod(steps, snapshots), bool(mid), offset, window)
