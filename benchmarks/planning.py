"""How long does `transform` take beside Torch-Pruning, how does that grow, and what memory does it need?"""

import copy
import gc
import resource
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch_pruning
import typer
from rich.progress import track
from torch import nn

import branchify
from benchmarks import catalogue, record
from benchmarks.zoo import smallest_of_each_family

GROWING = {
    "resnet": ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnet200"],
    "densenet": ["densenet121", "densenet169", "densenet201", "densenet264d"],
}
LARGEST = "regnety_2560"
PATIENCE = 30  # seconds; on some graphs Torch-Pruning does not end


@contextmanager
def time_limit() -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(PATIENCE)
    try:
        yield
    finally:
        signal.alarm(0)


def seconds(function: Callable[[nn.Module], object], model: nn.Module) -> float:
    gc.collect()
    start = time.perf_counter()
    function(model)
    return time.perf_counter() - start


def prune_by_half(model: nn.Module) -> None:
    """Torch-Pruning's own recipe for one narrower network: magnitude pruning that spares the classifier."""
    classifiers = [
        m for m in model.modules() if getattr(m, "out_features", getattr(m, "out_channels", 0)) == 1000
    ]
    example = torch.randn(1, *catalogue.input_size(model))
    importance = torch_pruning.importance.MagnitudeImportance()
    torch_pruning.pruner.BasePruner(
        model, example, importance, pruning_ratio=0.5, ignored_layers=classifiers
    ).step()


def beside_torch_pruning(spec: str, repeats: int) -> record.Row:
    """Both on real weights, turn by turn. A time counts for Torch-Pruning only if its result runs."""
    model, ours, theirs = catalogue.build(spec).eval(), [], []
    row = {"question": "speed", "model": spec}
    for _ in range(repeats):
        ours.append(seconds(branchify.transform, model))
        pruned = copy.deepcopy(model)
        try:
            with time_limit():
                theirs.append(seconds(prune_by_half, pruned))
            pruned(torch.randn(1, *catalogue.input_size(model)))
        except Exception as error:
            return row | {"seconds": round(ours[0], 3), "torch_pruning_error": type(error).__name__}
    return row | {"seconds": round(median(ours), 3), "torch_pruning_seconds": round(median(theirs), 3)}


def growth(series: str, name: str, repeats: int) -> record.Row:
    """Without weights, so that the time depends on the graph and not on the number of parameters."""
    model = catalogue.build_weightless(name)
    return {
        "question": "growth",
        "series": series,
        "model": name,
        "convs": sum(isinstance(module, nn.Conv2d) for module in model.modules()),
        "seconds": round(median(seconds(branchify.transform, model) for _ in range(repeats)), 3),
    }


def peak_memory(name: str) -> record.Row:
    subprocess.run([sys.executable, "-m", "branchify", "audit", name], check=True, capture_output=True)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    return {"question": "memory", "model": name, "peak_bytes": peak}


def main(out: Path = record.RESULTS / "planning.json", repeats: int = 3) -> None:
    """Run it on a quiet machine. It resumes."""
    warnings.simplefilter("ignore")
    about = record.environment("torch-pruning") | {"threads": torch.get_num_threads()}
    rows = record.read(out) if out.exists() else [peak_memory(LARGEST)]
    beside_torch_pruning("timm:resnet10t", 1)  # pays for both libraries' lazy imports
    jobs = {name: partial(growth, series) for series, names in GROWING.items() for name in names}
    jobs |= dict.fromkeys(smallest_of_each_family("cnn"), beside_torch_pruning)
    for name, job in track(jobs.items(), "Timing"):
        if not record.find(rows, {"model": name}):
            rows.append(job(name, repeats))
            record.write(out, about, rows)


if __name__ == "__main__":
    typer.run(main)
