"""What share of a training step goes to fetching and augmenting a batch that is held in memory?"""

import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import typer

import branchify
from benchmarks import record
from benchmarks.cifar_subset import CLASSES, make_subset, small_resnet
from branchify.core.preprocessing import Preprocessing
from branchify.data.augment import Augment
from branchify.data.datasets import open_dataset
from branchify.data.images import Images
from branchify.workflows.train.recipe import make_recipe

SIZE = (3, 32, 32)


def loading_share(images: Images, augment: Augment) -> float:
    model = branchify.transform(small_resnet(), input_size=SIZE).to(memory_format=torch.channels_last)
    optimizer, criterion, shares = torch.optim.SGD(model.parameters()), branchify.SelfDistillationLoss(), []
    for indices in torch.randint(len(images), (15, 128)):
        start = time.perf_counter()
        x, target = augment(*next(images.batches([indices])))
        loaded = time.perf_counter()
        optimizer.zero_grad()
        criterion(model(x, members=True), target).backward()
        optimizer.step()
        shares.append((loaded - start) / (time.perf_counter() - start))
    return median(shares)


def main(cifar: Path) -> None:
    """CIFAR holds train/CLASS/ and test/CLASS/. Run it on a quiet machine."""
    preprocessing = Preprocessing(SIZE, (0.5,) * 3, (0.25,) * 3)
    with tempfile.TemporaryDirectory() as folder:
        dataset = open_dataset(make_subset(cifar, Path(folder), 100))
        images = Images(dataset.splits["train"], dataset.classes, preprocessing, reused=True)
    rows = []
    for preset, mix in (("cifar", "none"), ("imagenet", "both")):
        augment = Augment(make_recipe(preset, mix=mix), preprocessing, CLASSES)
        rows.append({"recipe": preset, "mix": mix, "share": round(loading_share(images, augment), 4)})
    record.write(record.RESULTS / "loading.json", record.environment(), rows)


if __name__ == "__main__":
    typer.run(main)
