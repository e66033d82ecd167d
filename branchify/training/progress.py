"""What a run says on stderr: a line for each epoch, under a bar if that is a terminal."""

import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

from branchify._utils.checks import InputSize
from branchify._utils.introspect import format_size
from branchify.data.datasets import LabelledData


def announce(dataset: LabelledData, size: InputSize, preset: str) -> None:
    """What was chosen for the user, while there is time to stop."""
    names = ", ".join(dataset.classes[:5]) + ", ..." * (len(dataset.classes) > 5)
    train, held_out = (len(dataset.splits[split]) for split in ("train", dataset.held_out))
    origin = "held out" if dataset.was_divided else f"in {dataset.held_out}"
    print(
        f"{len(dataset.classes)} classes ({names}); {train:,} images to train on, {held_out:,} {origin}; "
        f"input {format_size(size)}; recipe {preset}",
        file=sys.stderr,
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
        values = "  ".join(f"{name} {row[name]:.4f}" for name in ("loss", "accuracy", "nll") if name in row)
        self.console.print(f"{self.title} epoch {row['epoch']}/{self.epochs}  {values}")
