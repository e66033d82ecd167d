"""A cyclic learning rate, and snapshots taken along it."""

import json
import os
from collections import deque
from collections.abc import Callable
from math import inf, isfinite
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR

from branchify._utils.atomic import write_atomically
from branchify._utils.checks import check_count, check_path
from branchify._utils.introspect import unwrap
from branchify.errors import BranchifyError
from branchify.files.tensor_files import with_checksum
from branchify.stacking.reading import FORMAT_VERSION, SNAPSHOT_NOTE

_FLOOR = 0.01  # of the highest rate
_MAX_STEPS = 10**12
PATTERN = "step-*.safetensors"


def _tenth(cycle_steps: int) -> int:
    return max(cycle_steps // 10, 1)


def cyclic(optimizer: Optimizer, cycle_steps: int) -> CyclicLR:
    """The rate rises to the optimiser's own in a tenth of each cycle, and falls linearly to 1% of it.

    Call `step()` after each batch. The minima are at the multiples of `cycle_steps`.
    """
    rise = _tenth(check_count("cycle_steps", cycle_steps, _MAX_STEPS, least=2))
    highest = [group["lr"] for group in optimizer.param_groups]
    lowest = [_FLOOR * rate for rate in highest]
    return CyclicLR(optimizer, lowest, highest, rise, cycle_steps - rise, cycle_momentum=False)


def cyclic_factor(step: int, cycle_steps: int) -> float:
    """The share of the highest rate that `cyclic` gives a step."""
    position, rise = step % cycle_steps, _tenth(cycle_steps)
    return _FLOOR + (1 - _FLOOR) * min(position / rise, (cycle_steps - position) / (cycle_steps - rise))


def check_positions(cycle_steps: int, offset: int, window: int) -> None:
    check_count("cycle_steps", cycle_steps, _MAX_STEPS, least=2)
    reach = (cycle_steps - 1) // 2
    check_count(f"With cycles of {cycle_steps} steps, the offset", offset, reach, least=-reach)
    check_count(f"With cycles of {cycle_steps} steps, the window", window, reach, least=0)


class Collector:
    """Writes a snapshot for each cycle of `cyclic`, with its training loss. Call `step` after each batch.

    Args:
        model: The model in training. In a distributed run, only the first process writes.
        folder: Where the snapshots go. It may hold earlier ones only after `load_state_dict`.
        cycle_steps: As for `cyclic`.
        mid: Also take a snapshot where the falling rate is halfway.
        offset: Take it this many steps after the minimum, or if negative before it.
        window: Keep the best of the 2 * window + 1 steps around that point, by `validate`.
        validate: Gives the model's validation loss. The model is in eval mode during the call.
    """

    def __init__(
        self,
        model: nn.Module,
        folder: str | os.PathLike[str],
        cycle_steps: int,
        *,
        mid: bool = False,
        offset: int = 0,
        window: int = 0,
        validate: Callable[[], float | Tensor] | None = None,
    ) -> None:
        check_positions(cycle_steps, offset, window)
        if window and validate is None:
            raise BranchifyError("A window needs `validate`, a function that gives the validation loss.")
        self._model, self._folder, self._cycle_steps = unwrap(model), check_path(folder), cycle_steps
        self._mid, self._offset, self._window, self._validate = mid, offset, window, validate
        self._steps, self._best_in_window = 0, inf
        self._losses: deque[Tensor] = deque(maxlen=_tenth(cycle_steps))
        self._writes = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        self._found_snapshots = self._writes and any(self._folder.glob(PATTERN))

    def step(self, loss: float | Tensor) -> None:
        """Give the batch's mean NLL. A snapshot records its mean over the last tenth of a cycle."""
        if self._found_snapshots:
            raise BranchifyError(
                f"{self._folder} holds snapshots already. To resume, call the collector's load_state_dict; "
                "otherwise choose another folder."
            )
        self._steps += 1
        self._losses.append(torch.as_tensor(loss).detach().float().mean())  # no wait for the GPU
        cycle, position = divmod(self._steps - self._offset + self._window, self._cycle_steps)
        if cycle >= 1 and position <= 2 * self._window:
            self._take_if_best(cycle * self._cycle_steps + self._offset, is_first=position == 0)
        if (
            self._mid
            and self._steps % self._cycle_steps == (self._cycle_steps + _tenth(self._cycle_steps)) // 2
        ):
            self._write(self._steps, "mid", {})

    def _take_if_best(self, centre: int, is_first: bool) -> None:
        if self._validate is None:
            return self._write(centre, "min", {})
        modes = {module: module.training for module in self._model.modules()}
        self._model.eval()
        with torch.no_grad():
            loss = float(self._validate())
        for module, mode in modes.items():
            module.training = mode
        if is_first or not loss >= self._best_in_window:
            self._best_in_window = loss
            # The window's file is replaced as better steps come, so a run may end in the middle of one.
            self._write(centre, "min", {"val_loss": loss})
        return None

    def _write(self, step: int, kind: str, losses: dict[str, float]) -> None:
        if not self._writes:
            return
        # Mixed precision skips a step whose loss overflowed, and the model is none the worse.
        finite = list(filter(isfinite, map(float, self._losses)))
        losses = losses | {"train_loss": fmean(finite or [inf])}
        has_diverged = any(parameter.isnan().any() for parameter in self._model.parameters())
        if has_diverged or not all(map(isfinite, losses.values())):
            raise BranchifyError(f"The loss is not finite at step {self._steps}. Lower the learning rate.")
        note = {"format_version": FORMAT_VERSION, "step": self._steps, **losses}
        tensors = {
            name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in self._model.state_dict().items()
            if isinstance(tensor, Tensor)
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        content = with_checksum(tensors, {SNAPSHOT_NOTE: json.dumps(note)})
        write_atomically(self._folder / PATTERN.replace("*", f"{step:07}-{kind}"), content)

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, to keep with the optimiser's state."""
        return {"steps": self._steps, "best": self._best_in_window, "losses": list(map(float, self._losses))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self._best_in_window, self._found_snapshots = state["steps"], state["best"], False
        self._losses = deque(map(torch.tensor, state["losses"]), self._losses.maxlen)
