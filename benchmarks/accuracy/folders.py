"""The folder that a study reads: one with train, validation and test images."""

from pathlib import Path
from random import Random

# TrashNet comes undivided. Its test split is large, since that sets the width of the intervals.
_UNDIVIDED = ("trashnet",)
_ENDS = {"train": 0.6, "val": 0.75, "test": 1}


def folder_of(name: str, data: Path, work: Path) -> Path:
    if name not in _UNDIVIDED:
        return data / name
    if not (divided := work / name).exists():
        _link(data / name, draft := work / f"{name}.draft")
        draft.rename(divided)
    return divided


def _link(photos: Path, target: Path) -> None:
    for folder in sorted(photos.iterdir()):
        images = sorted(folder.iterdir())
        Random(0).shuffle(images)
        for index, image in enumerate(images):
            split = next(split for split, end in _ENDS.items() if index < end * len(images))
            link = target / split / folder.name / image.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(image.resolve())
