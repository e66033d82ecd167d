"""The devices and processes of a run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from branchify._utils.checks import check_choice, check_count
from branchify._utils.introspect import best_device
from branchify.errors import BranchifyError, missing_extra, summarise

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import ClusterEnvironment

PRECISIONS = ("auto", "32-true", "bf16-mixed", "16-mixed")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # what mpirun sets: Open MPI's, then MPICH's


def make_fabric(devices: int, nodes: int, precision: str) -> "Fabric":
    """Not launched yet: until then there is one process, and an error is printed once."""
    try:
        from lightning.fabric import Fabric
    except ImportError as error:
        raise missing_extra("Training", "train") from error
    on_gpu = torch.cuda.is_available()
    check_count("devices", devices, torch.cuda.device_count() if on_gpu else 64)
    check_count("nodes", nodes, 1024)
    on_apple_gpu = best_device().type == "mps" and devices * nodes == 1  # it has no DDP
    if check_choice("precision", precision, PRECISIONS) == "auto":
        has_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16-mixed" if has_bfloat16 else "16-mixed" if on_gpu else "32-true"
    return Fabric(
        accelerator="cuda" if on_gpu else "mps" if on_apple_gpu else "cpu",
        strategy="ddp" if devices * nodes > 1 else "auto",
        devices=devices,
        num_nodes=nodes,
        precision=precision,  # type: ignore[arg-type]
        plugins=_cluster(devices, nodes),
    )


def _cluster(devices: int, nodes: int) -> "ClusterEnvironment":
    """Who starts the processes.

    Lightning's own choice starts MPI to ask it, and under SLURM makes do with however many tasks there are.
    """
    from lightning.fabric.plugins import environments

    if devices * nodes == 1:
        return environments.LightningEnvironment()
    slurm_tasks = int(os.environ.get("SLURM_NTASKS", 1))
    mpi_size = max(int(os.environ.get(name, 1)) for name in _MPI_SIZES)
    kind: type[ClusterEnvironment]
    if environments.TorchElasticEnvironment.detect():
        launcher, started, kind = (
            "torchrun",
            int(os.environ["WORLD_SIZE"]),
            environments.TorchElasticEnvironment,
        )
    elif "NODE_RANK" in os.environ and max(slurm_tasks, mpi_size) <= nodes:
        return environments.LightningEnvironment()  # one command on each machine, which starts the rest
    elif slurm_tasks > 1 and environments.SLURMEnvironment.detect():
        launcher, started, kind = "SLURM", slurm_tasks, environments.SLURMEnvironment
    elif environments.LSFEnvironment.detect():
        launcher, started, kind = "jsrun", int(os.environ["JSM_NAMESPACE_SIZE"]), environments.LSFEnvironment
    elif mpi_size > 1:
        launcher, started, kind = "MPI", mpi_size, environments.MPIEnvironment
    else:
        return environments.LightningEnvironment()
    if started != devices * nodes:
        raise BranchifyError(
            f"{launcher} started {started} processes, and devices={devices} with nodes={nodes} needs "
            f"{devices * nodes}. Start one process for each device."
        )
    try:
        cluster = kind()
        cluster.validate_settings(devices, nodes)
    except (ImportError, RuntimeError, ValueError) as error:
        raise BranchifyError(f"Cannot train under {launcher} ({summarise(error)}).") from error
    return cluster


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


@contextmanager
def own_torch_state(device: torch.device) -> Iterator[None]:
    """A run seeds torch and lets cuDNN time its kernels, and must leave both as its caller had them."""
    cudnn, benchmark_before = torch.backends.cudnn, torch.backends.cudnn.benchmark
    wants_repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        cudnn.benchmark = benchmark_before or not wants_repeatable
        try:
            yield
        finally:
            cudnn.benchmark = benchmark_before


def seed_own_device(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would seed the caller's other GPUs as well."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, so that the CPU prepares the next batch while the GPU works."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
