"""What a run says on stderr: a line for each epoch, under a bar if that is a terminal."""

import sys
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

from branchify.core.info import ModelInfo
from branchify.workflows.preprocessing import in_words
from branchify.workflows.train.course import Course
from branchify.workflows.train.source import Source

_SKEWED = 10  # the largest class over the smallest
_NOUNS = {
    "multiclass": ("class", "classes"),
    "multilabel": ("tag", "tags"),
    "regression": ("number", "numbers"),
}
_SHOWN = ("loss", "accuracy", "mean_average_precision", "rmse", "r2", "dice", "nll")


def announce(course: Course, source: Source) -> None:
    """What was chosen for the user, while there is time to stop."""
    dataset, recipe = course.dataset, course.recipe
    one, several = _NOUNS[dataset.task.kind]
    noun = one if len(dataset.classes) == 1 else several
    names = ", ".join(dataset.classes[:5]) + ", ..." * (len(dataset.classes) > 5)
    origin = "held out" if dataset.was_divided else f"in {dataset.held_out}"
    info, is_users_own = ModelInfo.of(source.model), source.is_trained and source.file is not None
    lines = [
        f"{len(dataset.classes)} {noun} ({names}); {len(course.train):,} images to train on, "
        f"{len(course.val):,} {origin}",
        f"Images: {in_words(course.preprocessing)}",
        f"Recipe {course.preset}: {recipe.epochs} epochs, batch {recipe.batch_size}, rate {recipe.lr:g}",
    ]
    if is_users_own:
        lines.append(f"Starting from {source.file}" + ", with a new last layer" * source.has_new_outputs)
    if recipe.balance == "none" and dataset.task.kind == "multiclass" and not dataset.has_masks:
        counts = course.train.labels.unique(return_counts=True)[1]
        if counts.max() >= _SKEWED * counts.min():
            lines.append(
                f"Classes have {counts.min():,} to {counts.max():,} images. --balance evens them out."
            )
    print(*lines, sep="\n", file=sys.stderr)
    may_know_the_data = is_users_own and not source.has_new_outputs
    if may_know_the_data and dataset.was_divided and info.held_out_from != dataset.fingerprint:
        warnings.warn(
            f"The validation images were held out just now, and {source.file} may have learned from them. "
            "If so, the scores are too high and the calibration's promises void. Give data with a val split.",
            stacklevel=2,
        )


class Progress:
    def __init__(self, title: str, epochs: int, steps: int, epochs_done: int, shown: bool) -> None:
        self.title, self.epochs = title, epochs
        self.console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
        self.bar = progress.Progress(
            console=self.console, transient=True, disable=not self.console.is_terminal
        )
        self.task = self.bar.add_task(title, total=epochs * steps, completed=epochs_done * steps)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.bar.stop()

    def advance(self) -> None:
        self.bar.advance(self.task)

    def end_epoch(self, row: Mapping[str, float | None]) -> None:
        values = "  ".join(f"{name} {row[name]:.4f}" for name in _SHOWN if name in row)
        self.console.print(f"{self.title} epoch {row['epoch']}/{self.epochs}  {values}")
