"""How well the fine-tuned models of `benchmarks.finetune` know when to be trusted, once calibrated."""

from dataclasses import fields, replace
from pathlib import Path

import torch
import typer
from torch import Tensor, nn

import branchify
from benchmarks import finetune, record
from benchmarks.finetune import Run, Trial
from benchmarks.pretrained import Folder, run, subset
from benchmarks.shifts import blurred, noisy
from benchmarks.small_maps import ConvsAsProducts
from branchify import metrics
from branchify.data.datasets import open_dataset
from branchify.data.images import Images

RESULTS = record.RESULTS / "trust.json"
MODEL, RISK, COVERAGE = "resnet18.a1_in1k", 0.05, 0.9
SHIFTED = 1000  # images under each shift, and of unseen classes


def unseen_pixels(cifar: Path, folder: Folder) -> Tensor:
    dataset = open_dataset(cifar / "test")
    (samples,) = dataset.splits.values()
    unseen = [sample for sample in samples if sample.class_name not in folder.dataset.classes]
    chosen = unseen[:: len(unseen) // SHIFTED]
    images = Images(chosen, dataset.classes, folder.preprocessing, reused=False)
    return next(images.batches([torch.arange(len(chosen))]))[0]


def shifted_features(trial: Trial, cifar: Path) -> dict[str, Tensor]:
    """Every model has the same frozen trunk, so it runs once."""
    pixels, _ = trial.folder.pixels("test", SHIFTED)
    versions = {shift.__name__: (255 * shift(pixels / 255)).round().byte() for shift in (blurred, noisy)}
    versions["unseen"] = unseen_pixels(cifar, trial.folder)
    normalise = trial.folder.preprocessing.normalise
    return {name: run(trial.trunk, normalise(each)) for name, each in versions.items()}


def member_logits(trial: Trial, of: Run, features: dict[str, Tensor]) -> dict[str, Tensor]:
    def on_shifted_images() -> dict[str, Tensor]:
        model = branchify.load(trial.work / f"{of.name}.safetensors").to(memory_format=torch.channels_last)
        is_branched = isinstance(model, branchify.Ensemble)
        tails = model.branches if is_branched else [nn.Sequential(*list(model.children())[-3:])]
        with ConvsAsProducts():
            return {name: torch.stack([run(tail, x) for tail in tails]) for name, x in features.items()}

    return trial.logits(of) | trial.kept(f"{of.name}-shifted", on_shifted_images)


def scores(logits: dict[str, Tensor], val_labels: Tensor, test_labels: Tensor) -> list[record.Row]:
    predictor = branchify.calibrate(nn.Identity(), [(logits["val"], val_labels)], RISK, COVERAGE)
    clean, unseen = predictor(logits["test"]), predictor(logits["unseen"])
    rows = []
    for images in ("test", "blurred", "noisy"):
        decided = predictor(logits[images])
        labels = test_labels[: len(decided.label)]
        wrong = decided.label != labels
        row = {
            "accuracy": 1 - wrong.double().mean().item(),
            "aurc": metrics.aurc(decided.confidence, wrong),
            "accepted": decided.accept.double().mean().item(),
            "accepted_errors": wrong[decided.accept].sum().item() / max(int(decided.accept.sum()), 1),
            "set_size": decided.label_set.sum(1).double().mean().item(),
            "coverage": decided.label_set.gather(1, labels[:, None]).double().mean().item(),
        }
        if images != "test":
            row["auroc"] = metrics.novelty_auroc(clean.novelty, decided.novelty)
        rows.append({"images": "clean" if images == "test" else images} | row)
    novel = {
        "accepted": unseen.accept.double().mean().item(),
        "set_size": unseen.label_set.sum(1).double().mean().item(),
        "auroc": metrics.novelty_auroc(clean.novelty, unseen.novelty),
    }
    return [*rows, {"images": "unseen"} | novel]


def tested_runs(rows: list[record.Row], **label: object) -> list[Run]:
    found = record.matching(rows, {"model": MODEL, "data": "cifar", "split": "test"} | label)
    return [Run(**{field.name: row[field.name] for field in fields(Run)}) for row in found]


def main(cifar: Path, work: Path, tuned: Path = finetune.RESULTS, file: Path = RESULTS) -> None:
    """TUNED holds the results of benchmarks.finetune. Models that WORK lacks are trained again."""
    folder = subset("cifar", cifar, work, finetune.TRAIN_IMAGES)
    trial, results = Trial(MODEL, "cifar", folder, work / f"{MODEL}-cifar", tuned), record.read(tuned)
    # The deep ensembles are made of the better plain model.
    plain, branched = tested_runs(results, models=3), tested_runs(results, arm="branched")
    features = trial.kept("shifted-features", lambda: shifted_features(trial, cifar))
    arms = {
        "plain": [[one] for one in plain],
        "branched": [[one] for one in branched],
        "deep ensemble": [
            [replace(one, seed=(one.seed + i) % len(plain)) for i in range(3)] for one in plain
        ],
    }
    rows = []
    for arm, groups in arms.items():
        for runs in groups:
            members = [member_logits(trial, one, features) for one in runs]
            logits = {name: torch.cat([member[name] for member in members]).mean(0) for name in members[0]}
            for row in scores(logits, trial.features["val labels"], trial.features["test labels"]):
                rows.append(record.rounded({"arm": arm, "seed": runs[0].seed} | row))
    record.write(file, record.environment(), rows)


if __name__ == "__main__":
    typer.run(main)
