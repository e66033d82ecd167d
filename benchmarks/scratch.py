"""From scratch, with strong augmentation on both sides: plain, branched, and deep ensembles of three.

Each side takes the weight decay that scores best on validation with the first seed. Only those runs see the
test split. Every row is saved as it comes, and a run that is stopped goes on from its last epoch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from pathlib import Path

import torch
import typer
from filelock import FileLock
from torch import Tensor

import branchify
from benchmarks import cifar_subset, fashion_subset, record
from benchmarks.cifar_subset import small_resnet
from branchify import metrics

BRANCHES = {"plain": 1, "branched": 3}


@dataclass(frozen=True)
class Protocol:
    make_subset: Callable[[Path, Path, int], Path]
    classes: int
    train_images: int  # for each class
    width: int
    epochs: int
    batch_size: int
    weight_decays: tuple[float, ...]
    seeds: int = 5


PROTOCOLS = {
    "cifar": Protocol(cifar_subset.make_subset, 20, 100, 32, 80, 128, (2e-3,), seeds=3),
    "cifar-batch50": Protocol(cifar_subset.make_subset, 20, 100, 32, 60, 50, (2e-3,)),
    "cifar-short": Protocol(cifar_subset.make_subset, 20, 20, 16, 70, 50, (2e-3, 6e-3)),
    "fashion": Protocol(fashion_subset.make_subset, 10, 20, 16, 90, 50, (2e-3,)),
}


@dataclass(frozen=True)
class Run:
    data_name: str
    work: Path
    arm: str
    weight_decay: float
    seed: int = 0

    @property
    def data(self) -> Path:
        return self.work / f"data-{self.data_name}"

    @property
    def folder(self) -> Path:
        return self.work / self.data_name / f"{self.arm}-decay{self.weight_decay}-seed{self.seed}"

    def trained(self) -> Path:
        """The model's file, which is made if it is missing."""
        protocol, file = PROTOCOLS[self.data_name], self.folder / "model.safetensors"
        if not file.exists():
            torch.manual_seed(self.seed)
            branchify.train(
                small_resnet(protocol.classes, protocol.width),
                self.data,
                self.folder,
                recipe="strong",
                epochs=protocol.epochs,
                batch_size=protocol.batch_size,
                validate_every=protocol.epochs,
                weight_decay=self.weight_decay,
                seed=self.seed,
                resume=True,
                n=BRANCHES[self.arm],
            )
        return file


@cache
def outputs(run: Run, split: str) -> tuple[Tensor, Tensor]:
    """The logits and the labels."""
    evaluation = branchify.evaluate(run.trained(), run.data, split=split)
    return evaluation.logits, evaluation.labels


def mean_outputs(runs: list[Run], split: str) -> tuple[Tensor, Tensor]:
    logits, labels = zip(*(outputs(run, split) for run in runs), strict=True)
    return torch.stack(logits).mean(0), labels[0]


def scores(runs: list[Run], split: str) -> record.Row:
    """Of the runs' mean logits, before and after a temperature that is fitted on validation."""
    logits, labels = mean_outputs(runs, split)
    temperature = metrics.fit_temperature(*mean_outputs(runs, "val"))
    row = {"accuracy": metrics.accuracy(logits.softmax(1), labels)}
    for prefix, probs in (("", logits.softmax(1)), ("scaled_", (logits / temperature).softmax(1))):
        row |= {f"{prefix}nll": metrics.nll(probs, labels), f"{prefix}ece": metrics.ece(probs, labels)}
    return record.rounded(row)


def measured(file: Path, runs: list[Run], split: str) -> record.Row:
    """The row from the file, or else a new one, which is added to it."""
    label = {
        "data": runs[0].data_name,
        "split": split,
        "arm": runs[0].arm if len(runs) == 1 else "deep ensemble",
        "weight_decay": runs[0].weight_decay,
        "seeds": [run.seed for run in runs],
    }
    rows = record.read(file) if file.exists() else []
    if not (row := record.find(rows, label)):
        row = label | scores(runs, split)
        record.write(file, record.environment("lightning"), [*rows, row])
    return row


def results_file(data_name: str) -> Path:
    return record.RESULTS / f"scratch-{data_name}.json"


def measure_all(data_name: str, source: Path, work: Path, file: Path) -> None:
    protocol, best = PROTOCOLS[data_name], {}
    protocol.make_subset(source, work / f"data-{data_name}", protocol.train_images)
    for arm in BRANCHES:
        candidates = [Run(data_name, work, arm, decay) for decay in protocol.weight_decays]
        best[arm] = max(candidates, key=lambda run: measured(file, [run], "val")["accuracy"])
    for seed in range(protocol.seeds):
        for run in best.values():
            measured(file, [replace(run, seed=seed)], "test")
    for seeds in combinations(range(protocol.seeds), 3):
        measured(file, [replace(best["plain"], seed=seed) for seed in seeds], "test")


def main(data_name: str, source: Path, work: Path, file: Path | None = None) -> None:
    """DATA_NAME is a key of PROTOCOLS. SOURCE holds that data set, and WORK keeps the runs."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with FileLock(work / f"{data_name}.lock"):
        measure_all(data_name, source, work, file or results_file(data_name))


if __name__ == "__main__":
    typer.run(main)
