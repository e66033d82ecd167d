"""Score a plain U-Net, a branched one and deep ensembles of three.

Each side takes the learning rate that scores best on validation with the first seed.
"""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import torch
import typer
from torch import Tensor

from benchmarks import record
from benchmarks.segmentation import tiles
from benchmarks.segmentation.runs import Run
from branchify import metrics

RESULTS = record.RESULTS / "segmentation.json"
LEARNING_RATES = (3e-3, 1e-2)
SEEDS = range(3)
PLAIN_SEEDS = range(5)  # enough for ten deep ensembles
FAILED_SHARE = 0.1  # the tiles with the worst Dice count as failed


def counts(predicted: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """For each tile and tissue: the pixels in both masks, and the sum of the masks' sizes."""
    tissues = torch.arange(1, len(tiles.CLASSES))[:, None]
    ours, theirs = (mask.flatten(1)[:, None] == tissues for mask in (predicted, masks))
    return (ours & theirs).sum(-1), ours.sum(-1) + theirs.sum(-1)


def tile_dice(predicted: Tensor, masks: Tensor) -> Tensor:
    """Over both tissues together, so that a few stray pixels of one do not fail a tile."""
    overlap, sizes = counts(predicted, masks)
    return 2 * overlap.sum(1) / sizes.sum(1)


def by_pixel(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    return logits.movedim(1, -1).flatten(0, -2), masks.flatten()


def scores(runs: list[Run], split: str) -> record.Row:
    members, held_out = (torch.cat([run.logits(name) for run in runs]) for name in (split, "val"))
    logits, masks = members.mean(0), tiles.load(split)[1]
    overlap, sizes = (count.sum(0) for count in counts(logits.argmax(1), masks))
    pixels, labels = by_pixel(logits, masks)
    temperature = metrics.fit_temperature(*by_pixel(held_out.mean(0), tiles.load("val")[1]))
    row = {
        "dice": (2 * overlap / sizes).mean().item(),
        "iou": (overlap / (sizes - overlap)).mean().item(),
        "nll": metrics.nll(pixels.softmax(1), labels),
        "scaled_nll": metrics.nll((pixels / temperature).softmax(1), labels),
    }

    dice = tile_dice(logits.argmax(1), masks)
    failed = dice <= dice.quantile(FAILED_SHARE)
    doubts = {"entropy": metrics.uncertainty_map(members.softmax(2)).mean((1, 2))}
    if len(members) > 1:
        doubts["pairwise_dice"] = 1 - metrics.pairwise_dice(members.softmax(2))
    for name, doubt in doubts.items():
        row[f"{name}_auroc"] = metrics.novelty_auroc(doubt[~failed], doubt[failed])
        row[f"{name}_aurc"] = metrics.aurc(-doubt, 1 - dice)
    return record.rounded(row)


def measured(file: Path, runs: list[Run], split: str) -> record.Row:
    """The row from the file, or else a new one, which is added to it."""
    arm = runs[0].arm if len(runs) == 1 else "deep ensemble"
    label = {"split": split, "arm": arm, "lr": runs[0].lr, "seeds": [run.seed for run in runs]}
    rows = record.read(file) if file.exists() else []
    if not (row := record.find(rows, label)):
        row = label | {"tiles": len(tiles.load(split)[0])} | scores(runs, split)
        record.write(file, record.environment("nilearn"), [*rows, row])
    return row


def main(work: Path, file: Path = RESULTS, control: bool = True) -> None:
    """Each run's outputs are kept in WORK. The control is the branched network without distillation."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    best = {}
    for arm in ("plain", "branched"):
        candidates = [Run(work, arm, lr) for lr in LEARNING_RATES]
        best[arm] = max(candidates, key=lambda run: measured(file, [run], "val")["dice"])
        measured(file, [best[arm]], "train")
    for seed in PLAIN_SEEDS:
        for arm in best if seed in SEEDS else ["plain"]:
            measured(file, [replace(best[arm], seed=seed)], "test")
    for seeds in combinations(PLAIN_SEEDS, 3):
        measured(file, [replace(best["plain"], seed=seed) for seed in seeds], "test")
    for seed in SEEDS if control else ():
        measured(file, [replace(best["branched"], arm="branched, no distillation", seed=seed)], "test")


if __name__ == "__main__":
    typer.run(main)
