"""The devices and processes of a run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch

from branchify._utils.checks import check_choice, check_count
from branchify.errors import BranchifyError, missing_extra

if TYPE_CHECKING:
    from lightning.fabric import Fabric

PRECISIONS = ("auto", "32-true", "bf16-mixed", "16-mixed")


def make_fabric(devices: int, nodes: int, precision: str) -> "Fabric":
    """Not launched yet: until then there is one process, and an error is printed once."""
    try:
        from lightning.fabric import Fabric
    except ImportError as error:
        raise missing_extra("Training", "train") from error
    on_gpu = torch.cuda.is_available()
    check_count("devices", devices, torch.cuda.device_count() if on_gpu else 64)
    check_count("nodes", nodes, 1024)
    if check_choice("precision", precision, PRECISIONS) == "auto":
        has_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16-mixed" if has_bfloat16 else "16-mixed" if on_gpu else "32-true"
    return Fabric(
        accelerator="cuda" if on_gpu else "cpu",
        strategy="ddp" if devices * nodes > 1 else "auto",
        devices=devices,
        num_nodes=nodes,
        precision=precision,  # type: ignore[arg-type]
    )


def on_first_process(fabric: "Fabric", action: Callable[[], object]) -> None:
    """The others wait for it, and raise what it raises."""
    message = None
    if fabric.is_global_zero:
        try:
            action()
        except BranchifyError as error:
            message = str(error)
    if message := fabric.broadcast(message):
        raise BranchifyError(message)


def own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """A run seeds torch, and must leave its caller's generators as they were."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
