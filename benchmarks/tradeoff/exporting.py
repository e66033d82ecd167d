"""Write each contender as ONNX, and score the very files that are timed."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import branchify
from benchmarks.record import Row
from benchmarks.shifts import SHIFTS
from benchmarks.tradeoff import deployed
from benchmarks.tradeoff.networks import CONTENDERS, PREPROCESSING, images_of
from branchify import metrics

MAX_DROPS = (0.002, 0.01)
WITH_EXITS = ("branched", "distilled")


class MeanOfMembers(nn.Module):
    def __init__(self, packed: nn.Module) -> None:
        super().__init__()
        self.packed = packed

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x).mean(1)


def labels(work: Path) -> list[Row]:
    """The contenders whose networks have been trained, each after those that it is made of."""
    trained = [name for name in CONTENDERS if (work / f"{name}.safetensors").exists()]
    whole = [{"name": name, "max_drop": None} for name in (*trained, "deep ensemble")]
    exiting = ["cascade", *(name for name in WITH_EXITS if name in trained)]
    return whole + [{"name": name, "max_drop": drop} for name in exiting for drop in MAX_DROPS]


@cache
def inputs(work: Path, split: str, shift: str = "clean") -> tuple[Tensor, Tensor]:
    images = images_of(work, split)
    ((pixels, classes),) = images.batches([torch.arange(len(images))])
    shifted = (255 * SHIFTS[shift](pixels / 255)).round().byte()
    return PREPROCESSING.normalise(shifted), classes


def logits_of(run: deployed.Runner, images: Tensor) -> Tensor:
    return torch.cat([torch.from_numpy(run(batch.numpy())) for batch in images.split(100)])


def export_and_score(work: Path, name: str, max_drop: float | None) -> Row:
    row: Row = {"name": name, "max_drop": max_drop}
    if name == "cascade":
        row["threshold"] = _cascade_threshold(work, max_drop)
    elif name != "deep ensemble":
        row |= _export(work, name, max_drop)
    run = deployed.runner(work, row)
    for split in ("val", "test"):
        images, classes = inputs(work, split)
        row[f"{split}_accuracy"] = metrics.accuracy(logits_of(run, images).softmax(1), classes)
    return row


def _export(work: Path, name: str, max_drop: float | None) -> Row:
    model, figures = branchify.load(work / f"{name}.safetensors"), {}
    if name == "packed":
        model = MeanOfMembers(model)
    if max_drop is not None:
        batches = zip(*(tensor.split(100) for tensor in inputs(work, "val")), strict=True)
        model = branchify.early_exit(model, batches, max_drop)
        figures = {"macs": model.fitted["macs"], "exits": _first_exits(work, model)}
    branchify.export(model, deployed.onnx_file(work, name, max_drop), input_size=PREPROCESSING.input_size)
    return figures | {"params": sum(parameter.numel() for parameter in model.parameters())}


@torch.no_grad()
def _first_exits(work: Path, quick: nn.Module) -> dict[str, float]:
    """The share of test images that the first branch settles, under each shift."""
    first_stage = quick.stages()[0]
    shares = {}
    for shift in SHIFTS:
        in_doubt = [first_stage(batch)[1] for batch in inputs(work, "test", shift)[0].split(100)]
        shares[shift] = 1 - torch.cat(in_doubt).double().mean().item()
    return shares


def _cascade_threshold(work: Path, max_drop: float) -> float:
    """The lowest that passes both of `early_exit`'s tests: by the labels, and by the probabilities."""
    images, classes = inputs(work, "val")
    first, second = (
        logits_of(deployed.session(deployed.onnx_file(work, name)), images) for name in deployed.CASCADE
    )
    both = (first + second) / 2
    probs = (both / metrics.fit_temperature(both, classes)).softmax(1)
    margins = deployed.margins(first.numpy())

    def drop(threshold: float) -> float:
        answers = both.argmax(1).where(torch.from_numpy(margins < threshold), first.argmax(1))
        by_labels = (both.argmax(1) == classes).double().mean() - (answers == classes).double().mean()
        expected = (probs.amax(1) - probs.gather(1, answers[:, None])[:, 0]).mean()
        return float(max(by_labels, expected))

    return next(float(t) for t in np.quantile(margins, np.linspace(0, 1, 41)) if drop(t) <= max_drop)
