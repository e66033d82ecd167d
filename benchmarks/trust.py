"""How well the models of `benchmarks.scratch cifar` know when to be trusted, once calibrated."""

from pathlib import Path

import torch
import typer
from torch import Tensor, nn

import branchify
from benchmarks import record
from benchmarks.pretrained import run
from benchmarks.shifts import SHIFTS
from benchmarks.tradeoff.networks import CONTENDERS, DEEP_MEMBERS, PROTOCOL, inputs, preprocessing
from branchify import metrics
from branchify.data.datasets import open_dataset
from branchify.data.images import Images

RESULTS = record.RESULTS / "trust.json"
RISK, COVERAGE = 0.05, 0.9
UNSEEN = 2000  # images


def unseen_inputs(cifar: Path, work: Path) -> Tensor:
    dataset, known = open_dataset(cifar / "test"), open_dataset(work / "data-cifar").classes
    (samples,) = dataset.splits.values()
    unseen = [sample for sample in samples if sample.class_name not in known]
    chosen = unseen[:: len(unseen) // UNSEEN]
    images = Images(chosen, dataset.classes, preprocessing(work), reused=False)
    ((pixels, _),) = images.batches([torch.arange(len(chosen))])
    return preprocessing(work).normalise(pixels)


def scores(logits: dict[str, Tensor], val_labels: Tensor, labels: Tensor) -> list[record.Row]:
    predictor = branchify.calibrate(nn.Identity(), [(logits["val"], val_labels)], RISK, COVERAGE)
    clean, unseen = predictor(logits["clean"]), predictor(logits["unseen"])
    rows = []
    for images in SHIFTS:
        decided = predictor(logits[images])
        wrong = decided.label != labels
        row = {
            "accuracy": 1 - wrong.double().mean().item(),
            "aurc": metrics.aurc(decided.confidence, wrong),
            "accepted": decided.accept.double().mean().item(),
            "accepted_errors": wrong[decided.accept].sum().item() / max(int(decided.accept.sum()), 1),
            "set_size": decided.label_set.sum(1).double().mean().item(),
            "coverage": decided.label_set.gather(1, labels[:, None]).double().mean().item(),
        }
        if images != "clean":
            row["auroc"] = metrics.novelty_auroc(clean.novelty, decided.novelty)
        rows.append({"images": images} | row)
    novel = {
        "accepted": unseen.accept.double().mean().item(),
        "set_size": unseen.label_set.sum(1).double().mean().item(),
        "auroc": metrics.novelty_auroc(clean.novelty, unseen.novelty),
    }
    return [*rows, {"images": "unseen"} | novel]


def main(cifar: Path, work: Path, file: Path = RESULTS) -> None:
    """WORK is that of benchmarks.scratch."""
    (val, val_labels), (_, test_labels) = inputs(work, "val"), inputs(work, "test")
    images = {shift: inputs(work, "test", shift)[0] for shift in SHIFTS}
    images |= {"val": val, "unseen": unseen_inputs(cifar, work)}

    def logits_of(name: str, seed: int) -> dict[str, Tensor]:
        model = CONTENDERS[name].network(work, seed)
        return {kind: run(model, batch) for kind, batch in images.items()}

    seeds = range(PROTOCOL.seeds)
    plain, branched = ([logits_of(name, seed) for seed in seeds] for name in ("source", "branched"))
    deep = {kind: torch.stack([one[kind] for one in plain[:DEEP_MEMBERS]]).mean(0) for kind in images}
    rows = [
        record.rounded({"arm": arm, "seed": seed} | row)
        for arm, runs in {"plain": plain, "branched": branched, "deep ensemble": [deep]}.items()
        for seed, logits in enumerate(runs)
        for row in scores(logits, val_labels, test_labels)
    ]
    record.write(file, record.environment(), rows)


if __name__ == "__main__":
    typer.run(main)
