"""How much of three checkpoints' gain does one distilled model keep? And, first, the trial of cycles.

It resumes, a run at a time.
"""

from itertools import product
from pathlib import Path
from statistics import fmean

import torch
import typer
from torch import Tensor

from benchmarks import cycles, record
from benchmarks.cycles import PROTOCOLS, TRAIN_IMAGES, Augmented, Data, network, scores
from branchify import stacking

RESULTS = record.RESULTS / "distil.json"
MEMBERS, EPOCHS = 3, 3


def folds(data: Data, start: dict[str, Tensor], folder: Path, seed: int) -> list[Path]:
    """Fine-tuned from one start, each without a third of the training images."""
    for fold in range(MEMBERS):
        if not any((folder / str(fold)).glob("*.pt")):
            torch.manual_seed(seed)
            model = network(data.classes)
            model.load_state_dict(start, strict=False)
            kept = [index for index in range(TRAIN_IMAGES) if index % MEMBERS != fold]
            epoch = Augmented(data.images("train", kept), data.classes)
            cycles.fit(model, epoch, PROTOCOLS["fine-tuning"], (1,), folder / str(fold))
    return sorted(folder.glob("*/*.pt"))


def independent(name: str, data: Data, work: Path, seed: int, seeds: int) -> list[Path]:
    """The one-cycle runs from scratch of this seed and the next two."""
    label = {"data": name, "protocol": "from scratch", "schedule": "one cycle"}
    labels = (label | {"seed": (seed + step) % seeds} for step in range(MEMBERS))
    folders = (cycles.trained(data, {}, work, label) for label in labels)
    return [next(folder.iterdir()) for folder in folders]


def arms(data: Data, files: list[Path], seed: int) -> dict[str, record.Row]:
    model = network(data.classes)
    singles = [scores(stacking.average(model, file), data.test) for file in files]
    found = {
        "single": {key: fmean(single[key] for single in singles) for key in singles[0]},
        "stack": scores(stacking.stack(model, files), data.test),
        "average": scores(stacking.average(model, files, refresh=data.train), data.test),
    }
    for arm, images in (("distilled", data.train_images), ("distilled on more", data.more_images)):
        torch.manual_seed(seed)
        student = stacking.distil(model, files, Augmented(images, data.classes), EPOCHS, seed=seed)
        found[arm] = scores(student, data.test)
    return found


def main(cifar: Path, fashion: Path, work: Path, seeds: int = 5, results: Path = record.RESULTS) -> None:
    """CIFAR holds train/CLASS/ and test/CLASS/, and FASHION the four IDX files. Runs are kept in WORK."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    datasets, start = cycles.open_data(cifar, fashion, work), cycles.pretrained(cifar, work)
    cycles.measure(datasets, start, work, seeds, results / cycles.RESULTS.name)
    out = results / RESULTS.name
    for seed, (name, data), kind in product(range(seeds), datasets.items(), ("folds", "seeds")):
        label = {"data": name, "checkpoints": kind, "seed": seed}
        rows = record.read(out) if out.exists() else []
        if record.find(rows, label):
            continue
        if kind == "folds":
            files = folds(data, start, work / f"{name}-folds-{seed}", seed)
        else:
            files = independent(name, data, work, seed, seeds)
        rows += [record.rounded(label | {"arm": arm} | row) for arm, row in arms(data, files, seed).items()]
        record.write(out, record.environment(), rows)


if __name__ == "__main__":
    typer.run(main)
