"""The options of `branchify stack`, and those that do not go together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from branchify._utils.checks import MAX_BATCH, check_choice, check_count
from branchify.data.folders import UNSPLIT
from branchify.data.options import LabelOptions
from branchify.errors import BranchifyError
from branchify.loop import MAX_EPOCHS
from branchify.stacking.comparison import check_name
from branchify.stacking.trials import check_options
from branchify.workflows.class_order import CLASS_ORDERS
from branchify.workflows.preprocessing import StatedPreprocessing


@dataclass(frozen=True)
class StackOptions:
    data: str | None = None
    split: str | None = None
    out: Path | None = None
    overwrite: bool = False
    pick: str | None = None
    by: str = "accuracy"
    budget: int = 4
    losses: str | None = None
    distil: int | None = None  # epochs
    unlabelled: Path | None = None
    n: int | None = None  # the student's branches
    also: Sequence[str] = ()  # the MODEL arguments of further architectures
    ema: bool | None = None
    key: str | None = None
    num_classes: int | None = None
    source: str | None = None
    batch_size: int = 64
    class_order: str | None = None
    labels: LabelOptions = field(default_factory=LabelOptions)
    preprocessing: StatedPreprocessing = field(default_factory=StatedPreprocessing)

    def __post_init__(self) -> None:
        check_name(self.pick or "best")
        check_options(self.losses, self.budget, self.by)
        check_count("batch_size", self.batch_size, MAX_BATCH, least=2)
        check_choice("class_order", self.class_order or CLASS_ORDERS[0], CLASS_ORDERS)
        check_choice("split", self.split or UNSPLIT, (UNSPLIT,))
        if self.distil is None:
            if self.unlabelled is not None or self.n is not None:
                raise BranchifyError("unlabelled= and n= are options of distillation. Add distil=3.")
            return
        check_count("distil", self.distil, MAX_EPOCHS, least=0)
        if self.pick not in (None, "best") and not self.pick.startswith("stack-"):
            raise BranchifyError("A student learns from a stack. Name one with pick=, or leave out pick.")
