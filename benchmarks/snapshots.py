"""Table I of the stacking paper and its figure of temperature by size, with rows for a branched model.

Weights are fitted on validation images and scored on test images. It resumes, a seed at a time.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import typer
from torch import Tensor, nn

import branchify
from benchmarks import record
from benchmarks.cifar_subset import small_resnet
from branchify import metrics, stacking
from branchify.core.preprocessing import Preprocessing
from branchify.data.augment import Augment
from branchify.data.datasets import open_dataset
from branchify.data.images import Images
from branchify.workflows.train.recipe import PRESETS
from branchify.zoo.paper import NETWORKS

RESULTS = record.RESULTS / "snapshots.json"
PREPROCESSING = Preprocessing((3, 32, 32), (0.45,) * 3, (0.27,) * 3)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TAUS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10)
POSITIONS = {"min": {}, "mid": {"mid": True}, "offset": {"offset": 10}}
BUDGET = 4
Batches = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Size:
    train_images: int
    held_out_images: int  # for validation, and at most so many of the test split
    cycles: int
    cycle_steps: int
    batch_size: int
    independent: int


SMALL = Size(3000, 2000, cycles=12, cycle_steps=70, batch_size=64, independent=3)
FULL = Size(40_000, 10_000, cycles=24, cycle_steps=1250, batch_size=128, independent=5)


class Experiment:
    def __init__(self, data: str, size: Size) -> None:
        self.size, dataset = size, open_dataset(data)
        self.classes = len(dataset.classes)

        def images(split: str, part: slice) -> Images:
            samples = dataset.splits[split]
            order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
            return Images([samples[i] for i in order[part]], dataset.classes, PREPROCESSING, reused=True)

        self.train_images = images("train", slice(size.train_images))
        self.train = batches(self.train_images)
        self.val = batches(images("train", slice(-size.held_out_images, None)))
        self.test = batches(images("test", slice(size.held_out_images)))

    def fit(self, folder: Path, seed: int, *, n: int, cycles: int) -> nn.Module:
        """Every run has the same steps and recipe. The snapshots go to a folder for each position."""
        torch.manual_seed(seed)
        size, steps = self.size, self.size.cycles * self.size.cycle_steps
        source = (NETWORKS["resnet18"] if size is FULL else partial(small_resnet, width=16))(self.classes)
        model = branchify.transform(source, n, input_size=PREPROCESSING.input_size)
        model.to(DEVICE, memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
        scheduler, criterion = stacking.cyclic(optimizer, steps // cycles), branchify.SelfDistillationLoss()
        collectors = [
            stacking.Collector(model, folder / name, steps // cycles, **options)
            for name, options in POSITIONS.items()
        ]
        augment = Augment(PRESETS["cifar"], PREPROCESSING, self.classes)
        indices = torch.randint(len(self.train_images), (steps, size.batch_size))
        for pixels, labels in self.train_images.batches(list(indices)):
            x, y = augment(pixels.to(DEVICE), labels.to(DEVICE))
            members = model(x, members=True)
            optimizer.zero_grad()
            criterion(members, y).backward()
            optimizer.step()
            scheduler.step()
            for collector in collectors:
                collector.step(nn.functional.cross_entropy(members.mean(0), y))
        return model

    def rows(self, work: Path, seed: int) -> Iterator[record.Row]:
        singles = [work / f"single-{index}" for index in range(self.size.independent)]
        for index, folder in enumerate(singles):
            model = self.fit(folder, 10 * seed + index, n=1, cycles=1)
        outputs = stacking.run(model, [folder / "min" for folder in singles], self.test)
        yield score("single", outputs, torch.eye(len(singles))[0])
        yield score("independent", outputs, torch.ones(len(singles)))
        for n, prefix, positions in ((1, "", POSITIONS), (3, "branched, ", ["min"])):
            model = self.fit(work / f"{n}", 10 * seed, n=n, cycles=self.size.cycles)
            for position in positions:
                for row in self.combined(model, work / f"{n}" / position, in_full=position == "min"):
                    yield row | {"arm": f"{prefix}{position}, {row['arm']}"}

    def combined(self, model: nn.Module, folder: Path, in_full: bool) -> Iterator[record.Row]:
        val, test = (stacking.run(model, folder, data) for data in (self.val, self.test))
        losses = torch.tensor(stacking.recorded_losses(folder))
        tau = val.fit_tau(losses)
        rules = {"equal": stacking.weights(losses, "equal"), "stacked": stacking.weights(losses, tau=tau)}
        yield score("equal", test, rules["equal"])
        yield score("stacked", test, rules["stacked"]) | {"tau": tau}
        if not in_full:
            return
        yield score("last", test, torch.eye(len(losses))[-1])
        yield score("fitted", test, val.fit_weights())
        yield score("budget", test, val.fit_weights(BUDGET))
        for name, weights in rules.items():
            file = folder.parent / f"average-{name}.pt"
            torch.save(stacking.average(model, folder, weights, refresh=self.train).state_dict(), file)
            yield score(f"SWA {name}", stacking.run(model, file, self.test), torch.ones(1))
        latest = [losses[-count:] for count in range(1, len(losses) + 1)]
        padded = partial(pad_to, len(losses))
        accuracy = {
            tau: [score("", test, padded(stacking.weights(part, tau=tau)))["accuracy"] for part in latest]
            for tau in TAUS
        }
        yield {"arm": "by size", "accuracy_by_tau": accuracy}


def pad_to(length: int, weights: Tensor) -> Tensor:
    return nn.functional.pad(weights, (length - len(weights), 0))


def batches(images: Images) -> Batches:
    parts = images.batches(torch.arange(len(images)).split(250))
    return [(PREPROCESSING.normalise(pixels), labels) for pixels, labels in parts]


def score(arm: str, outputs: stacking.Outputs, weights: Tensor) -> record.Row:
    probs, measures = outputs.probs(weights), (metrics.accuracy, metrics.nll, metrics.ece)
    return {"arm": arm, "cost": int(weights.count_nonzero())} | {
        measure.__name__: measure(probs, outputs.labels) for measure in measures
    }


def main(name: str, data: str, full: bool = False, seeds: int = 3, out: Path = RESULTS) -> None:
    """DATA is as for `branchify train`, and NAME labels its rows. --full is the paper's size, for a GPU."""
    experiment = Experiment(data, FULL if full else SMALL)
    rows = record.read(out) if out.exists() else []
    for seed in sorted(set(range(seeds)) - {row["seed"] for row in rows if row["data"] == name}):
        with tempfile.TemporaryDirectory() as work:
            rows += [
                record.rounded({"data": name, "seed": seed} | row)
                for row in experiment.rows(Path(work), seed)
            ]
        record.write(out, record.environment() | {"device": DEVICE}, rows)


if __name__ == "__main__":
    typer.run(main)
