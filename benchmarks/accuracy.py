"""Does the ensemble predict better than the plain model? Two protocols on a subset of CIFAR-100.

`search` trains each candidate once and scores it on the validation split. `final` takes the best plain model
and the best ensemble of that search, trains them with three seeds, and is all that touches the test split.
Both resume.
"""

import json
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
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
            settings["teacher"] = branchify.load(
                Run(self.protocol, PLAIN | LATE, self.seed, self.work).trained()
            )
        result = branchify.train(
            data=self.data,
            out=self.folder,
            seed=self.seed,
            resume=True,
            validate_every=settings["epochs"],
            precision="bf16-mixed",
            **settings,
        )
        plan = result.model.plan
        cost = {"macs_ratio": plan.ensemble.macs / plan.source.macs}
        return self.label("validation") | rounded(result.evaluation.to_dict() | cost)

    def trained(self) -> Path:
        if not (file := self.folder / "model.safetensors").exists():
            self.train()
        return file

    def label(self, question: str) -> record.Row:
        return {"protocol": self.protocol, "question": question, "changes": self.changes, "seed": self.seed}


def rounded(row: record.Row) -> record.Row:
    return json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 4))


def train_all(runs: list[Run], cifar: Path, jobs: int) -> list[record.Row]:
    protocol, data = runs[0].protocol, runs[0].data
    make_subset(cifar, data, PROTOCOLS[protocol].train_images)
    rows = record.read(results_file(protocol)) if results_file(protocol).exists() else []
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        for future in as_completed(pool.submit(run.train) for run in runs if not find(rows, run)):
            rows.append(future.result())
            record.write(results_file(protocol), record.environment("lightning"), rows)
    return rows


def find(rows: list[record.Row], run: Run) -> record.Row | None:
    return next((row for row in rows if all(row[k] == v for k, v in run.label("validation").items())), None)


@app.command()
def search(protocol: str, cifar: Path, work: Path, jobs: int = 1) -> None:
    """CIFAR holds train/CLASS/ and test/CLASS/. The runs are kept in WORK."""
    chosen = PROTOCOLS[protocol]
    train_all(
        [Run(protocol, changes, 0, work) for changes in chosen.candidates + chosen.ablations], cifar, jobs
    )


def score_on_test(runs: list[Run]) -> record.Row:
    """The mean logits of the runs, before and after a temperature that is fitted on the validation split."""
    val, test = (
        [branchify.evaluate(run.trained(), run.data, split=s) for run in runs] for s in ("val", "test")
    )
    val_logits, logits = (torch.stack([e.logits for e in split]).mean(0) for split in (val, test))
    temperature, labels = metrics.fit_temperature(val_logits, val[0].labels), test[0].labels
    row = {"accuracy": metrics.accuracy(logits.softmax(1), labels), "temperature": temperature}
    for prefix, probs in (("", logits.softmax(1)), ("scaled_", (logits / temperature).softmax(1))):
        row |= {f"{prefix}nll": metrics.nll(probs, labels), f"{prefix}ece": metrics.ece(probs, labels)}
    return rounded(row)


@app.command()
def final(protocol: str, cifar: Path, work: Path, jobs: int = 1, deep: int = 0) -> None:
    """With --deep K, also K deep ensembles of three plain models each."""
    search(protocol, cifar, work, jobs)
    rows = record.read(results_file(protocol))
    ranked = sorted(
        PROTOCOLS[protocol].candidates, key=lambda c: -find(rows, Run(protocol, c, 0, work))["accuracy"]
    )
    best_plain, best_ensemble = (
        next(c for c in ranked if (c.get("n") == 1) == plain) for plain in (True, False)
    )
    plain = [Run(protocol, best_plain, seed, work) for seed in range(max(SEEDS, 3 * deep))]
    branched = [Run(protocol, best_ensemble, seed, work) for seed in range(SEEDS)]
    rows = train_all(branched + plain, cifar, jobs)
    rows = [row for row in rows if row["question"] != "test"]
    arms = [("plain", [run]) for run in plain[:SEEDS]] + [("ensemble", [run]) for run in branched]
    arms += [("deep ensemble", plain[3 * index : 3 * index + 3]) for index in range(deep)]
    rows += [runs[0].label("test") | {"arm": arm} | score_on_test(runs) for arm, runs in arms]
    record.write(results_file(protocol), record.environment("lightning"), rows)


if __name__ == "__main__":
    app()
