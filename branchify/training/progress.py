"""What a run says on stderr: a line for each epoch, under a bar if that is a terminal."""

import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

from branchify._utils.introspect import format_size
from branchify.training.course import Course
from branchify.training.source import Source

_SKEWED = 10  # the largest class over the smallest
_SHOWN = ("loss", "accuracy", "mean_average_precision", "rmse", "r2", "dice", "nll")


def announce(course: Course, source: Source) -> None:
    """What was chosen for the user, while there is time to stop."""
    dataset, recipe = course.dataset, course.recipe
    noun = {"multiclass": "classes", "multilabel": "tags", "regression": "numbers"}[dataset.task.kind]
    names = ", ".join(dataset.classes[:5]) + ", ..." * (len(dataset.classes) > 5)
    origin = "held out" if dataset.was_divided else f"in {dataset.held_out}"
    lines = [
        f"{len(dataset.classes)} {noun} ({names}); {len(course.train):,} images to train on, "
        f"{len(course.val):,} {origin}; input {format_size(course.preprocessing.input_size)}",
        f"Recipe {course.preset}: {recipe.epochs} epochs, batch {recipe.batch_size}, rate {recipe.lr:g}",
    ]
    if source.file and source.is_trained:
        lines.append(f"Starting from {source.file}" + ", with a new last layer" * source.has_new_outputs)
    if recipe.balance == "none" and dataset.task.kind == "multiclass" and not dataset.has_masks:
        counts = course.train.labels.unique(return_counts=True)[1]
        if counts.max() >= _SKEWED * counts.min():
            lines.append(
                f"Classes have {counts.min():,} to {counts.max():,} images. --balance evens them out."
            )
    print(*lines, sep="\n", file=sys.stderr)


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
