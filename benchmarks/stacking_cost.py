"""Time and memory of averaging and scoring 5 and 50 checkpoints, beside a loop over torch's AveragedModel."""

import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import timm
import torch
import typer
from torch import nn
from torch.optim.swa_utils import AveragedModel

from benchmarks import record
from branchify import stacking

MODEL = "resnet18"
COUNTS = (5, 50)
DATA = [(torch.ones(16, 3, 32, 32), torch.arange(16))]


def torchs_loop(model: nn.Module, paths: list[Path]) -> None:
    averaged = AveragedModel(model, use_buffers=True)
    for path in paths:
        model.load_state_dict(torch.load(path, weights_only=True))
        averaged.update_parameters(model)


TASKS = {
    "average": stacking.average,
    "AveragedModel": torchs_loop,
    "run": lambda model, paths: stacking.run(model, paths, DATA),
    "compare": lambda model, paths: stacking.compare(model, paths, DATA),
}


def resident(field: str) -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def measure(task: str, paths: list[Path]) -> tuple[float, float]:
    """Seconds, and the rise of the resident memory in models. Pages mapped from files count too."""
    warnings.simplefilter("ignore")
    model = timm.create_model(MODEL).eval()
    model(DATA[0][0])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    TASKS[task](model, paths)
    return time.perf_counter() - start, (resident("VmHWM") - before) / paths[0].stat().st_size


def main(repeats: int = 3) -> None:
    """Run it on a quiet Linux machine. The tasks take turns, each in a process of its own."""
    model, rows = timm.create_model(MODEL), []
    context = get_context("forkserver")
    context.set_forkserver_preload(["timm", "branchify"])
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        paths = [Path(folder, f"{index}.pt") for index in range(max(COUNTS))]
        for path in paths:
            nn.init.normal_(model.fc.weight, std=0.01)
            torch.save(model.state_dict(), path)
        for count in COUNTS:
            turns = [
                [pool.submit(measure, task, paths[:count]).result() for task in TASKS] for _ in range(repeats)
            ]
            for task, results in zip(TASKS, zip(*turns, strict=True), strict=True):
                seconds, models = (round(median(column), 2) for column in zip(*results, strict=True))
                rows.append({"task": task, "checkpoints": count, "seconds": seconds, "models": models})
    record.write(record.RESULTS / "stacking-cost.json", record.environment() | {"model": MODEL}, rows)


if __name__ == "__main__":
    typer.run(main)
