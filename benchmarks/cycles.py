"""Does any way to cut a run into cycles beat one long cycle, at the same number of steps?

Stacks are fitted on validation images and scored on test images.
"""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from pathlib import Path

import torch
import typer
from torch import Tensor, nn

from benchmarks import cifar_subset, fashion_subset, record
from branchify import metrics, stacking
from branchify.core.preprocessing import Preprocessing
from branchify.data.augment import Augment
from branchify.data.datasets import open_dataset
from branchify.data.images import Images
from branchify.stacking.collect import cyclic_factor
from branchify.workflows.train.recipe import PRESETS

RESULTS = record.RESULTS / "cycles.json"
SUBSETS = {"CIFAR-100 subset": cifar_subset, "Fashion-MNIST": fashion_subset}
# At half the size, one core can afford runs that are long enough to fit their training images.
PREPROCESSING = Preprocessing((3, 16, 16), (0.45,) * 3, (0.27,) * 3)
BATCH = 32
LAYERS = ((3, 16, 2), (16, 32, 1), (32, 64, 2), (64, 64, 2))  # inputs, outputs and stride
TRAIN_IMAGES, DRAWN_FROM, VALIDATION_IMAGES = 480, 3000, 1000
PRETRAINING_IMAGES, PRETRAINING_EPOCHS = 64, 8  # images of each class
Batches = list[tuple[Tensor, Tensor]]
# Each cycle's share of the run. From scratch, a third is as long as the paper's cycle: 350 epochs over 24.
SCHEDULES = {"one cycle": (1,), "equal cycles": (1 / 3,) * 3, "long first cycle": (2 / 3, 1 / 6, 1 / 6)}


@dataclass(frozen=True)
class Protocol:
    epochs: int
    lr: float
    pretrained: bool


PROTOCOLS = {"from scratch": Protocol(45, 0.05, False), "fine-tuning": Protocol(12, 0.03, True)}


class Data:
    def __init__(self, name: str, source: Path, work: Path) -> None:
        self.classes = cifar_subset.CLASSES if SUBSETS[name] is cifar_subset else len(fashion_subset.CLASSES)
        if not (done := work / name / ".done").exists():
            SUBSETS[name].make_subset(source, work / name, DRAWN_FROM // self.classes)
            done.touch()
        self.dataset = open_dataset(work / name)
        self.train_images = self.images("train", range(TRAIN_IMAGES))
        self.train = batches(self.train_images)
        self.val = batches(self.images("val", range(VALIDATION_IMAGES)))

    @cached_property
    def test(self) -> Batches:
        return batches(self.images("test", range(len(self.dataset.splits["test"]))))

    def images(self, split: str, positions: Iterable[int]) -> Images:
        """By their positions in one fixed shuffle."""
        samples = self.dataset.splits[split]
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
        return Images(
            [samples[order[i]] for i in positions], self.dataset.classes, PREPROCESSING, reused=True
        )


def batches(images: Images) -> Batches:
    parts = images.batches(torch.arange(len(images)).split(200))
    return [(PREPROCESSING.normalise(pixels), labels) for pixels, labels in parts]


@dataclass(frozen=True)
class Augmented:
    """An epoch of shuffled training batches, with new crops and flips on each pass."""

    images: Images
    classes: int

    def __len__(self) -> int:
        return len(self.images) // BATCH

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        augment = Augment(PRESETS["cifar"], PREPROCESSING, self.classes)
        order = torch.randperm(len(self.images)).split(BATCH)[: len(self)]
        return (augment(*batch) for batch in self.images.batches(order))


def network(classes: int) -> nn.Module:
    model = nn.Sequential()
    for inputs, outputs, stride in LAYERS:
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        model.append(nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU()))
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    model.add_module("fc", nn.Linear(outputs, classes))
    return model.to(memory_format=torch.channels_last)


def fit(
    model: nn.Module, epoch: Augmented, protocol: Protocol, shares: tuple[float, ...], folder: Path
) -> None:
    """Saves the weights at the end of each cycle."""
    ends = [round(share * protocol.epochs * len(epoch)) for share in accumulate(shares)]
    lengths = [end - start for start, end in pairwise([0, *ends])]
    factors = [cyclic_factor(step, length) for length in lengths for step in range(length)]
    optimizer = torch.optim.SGD(
        model.parameters(), momentum=0.9, nesterov=True, weight_decay=2e-3, fused=True
    )
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    stream = (batch for _ in range(protocol.epochs) for batch in epoch)
    for step, (factor, (images, labels)) in enumerate(zip(factors, stream, strict=True), 1):
        optimizer.param_groups[0]["lr"] = protocol.lr * factor
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if step in ends:
            torch.save(model.state_dict(), folder / f"step{step}.pt")


def pretrained(cifar: Path, work: Path) -> dict[str, Tensor]:
    """The network without its classifier, trained once on the 80 classes that the subset leaves out."""
    if not (files := list((work / "pretrained").glob("*.pt"))):
        for index, folder in enumerate(sorted((cifar / "train").iterdir())):
            for image in sorted(folder.iterdir())[:PRETRAINING_IMAGES] if index % 5 else ():
                (work / "others" / folder.name).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(image, work / "others" / folder.name / image.name)
        dataset = open_dataset(work / "others")
        (samples,), classes = dataset.splits.values(), len(dataset.classes)
        epoch = Augmented(Images(samples, dataset.classes, PREPROCESSING, reused=True), classes)
        torch.manual_seed(0)
        fit(network(classes), epoch, Protocol(PRETRAINING_EPOCHS, 0.05, False), (1,), work / "pretrained")
        return pretrained(cifar, work)
    return {name: tensor for name, tensor in torch.load(files[0]).items() if not name.startswith("fc.")}


def trained(data: Data, start: dict[str, Tensor], work: Path, label: record.Row) -> Path:
    """The folder of a run's snapshots. The run is made if some are missing."""
    folder = work / "-".join(str(label[key]) for key in ("data", "protocol", "schedule", "seed"))
    protocol, shares = PROTOCOLS[label["protocol"]], SCHEDULES[label["schedule"]]
    if len(list(folder.glob("*.pt"))) < len(shares):
        torch.manual_seed(label["seed"])
        model = network(data.classes)
        model.load_state_dict(start if protocol.pretrained else {}, strict=False)
        fit(model, Augmented(data.train_images, data.classes), protocol, shares, folder)
    return folder


@torch.no_grad()
def scores(model: nn.Module, held_out: Batches) -> record.Row:
    probs = torch.cat([model.eval()(images) for images, _ in held_out]).softmax(1)
    labels = torch.cat([labels for _, labels in held_out])
    return {"accuracy": metrics.accuracy(probs, labels), "nll": metrics.nll(probs, labels)}


def combinations(data: Data, folder: Path) -> dict[str, nn.Module]:
    model, files = network(data.classes), sorted(folder.iterdir(), key=lambda file: int(file.stem[4:]))
    found = {"last": stacking.average(model, files[-1])}
    if len(files) > 1:
        weights = stacking.run(model, files, data.val).fit_weights()
        found["stack"] = stacking.stack(model, files, weights)
        found["average"] = stacking.average(model, files, weights, refresh=data.train)
    return found


def main(cifar: Path, fashion: Path, work: Path, seeds: int = 5, out: Path = RESULTS) -> None:
    """CIFAR holds train/CLASS/ and test/CLASS/, and FASHION the four IDX files. Runs are kept in WORK."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    datasets = {
        name: Data(name, source, work) for name, source in zip(SUBSETS, (cifar, fashion), strict=True)
    }
    start = pretrained(cifar, work)
    for seed, (name, data), protocol, schedule in product(
        range(seeds), datasets.items(), PROTOCOLS, SCHEDULES
    ):
        label = {"data": name, "protocol": protocol, "schedule": schedule, "seed": seed}
        rows = record.read(out) if out.exists() else []
        if record.find(rows, label):
            continue
        for arm, combined in combinations(data, trained(data, start, work, label)).items():
            on_val = {f"val_{key}": value for key, value in scores(combined, data.val).items()}
            rows.append(record.rounded(label | {"arm": arm} | scores(combined, data.test) | on_val))
            print(rows[-1], flush=True)
        record.write(out, record.environment(), rows)


if __name__ == "__main__":
    typer.run(main)
