"""Fine-tuning a trained ResNet: plain, plain after the same fit, branched, and deep ensembles of three.

All sides train the last stage and the classifier on a frozen trunk, whose features are computed once. Each
takes the settings that score best on validation with the first seed, and only those see the test split.
A run that is stopped goes on from its last finished model.
"""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
import typer
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

import branchify
from benchmarks import record
from benchmarks.pretrained import SIDE, Folder, run, subset, with_fitted_classifier
from benchmarks.small_maps import ConvsAsProducts
from branchify import metrics, schedules
from branchify.core.info import ModelInfo
from branchify.data.augment import Augment
from branchify.workflows.train.recipe import PRESETS

RESULTS = record.RESULTS / "finetune.json"
RECIPE = PRESETS["finetune"]
EPOCHS = 4
TRAIN_IMAGES = 30  # for each class
HELD_OUT = {"val": 1000, "test": 2000}


@dataclass(frozen=True)
class Run:
    arm: str
    lr: float
    alpha: float = 0
    new_classifier: bool = False
    seed: int = 0

    @property
    def name(self) -> str:
        start = "-new-classifier" * self.new_classifier
        return f"{self.arm}{start}-lr{self.lr}-alpha{self.alpha}-seed{self.seed}"


# The pretrained weights are large, so until a fit rescales them they need a higher rate.
RATES = {"plain": 3e-3, "refit": 1e-3, "branched": 1e-3}
ABLATIONS = [
    {"arm": "inherit"},
    {"new_classifier": True},
    {"arm": "inherit", "new_classifier": True},
    {"alpha": 1},
]


class Trial:
    """One network on one data set."""

    def __init__(self, model: str, data: str, folder: Folder, work: Path, file: Path) -> None:
        self.label = {"model": model, "data": data}
        self.folder, self.work, self.file = folder, work, file
        self._last_start: tuple[Run, nn.Module] | None = None
        work.mkdir(parents=True, exist_ok=True)

    def kept(self, name: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if not (file := self.work / f"{name}.pt").exists():
            torch.save(make(), file.with_suffix(".draft"))
            file.with_suffix(".draft").replace(file)
        return torch.load(file)

    @cached_property
    def source(self) -> nn.Module:
        model = with_fitted_classifier(self.label["model"], *self.folder.inputs("train"))
        classes = self.folder.dataset.classes
        return ModelInfo(len(classes), classes, self.folder.preprocessing).attach_to(model)

    @property
    def trunk(self) -> nn.Module:
        return nn.Sequential(*list(self.source.children())[:-3])

    @cached_property
    def features(self) -> dict[str, Tensor]:
        return self.kept("features", self._trunk_features)

    def _trunk_features(self) -> dict[str, Tensor]:
        """The training images have one random crop and flip for each epoch."""
        torch.manual_seed(0)
        augment = Augment(RECIPE, self.folder.preprocessing, self.source.num_classes)
        pixels, labels = self.folder.pixels("train")
        views = [run(self.trunk, augment(pixels, labels)[0]) for _ in range(EPOCHS)]
        features = {"train": torch.stack(views), "train labels": labels}
        for split, count in HELD_OUT.items():
            inputs, labels = self.folder.inputs(split, count)
            features |= {split: run(self.trunk, inputs), f"{split} labels": labels}
        return features

    def start(self, of: Run) -> nn.Module:
        """One branch keeps every channel, so the refit is the same for all seeds."""
        key = replace(of, lr=0, alpha=0, seed=0 if of.arm == "refit" else of.seed)
        if self._last_start is None or self._last_start[0] != key:
            self._last_start = key, self._converted(key)
        return copy.deepcopy(self._last_start[1])

    def _converted(self, of: Run) -> nn.Module:
        model = copy.deepcopy(self.source)
        if of.new_classifier:
            torch.manual_seed(of.seed)
            model.fc.reset_parameters()
        if of.arm == "plain":
            return model
        init = (
            {"init": "inherit"}
            if of.arm == "inherit"
            else {"init": "fit", "data": self.folder.inputs("train")[0]}
        )
        n = 1 if of.arm == "refit" else 3
        ensemble = branchify.transform(
            model, n, split="layer4", input_size=(3, SIDE, SIDE), seed=of.seed, **init
        )
        if n > 1:
            return ensemble
        model.load_state_dict(ensemble.trunk.state_dict() | ensemble.branches[0].state_dict())
        return model

    def logits(self, of: Run) -> dict[str, Tensor]:
        """Each member's, by split."""
        return self.kept(of.name, lambda: self._trained(of))

    def _trained(self, of: Run) -> dict[str, Tensor]:
        model = self.start(of)
        is_branched = isinstance(model, branchify.Ensemble)
        tails = (
            model.branches if is_branched else nn.ModuleList([nn.Sequential(*list(model.children())[-3:])])
        )
        features = self.features
        with ConvsAsProducts():
            train(
                tails.to(memory_format=torch.channels_last), features["train"], features["train labels"], of
            )
            logits = {
                split: torch.stack([run(tail, features[split]) for tail in tails])
                for split in ("val", "test")
            }
        model.to(memory_format=torch.contiguous_format)
        branchify.save(model.eval(), self.work / f"{of.name}.safetensors")
        return logits

    def measured(self, runs: list[Run], split: str) -> record.Row:
        """The row from the file, to which it is added if it is new. Several runs are a deep ensemble."""
        label = self.label | asdict(runs[0]) | {"split": split, "models": len(runs)}
        if not (row := record.find(self._rows(), label)):
            row = label | self._scores(runs, split)
            record.write(self.file, record.environment(), [*self._rows(), row])
        return row

    def _rows(self) -> list[record.Row]:
        return record.read(self.file) if self.file.exists() else []

    def _scores(self, runs: list[Run], split: str) -> record.Row:
        """Of the mean logits, before and after a temperature that is fitted on validation."""
        val, members = (torch.cat([self.logits(one)[name] for one in runs]) for name in ("val", split))
        logits, labels = members.mean(0), self.features[f"{split} labels"]
        temperature = metrics.fit_temperature(val.mean(0), self.features["val labels"])
        row = {"accuracy": metrics.accuracy(logits.softmax(1), labels)}
        for prefix, probs in (("", logits.softmax(1)), ("scaled_", (logits / temperature).softmax(1))):
            row |= {f"{prefix}nll": metrics.nll(probs, labels), f"{prefix}ece": metrics.ece(probs, labels)}
        if len(members) > 1:
            row["disagreement"] = metrics.disagreement(members.softmax(2))
        return record.rounded(row)

    def accuracy(self, of: Run) -> float:
        return self.measured([of], "val")["accuracy"]

    def tuned(self, arm: str) -> Run:
        """Moves the rate by factors of three until both neighbours are worse."""
        best = Run(arm, RATES[arm])
        while True:
            near = [replace(best, lr=float(f"{best.lr * factor:.1g}")) for factor in (1, 0.32, 3.3)]
            if (better := max(near, key=self.accuracy)) == best:
                return best
            best = better


def train(tails: nn.ModuleList, views: Tensor, labels: Tensor, of: Run) -> None:
    torch.manual_seed(of.seed)
    optimizer = torch.optim.AdamW(tails.parameters(), of.lr, weight_decay=RECIPE.weight_decay, fused=True)
    size, steps = RECIPE.batches(len(labels))
    scheduler = LambdaLR(optimizer, lambda step: schedules.FACTORS[RECIPE.schedule](step / (EPOCHS * steps)))
    criterion = branchify.SelfDistillationLoss(alpha=of.alpha)
    tails.train()
    for view in torch.rand(views.shape[:2]).argsort(0):
        for batch in torch.randperm(len(labels)).split(size)[:steps]:
            optimizer.zero_grad()
            criterion(
                torch.stack([tail(views[view[batch], batch]) for tail in tails]), labels[batch]
            ).backward()
            optimizer.step()
            scheduler.step()


def main(
    data: str,
    source: Path,
    work: Path,
    model: str = "resnet18.a1_in1k",
    seeds: int = 5,
    search: bool = True,
    ablate: bool = True,
    file: Path = RESULTS,
) -> None:
    """DATA is cifar or fashion, and SOURCE holds that data set. The models are kept in WORK."""
    torch.set_flush_denormal(True)
    folder = subset(data, source, work, TRAIN_IMAGES)
    trial = Trial(model, data, folder, work / f"{model}-{data}", file)
    best = {}
    for arm, rate in RATES.items():
        best[arm] = trial.tuned(arm) if search else Run(arm, rate)
        for seed in range(seeds):
            trial.measured([replace(best[arm], seed=seed)], "test")
    better_plain = max(best["plain"], best["refit"], key=trial.accuracy)
    for seed in range(seeds):
        trial.measured([replace(better_plain, seed=(seed + i) % max(seeds, 3)) for i in range(3)], "test")
    for changes in ABLATIONS * ablate:
        trial.accuracy(replace(best["branched"], **changes))


if __name__ == "__main__":
    typer.run(main)
