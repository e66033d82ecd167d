"""Find the splits and classes in a tree with a folder for each class, as people really keep them."""

import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from pathlib import Path

from branchify.data.folders import (
    HEIC_SUFFIXES,
    SUFFIXES,
    UNSPLIT,
    images_in,
    name_key,
    split_named,
    split_prefix,
    subfolders,
)
from branchify.data.pixels.decoding import can_read_heic
from branchify.errors import BranchifyError, missing_extra

Classes = dict[str, list[Path]]
_Finder = Callable[[Path], Iterator[Path]]

# What people keep beside a training folder.
_NOT_A_CLASS = re.compile(
    r"unlabel|unsorted|unknown|pred|infer|hold|extra|sample|example|backup|misc|result|output|plot|test|valid"
    r"|(\b|_)(raw|old|new|runs?|docs?|images?|tmp|temp)(\b|_)"
)


def scan(root: Path) -> dict[str, Classes]:
    """Each split's images by class, under "train", "val" and "test", or else under `UNSPLIT`."""
    find = images_in if can_read_heic() else _without_heic(root)
    folders = [folder for folder in subfolders(root) if any(find(folder))]
    splits, used = ({}, []) if _only_look_like_splits(folders) else _named_splits(root, find)
    for folder in folders if splits else ():
        if folder not in used:
            warnings.warn(
                f"{folder} is left out: it is no train, val or test split with the classes. "
                "If it is a class, move all the class folders into a new folder called train.",
                stacklevel=2,
            )
    splits = splits or {UNSPLIT: _classes(root, find)}
    if not any(splits.values()):
        raise BranchifyError(
            f"{root} has no class folders with images. Arrange it as CLASS/IMAGE or train/CLASS/IMAGE, "
            "or as images/ and masks/, or give a CSV file of labels."
        )
    return splits


def _without_heic(root: Path) -> _Finder:
    if first := next(images_in(root, HEIC_SUFFIXES), None):
        advice = missing_extra("Reading them", "heic")
        warnings.warn(f"HEIC files, such as {first}, are left out. {advice}", stacklevel=3)
    return partial(images_in, suffixes=SUFFIXES - HEIC_SUFFIXES)


def _only_look_like_splits(folders: list[Path]) -> bool:
    """Whether names such as freight_train and blood_test are classes here."""
    named = [folder for folder in folders if split_named(folder.name)]
    nested = [folder for folder in named if subfolders(folder)]
    if not nested or any(_are_splits_of_one_set(a.name, b.name) for a, b in combinations(named, 2)):
        return False
    prefixes = tuple(prefix for folder in named if (prefix := split_prefix(folder.name)))
    others = [
        folder
        for folder in folders
        if folder not in named
        and not _NOT_A_CLASS.search(name_key(folder.name))
        and not name_key(folder.name).startswith(prefixes)
    ]
    if prefixes:
        repeats_a_split = len({split_named(folder.name) for folder in named}) < len(named)
        are_classes = bool(others) or repeats_a_split
    else:
        # A bare "train" is nearly always the split, so it takes two neighbours that are laid out like it.
        parts = {part.name for part in subfolders(nested[0])}
        are_classes = sum(any(part.name in parts for part in subfolders(other)) for other in others) > 1
    if are_classes:
        warnings.warn(
            f"{nested[0]} is read as a class, like the folders beside it. "
            f"If it is the {split_named(nested[0].name)} split, give that folder itself as the data.",
            stacklevel=3,
        )
    return are_classes


def _are_splits_of_one_set(first: str, second: str) -> bool:
    prefixes = {split_prefix(first), split_prefix(second)} - {""}
    return split_named(first) != split_named(second) and len(prefixes) < 2


def _named_splits(root: Path, find: _Finder) -> tuple[dict[str, Classes], list[Path]]:
    """The splits, and their folders."""
    splits: dict[str, Classes] = {}
    folders: dict[str, Path] = {}
    for folder in subfolders(root):
        split = split_named(folder.name)
        # A folder of bare images is a class called "train", or a test set without labels.
        if split and any(find(folder)) and (classes := _classes(folder, find)):
            if folders.setdefault(split, folder) != folder:
                raise BranchifyError(f"{folders[split]} and {folder} are both the {split} split. Rename one.")
            splits[split] = classes
    if "train" in splits:
        # Such as test/unknown/: the images are there, and their labels are not.
        taught = set(map(name_key, splits["train"]))
        splits = {
            split: found for split, found in splits.items() if not taught.isdisjoint(map(name_key, found))
        }
    return splits, [folders[split] for split in splits]


def _classes(folder: Path, find: _Finder) -> Classes:
    classes = {sub.name: images for sub in subfolders(folder) if (images := sorted(find(sub)))}
    first_names: dict[str, str] = {}
    for name in classes:
        if (first := first_names.setdefault(name_key(name), name)) != name:
            raise BranchifyError(
                f"{folder} has the classes {first!r} and {name!r}. Merge them, or rename one."
            )
    return classes
