"""The splits and classes of a tree with a folder for each class. What reads two ways is refused."""

import re
import warnings
from itertools import combinations
from pathlib import Path

from branchify.data.folders import (
    UNSPLIT,
    by_split,
    image_folders,
    images_in,
    is_image,
    is_visible,
    name_key,
    split_named,
    split_prefix,
    subfolders,
)
from branchify.data.labelled import LabelledData
from branchify.data.samples import Sample
from branchify.errors import BranchifyError

Classes = dict[str, list[Path]]

_OF_IMAGES = re.compile(r"im(a)?g")
_OF_MASKS = re.compile(r"mask|annot|label|segm|truth|(?<![a-z])(gt|ann|seg)")
_IF_CLASSES = "If these folders are classes, move them into a new folder called train."


def open_class_folders(root: Path) -> LabelledData:
    if not (folders := image_folders(root)):
        raise BranchifyError(
            f"{root} has no class folders with images. Arrange it as CLASS/IMAGE or train/CLASS/IMAGE, "
            "or as images/ and masks/, or give a CSV file of labels."
        )
    splits = _splits(folders) if _are_splits(folders) else {UNSPLIT: _classes(root)}
    # The training split's spelling of a class wins.
    ordered = sorted(splits, key=lambda split: split == "train")
    spelling = {name_key(name): name for split in ordered for name in splits[split]}
    samples = {
        split: [
            Sample(path.relative_to(root).as_posix(), spelling[name_key(name)], path)
            for name, paths in classes.items()
            for path in paths
        ]
        for split, classes in splits.items()
    }
    return LabelledData(tuple(sorted(spelling.values())), samples)


def _are_splits(folders: list[Path]) -> bool:
    """A class may be called train, or blood_test, so one such name settles nothing."""
    named = [folder for folder in folders if split_named(folder.name)]
    if _has_two_splits(folders):
        return True
    nested = next((folder for folder in named if image_folders(folder)), None)
    if nested and len(folders) > 1:
        other = next(folder for folder in folders if folder != nested)
        raise BranchifyError(
            f"{nested} may be a split, or a class like {other.name}. If it is a split, give that folder "
            f"itself as the data. {_IF_CLASSES}"
        )
    return nested is not None


def _has_two_splits(folders: list[Path]) -> bool:
    """Of one set: seg_train goes with seg_test, and freight_train does not go with blood_test."""
    names = [folder.name for folder in folders if split_named(folder.name)]
    no_prefix = {""} if len(names) == len(folders) else set()
    return any(
        split_named(a) != split_named(b) and len({split_prefix(a), split_prefix(b)} - no_prefix) < 2
        for a, b in combinations(names, 2)
    )


def _splits(folders: list[Path]) -> dict[str, Classes]:
    named = by_split(folders)
    splits = {split: _classes(folder) for split, folder in named.items() if image_folders(folder)}
    for split, folder in named.items():
        # In one folder of another name, as in test/unknown, the images are there and their labels are not.
        own, taught = (set(map(name_key, splits.get(each, ()))) for each in (split, "train"))
        if own and (len(own) > 1 or not taught or own <= taught):
            continue
        if split != "test":
            _refuse_masks(folders)
            raise BranchifyError(
                f"The split {folder} has no folder for each class. Add those, or a CSV file of labels to "
                f"each split. For masks, name the folders with `images` and `masks`. {_IF_CLASSES}"
            )
        splits.pop(split, None)
    for folder in folders:
        if split_named(folder.name) not in splits:
            warnings.warn(f"{folder} is left out: it is no split with a folder for each class.", stacklevel=2)
    return splits


def _classes(parent: Path) -> Classes:
    folders = image_folders(parent)
    _refuse_masks(folders)
    first_names: dict[str, str] = {}
    for folder in folders:
        if (first := first_names.setdefault(name_key(folder.name), folder.name)) != folder.name:
            raise BranchifyError(
                f"{parent} has the classes {first!r} and {folder.name!r}. Merge them, or rename one."
            )
        if _has_two_splits(image_folders(folder)):
            raise BranchifyError(
                f"{folder} holds splits, so it is no class. Give that folder as the data, or put the splits "
                "above the classes, as in train/CLASS/IMAGE."
            )
    files = (path for path in sorted(parent.iterdir()) if is_visible(path.name) and path.is_file())
    if loose := [path for path in files if is_image(path)]:
        others = f", as are {len(loose) - 1:,} more images" if loose[1:] else ""
        warnings.warn(f"{loose[0]} is in no class's folder, and is left out{others}.", stacklevel=2)
    if split_named(parent.name) not in ("val", "test"):
        for empty in (folder for folder in subfolders(parent) if not any(folder.iterdir())):
            warnings.warn(f"{empty} is empty, so it is no class.", stacklevel=2)
    return {folder.name: sorted(images_in(folder)) for folder in folders}


def _refuse_masks(folders: list[Path]) -> None:
    """Such as imagesTr beside labelsTr, which would be learned as two classes."""
    masks = [folder for folder in folders if _OF_MASKS.search(name_key(folder.name))]
    images = [folder for folder in folders if folder not in masks]
    if masks and images and all(split_named(f.name) or _OF_IMAGES.search(name_key(f.name)) for f in images):
        image, mask = (min(each, key=lambda f: "train" not in name_key(f.name)) for each in (images, masks))
        raise BranchifyError(
            f"{mask} seems to hold masks. Name the folders, as in images={image.name!r} and "
            f"masks={mask.name!r}, and give `ignore_index` if a value other than 255 marks unlabelled "
            "pixels. If they are classes, rename them."
        )
