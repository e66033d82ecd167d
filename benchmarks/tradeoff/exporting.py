"""Write each contender as ONNX, and score the very files that are timed."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import branchify
from benchmarks.record import Row
from benchmarks.shifts import SHIFTS
from benchmarks.tradeoff import deployed
from benchmarks.tradeoff.networks import CONTENDERS, SIZE, inputs
from branchify import metrics

MAX_DROPS = (0.002, 0.01)
WITH_EXITS = ("branched", "distilled")


def labels() -> list[Row]:
    """Each contender comes after those that it is made of."""
    seeds = {name: contender.seeds for name, contender in CONTENDERS.items()}
    seeds |= {"deep ensemble": 1, "cascade": min(seeds[name] for name in deployed.CASCADE)}
    whole = [(name, None) for name in (*CONTENDERS, "deep ensemble")]
    exiting = [(name, drop) for name in ("cascade", *WITH_EXITS) for drop in MAX_DROPS]
    return [
        {"name": name, "seed": seed, "max_drop": drop}
        for name, drop in whole + exiting
        for seed in range(seeds[name])
    ]


def logits_of(run: deployed.Runner, images: Tensor) -> Tensor:
    return torch.cat([torch.from_numpy(run(batch.numpy())) for batch in images.split(100)])


def export_and_score(work: Path, name: str, seed: int, max_drop: float | None) -> Row:
    row: Row = {"name": name, "seed": seed, "max_drop": max_drop}
    if name == "cascade":
        row["threshold"] = _cascade_threshold(work, seed, max_drop)
    elif name != "deep ensemble":
        row |= _export(work, name, seed, max_drop)
    run = deployed.runner(work, row)
    for split in ("val", "test"):
        images, classes = inputs(work, split)
        row[f"{split}_accuracy"] = metrics.accuracy(logits_of(run, images).softmax(1), classes)
    return row


def _export(work: Path, name: str, seed: int, max_drop: float | None) -> Row:
    model, figures = CONTENDERS[name].network(work, seed), {}
    if max_drop is not None:
        batches = zip(*(tensor.split(100) for tensor in inputs(work, "val")), strict=True)
        model = branchify.early_exit(model, batches, max_drop)
        figures = {"macs": model.fitted["macs"], "exits": _first_exits(work, model)}
    branchify.export(model, deployed.onnx_file(work, name, seed, max_drop), input_size=SIZE)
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


def _cascade_threshold(work: Path, seed: int, max_drop: float) -> float:
    """The lowest that passes both of `early_exit`'s tests: by the labels, and by the probabilities."""
    images, classes = inputs(work, "val")
    first, second = (
        logits_of(deployed.session(deployed.onnx_file(work, name, seed)), images) for name in deployed.CASCADE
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
