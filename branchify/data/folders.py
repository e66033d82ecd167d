"""Find the splits, classes and images in a folder, as people really keep them."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from branchify.errors import BranchifyError

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
}
# A split's folder: train, Training, test_set, seg_test and the like.
_SPLIT = re.compile(
    r"(.*[_ -])?((?P<train>train(ing)?)|(?P<test>test(ing)?)|(?P<val>val|valid|validation|eval|dev))"
    r"([_ -]?(set|data|images))?"
)
UNSPLIT = "all"

Classes = dict[str, list[Path]]


def name_key(name: str) -> str:
    """The same for names that differ only in letter case, or in how the system stores accents."""
    return unicodedata.normalize("NFC", name).casefold()


def split_named(name: str) -> str | None:
    match = _SPLIT.fullmatch(name_key(name))
    return next((split for split in ("train", "val", "test") if match and match[split]), None)


def scan(root: Path) -> dict[str, Classes]:
    """Each split's images by class, under "train", "val" and "test", or else under `UNSPLIT`."""
    if not root.is_dir():
        raise BranchifyError(
            f"{root} is not a folder. Give one with a folder of images for each class, "
            "or cifar10, cifar100 or fashion-mnist."
        )
    try:
        splits = _named_splits(root) or {UNSPLIT: _classes(root)}
    except OSError as error:
        raise BranchifyError(
            f"Cannot list {error.filename}: {error.strerror}. Check its permissions."
        ) from error
    if not any(splits.values()):
        raise BranchifyError(
            f"{root} has no class folders with images. Arrange it as CLASS/IMAGE or train/CLASS/IMAGE."
        )
    return splits


def _named_splits(root: Path) -> dict[str, Classes]:
    splits: dict[str, Classes] = {}
    folders: dict[str, Path] = {}
    for folder in _subfolders(root):
        split = split_named(folder.name)
        # A folder of bare images is a class called "train", or a test set without labels.
        if split and (classes := _classes(folder)):
            if folders.setdefault(split, folder) != folder:
                raise BranchifyError(f"{folders[split]} and {folder} are both the {split} split. Rename one.")
            splits[split] = classes
    if "train" in splits:
        # Such as test/unknown/: the images are there, and their labels are not.
        taught = set(map(name_key, splits["train"]))
        splits = {
            split: found for split, found in splits.items() if not taught.isdisjoint(map(name_key, found))
        }
    used = {folders[split] for split in splits}
    for folder in _subfolders(root) if splits else ():
        if folder not in used and any(_images(folder)):
            warnings.warn(
                f"{folder} is left out: it is no train, val or test split with the classes.", stacklevel=2
            )
    return splits


def _classes(folder: Path) -> Classes:
    classes = {sub.name: images for sub in _subfolders(folder) if (images := sorted(_images(sub)))}
    first_names: dict[str, str] = {}
    for name in classes:
        if (first := first_names.setdefault(name_key(name), name)) != name:
            raise BranchifyError(
                f"{folder} has the classes {first!r} and {name!r}. Merge them, or rename one."
            )
    return classes


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_visible(path.name) and path.is_dir())


def _images(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in parents:
        return  # a link back to an enclosing folder
    with os.scandir(folder) as entries:
        for entry in entries:
            path = folder / entry.name
            if not _is_visible(entry.name):
                continue
            if entry.is_dir():
                yield from _images(path, parents | {real})
            elif path.suffix.lower() in SUFFIXES:
                yield path
