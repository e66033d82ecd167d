"""`Collector` as a Lightning callback. Importing this module needs Lightning."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import CyclicLR

from branchify.errors import BranchifyError, missing_extra
from branchify.stacking.collect import Collector, check_positions

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError as error:
    raise missing_extra("The Lightning callback", "train") from error

__all__ = ["SnapshotCallback"]


class SnapshotCallback(Callback):
    """Takes the arguments of `Collector`, and counts optimiser steps. `validate` is given the module.

    It records what `training_step` returns: the entry "nll" if there is one, else the loss.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        cycle_steps: int,
        *,
        mid: bool = False,
        offset: int = 0,
        window: int = 0,
        validate: Callable[[LightningModule], float] | None = None,
    ) -> None:
        check_positions(cycle_steps, offset, window)
        self._make = partial(
            Collector, folder=folder, cycle_steps=cycle_steps, mid=mid, offset=offset, window=window
        )
        self._validate = validate
        self._collector: Collector | None = None
        self._state: dict[str, Any] = {}
        self._losses: list[Any] = []
        self._last_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(
            isinstance(c.scheduler, CyclicLR) and c.interval != "step" for c in trainer.lr_scheduler_configs
        ):
            raise BranchifyError(
                "The cyclic rate would change once an epoch, and the snapshots miss its minima. "
                'In configure_optimizers, give it as {"scheduler": scheduler, "interval": "step"}.'
            )
        self._collector = self._make(
            pl_module, validate=self._validate and partial(self._validate, pl_module)
        )
        if self._state:
            self._collector.load_state_dict(self._state)
        self._last_step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not isinstance(outputs, Mapping) or not {"nll", "loss"} & set(outputs):
            raise BranchifyError("SnapshotCallback needs training_step to return the loss.")
        # Lightning has divided the loss by the number of batches that it accumulates.
        self._losses.append(
            outputs["nll"] if "nll" in outputs else outputs["loss"] * trainer.accumulate_grad_batches
        )
        if self._collector and trainer.global_step > self._last_step:
            self._collector.step(sum(self._losses) / len(self._losses))
            self._losses, self._last_step = [], trainer.global_step

    def state_dict(self) -> dict[str, Any]:
        return self._collector.state_dict() if self._collector else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict
