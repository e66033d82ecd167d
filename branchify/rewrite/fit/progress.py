"""One bar on a terminal, for whichever step of a fit is running."""

from rich import progress
from rich.console import Console


class Progress(progress.Progress):
    def __init__(self) -> None:
        console = Console(stderr=True)
        super().__init__(
            console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter)
        )
        self._step = self.add_task("Reading the inputs", total=None)

    def begin(self, description: str, total: float) -> None:
        self.reset(self._step, total=total, description=description)

    def add(self, done: float) -> None:
        self.advance(self._step, done)
