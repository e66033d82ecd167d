"""The runs that benchmarks/deploy.py starts from, and the photos that none of them sees.

Usage: python -m benchmarks.deploy_folds DATA WORK [SET...]
"""

import random
import shutil
import sys
from pathlib import Path

import branchify
from benchmarks.accuracy.training import quickest_precision

FOLDS = 3
MODEL = "resnet18.a1_in1k"
RECIPE = {
    "pretrained": True,
    "n": 1,
    "input_size": (3, 96, 96),
    "lr": 1e-3,
    "precision": quickest_precision(),
}
EPOCHS = {"trashnet": 8, "clothing": 3}  # about as many steps for each
# How many photos `deploy` gets, and how many score its file. The folds share the rest.
FOR_DEPLOY, FOR_TEST = 1000, 777
SETS = tuple(EPOCHS)


def copy_to(folder: Path, photos: list[Path]) -> None:
    for photo in photos:
        (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / photo.parent.name)


def trained(run: Path, train: list[Path], val: list[Path], seed: int) -> Path:
    if not (run / "model.safetensors").exists():
        data = run.with_name(f"{run.name}-data")
        copy_to(data / "train", train)
        copy_to(data / "val", val)
        epochs = EPOCHS[run.parent.name]
        branchify.train(
            MODEL, data, run, seed=seed, epochs=epochs, validate_every=epochs, overwrite=True, **RECIPE
        )
    return run


def shared_photos(data: Path, work: Path, name: str) -> list[Path]:
    """Puts the others in aside/val and aside/test."""
    photos = sorted((data / name).rglob("*.jpg"))
    random.Random(0).shuffle(photos)
    shared = len(photos) - FOR_DEPLOY - FOR_TEST
    if not (work / name / "aside").exists():
        copy_to(work / name / "aside" / "val", photos[shared:-FOR_TEST])
        copy_to(work / name / "aside" / "test", photos[-FOR_TEST:])
    return photos[:shared]


def folds(data: Path, work: Path, name: str, count: int = FOLDS) -> list[Path]:
    shared = shared_photos(data, work, name)
    parts = [shared[fold::FOLDS] for fold in range(FOLDS)]
    return [
        trained(work / name / f"fold{fold}", [photo for photo in shared if photo not in val], val, fold)
        for fold, val in enumerate(parts[:count])
    ]


def without_a_third_of_the_classes(data: Path, work: Path, name: str) -> Path:
    """Every third class by name is left out."""
    shared = shared_photos(data, work, name)
    unseen = sorted({photo.parent.name for photo in shared})[2::3]
    kept = [photo for photo in shared if photo.parent.name not in unseen]
    return trained(work / name / "fewer-classes", kept[100:], kept[:100], 0)


if __name__ == "__main__":
    for each in sys.argv[3:] or SETS:
        folds(Path(sys.argv[1]), Path(sys.argv[2]), each)
