"""The one loop that takes gradient steps, for training and for distillation. It needs no Lightning."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from math import isfinite
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn
from torch.optim import Optimizer

from branchify.errors import BranchifyError

B = TypeVar("B")

MAX_EPOCHS = 100_000
_STEPS_BETWEEN_CHECKS = 50  # reading the loss makes the CPU wait for the GPU


class Diverged(BranchifyError):
    """The loss or the weights are no longer finite."""


class TrainingLoop:
    """
    Args:
        rate_factor: For a step's number, the share of the optimiser's own rates that it takes.
        backward, mean_over_processes: For mixed precision, and so that several processes stop together.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        rate_factor: Callable[[int], float],
        backward: Callable[[Tensor], None] = Tensor.backward,
        mean_over_processes: Callable[[Tensor], Tensor] = Tensor.mean,
    ) -> None:
        self.model, self.optimizer, self.rate_factor = model, optimizer, rate_factor
        self.backward, self.mean_over_processes = backward, mean_over_processes
        self.base_rates = [group["lr"] for group in optimizer.param_groups]
        self.steps_done = 0
        self._finite_at_first = self._finite_tensors()  # a mask may hold infinity by design

    def epoch(
        self, batches: Iterable[B], loss_of: Callable[[B], Tensor], after_step: Callable[[], object]
    ) -> float:
        """One step for each batch. Gives the mean loss."""
        total, count = torch.zeros(()), 0
        for batch in batches:
            total = total + self.step(batch, loss_of)
            if count % _STEPS_BETWEEN_CHECKS == 0:
                self._require_finite(total, "loss")
            count += 1
            after_step()
        mean = self._require_finite(total / max(count, 1), "loss")
        # The last step may have ruined the weights after its loss was taken.
        self._require_finite((self._finite_tensors() >= self._finite_at_first).float().log(), "model")
        return mean

    @torch.enable_grad()
    def step(self, batch: B, loss_of: Callable[[B], Tensor]) -> Tensor:
        factor = self.rate_factor(self.steps_done)
        for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = rate * factor
        loss = loss_of(batch)
        self.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps_done += 1
        return loss.detach()

    def _finite_tensors(self) -> Tensor:
        tensors = chain(self.model.parameters(), self.model.buffers())
        return torch.stack([tensor.isfinite().all() for tensor in tensors]).sum()

    def _require_finite(self, value: Tensor, what: str) -> float:
        if not isfinite(mean := float(self.mean_over_processes(value.clone()))):
            raise Diverged(f"The {what} is not finite")
        return mean


@contextmanager
def progress_bar(title: str, steps: int, done: int = 0, shown: bool = True) -> Iterator[Callable[[], None]]:
    """On stderr, if that is a terminal or a notebook. Gives the function that counts a step."""
    console = Console(stderr=True)
    is_watched = console.is_terminal or console.is_jupyter
    with Progress(console=console, transient=True, disable=not (shown and is_watched)) as bar:
        task = bar.add_task(title, total=steps, completed=done)
        yield lambda: bar.advance(task)
