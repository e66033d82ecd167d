"""Does the ensemble predict better than the plain model? Two protocols on a subset of CIFAR-100.

`search` trains each candidate once and scores it on the validation split. `final` takes the best plain model
and the best ensemble of that search, trains them with three seeds, and is all that touches the test split.
Both resume.
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import typer

import branchify
from benchmarks import record
from benchmarks.cifar_subset import make_subset
from branchify import metrics

SEEDS = 3
PLAIN = {"n": 1}
DECAY = {"weight_decay": 5e-3}
DEPTHWISE = {"model": "benchmarks.cifar_subset:small_mobilenet"}
LATE = {"split": "layer4"}
SLOW_TRUNK = {"lr": 2e-3, "trunk_lr_factor": 0.25}
Settings = dict[str, Any]

app = typer.Typer(add_completion=False)


@dataclass(frozen=True)
class Protocol:
    train_images: int
    base: Settings
    candidates: list[Settings]
    ablations: list[Settings]  # scored like candidates, but never chosen


def results_file(protocol: str) -> Path:
    return record.RESULTS / f"accuracy-{protocol}.json"


def both(*changes: Settings) -> list[Settings]:
    return [change | arm for change in changes for arm in (PLAIN, {})]


PROTOCOLS = {
    "scratch": Protocol(
        100,
        {"model": "benchmarks.cifar_subset:small_resnet", "recipe": "cifar", "epochs": 80},
        both({}, DECAY, {"weight_decay": 1.5e-2}),
        [
            *(DECAY | change for change in ({"alpha": 0}, {"groups": [1, 1, 1]}, {"n": 2}, {"n": 4})),
            # With no dense kxk conv to group, equal groups are what grouping those alone would give.
            *(DECAY | DEPTHWISE | change for change in (PLAIN, {}, {"groups": [1, 1, 1]})),
        ],
    ),
    "finetune": Protocol(
        150,
        {
            "model": "resnet18.a1_in1k",
            "pretrained": True,
            "input_size": [3, 64, 64],
            "split": "layer3",
            "epochs": 5,
            "lr": 1e-3,
            "alpha": 1,
            "alpha_ramp": 0,
            "trunk_lr_factor": 1,
        },
        [
            *both({}, {"trunk_lr_factor": 4}, LATE),
            *both(LATE | SLOW_TRUNK, {"split": "layer4.1"}, LATE | {"epochs": 15}),
            PLAIN | {"split": "fc"},  # the pretrained weights as they are, none rescaled
            {"init": "fresh"},
            *(LATE | change for change in ({"init": "fresh"}, {"alpha": 0}, {"alpha_ramp": 1})),
            *both(LATE | {"teacher": "the plain fine-tune"}),
            LATE | {"epochs": 15, "alpha": 0},
        ],
        [],
    ),
}


@dataclass(frozen=True)
class Run:
    protocol: str
    changes: Settings
    seed: int
    work: Path
    precision: str = "auto"

    @property
    def data(self) -> Path:
        return self.work / f"data-{self.protocol}"

    @property
    def folder(self) -> Path:
        words = [f"{name}={value}" for name, value in sorted(self.changes.items())]
        return self.work / self.protocol / ",".join([*words, f"seed={self.seed}"]).replace(" ", "")

    def train(self) -> record.Row:
        torch.set_num_threads(1)
        settings = PROTOCOLS[self.protocol].base | self.changes
        if settings.get("teacher"):
            settings["teacher"] = branchify.load(replace(self, changes=PLAIN | LATE).trained())
        result = branchify.train(
            data=self.data,
            out=self.folder,
            seed=self.seed,
            resume=True,
            validate_every=settings["epochs"],
            precision=self.precision,
            **settings,
        )
        plan = result.model.plan
        cost = {"macs_ratio": plan.ensemble.macs / plan.source.macs, "precision": self.precision}
        return self.label("validation") | record.rounded(result.evaluation.to_dict() | cost)

    def trained(self) -> Path:
        if not (file := self.folder / "model.safetensors").exists():
            self.train()
        return file

    def label(self, question: str) -> record.Row:
        return {"protocol": self.protocol, "question": question, "changes": self.changes, "seed": self.seed}


def complete(protocol: str, questions: list[tuple[record.Row, Callable[[], record.Row]]], jobs: int) -> None:
    """Answer each question whose label is not in the results yet."""
    file = results_file(protocol)
    rows = record.read(file) if file.exists() else []
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        for future in as_completed(
            pool.submit(ask) for label, ask in questions if not record.find(rows, label)
        ):
            rows.append(future.result())
            record.write(file, record.environment("lightning"), rows)


@app.command()
def search(protocol: str, cifar: Path, work: Path, jobs: int = 1, precision: str = "auto") -> None:
    """CIFAR holds train/CLASS/ and test/CLASS/. The runs are kept in WORK."""
    chosen = PROTOCOLS[protocol]
    runs = [Run(protocol, changes, 0, work, precision) for changes in chosen.candidates + chosen.ablations]
    make_subset(cifar, runs[0].data, chosen.train_images)
    complete(protocol, [(run.label("validation"), run.train) for run in runs], jobs)


def score_on_test(label: record.Row, runs: list[Run]) -> record.Row:
    """The mean logits of the runs, before and after a temperature that is fitted on the validation split."""
    val, test = (
        [branchify.evaluate(run.trained(), run.data, split=s) for run in runs] for s in ("val", "test")
    )
    val_logits, logits = (torch.stack([e.logits for e in split]).mean(0) for split in (val, test))
    temperature, labels = metrics.fit_temperature(val_logits, val[0].labels), test[0].labels
    row = {"accuracy": metrics.accuracy(logits.softmax(1), labels), "temperature": temperature}
    for prefix, probs in (("", logits.softmax(1)), ("scaled_", (logits / temperature).softmax(1))):
        row |= {f"{prefix}nll": metrics.nll(probs, labels), f"{prefix}ece": metrics.ece(probs, labels)}
    return label | record.rounded(row) | {"precision": runs[0].precision}


@app.command()
def final(protocol: str, cifar: Path, work: Path, deep: int = 0, precision: str = "auto") -> None:
    """After `search`. With --deep K, also K deep ensembles of three plain models each."""
    rows, chosen = record.read(results_file(protocol)), PROTOCOLS[protocol]
    candidates = [Run(protocol, changes, 0, work, precision) for changes in chosen.candidates]
    make_subset(cifar, candidates[0].data, chosen.train_images)
    candidates.sort(key=lambda run: -record.find(rows, run.label("validation"))["accuracy"])
    plain, branched = (
        next(run for run in candidates if (run.changes.get("n") == 1) == is_plain)
        for is_plain in (True, False)
    )
    arms = [
        (arm, [replace(run, seed=seed)])
        for seed in range(SEEDS)
        for arm, run in (("plain", plain), ("ensemble", branched))
    ]
    arms += [("deep ensemble", [replace(plain, seed=3 * k + i) for i in range(3)]) for k in range(deep)]
    labels = [runs[0].label("test") | {"arm": arm} for arm, runs in arms]
    questions = [
        (label, partial(score_on_test, label, runs)) for label, (_, runs) in zip(labels, arms, strict=True)
    ]
    complete(protocol, questions, jobs=1)


if __name__ == "__main__":
    app()
