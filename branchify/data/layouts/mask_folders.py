"""Pair the images in one folder with the masks in another."""

import re
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from branchify.data.folders import UNSPLIT, images_in, name_key, split_named, subfolders
from branchify.data.labelled import LabelledData
from branchify.data.masks import with_masks
from branchify.data.samples import Mask, Sample
from branchify.errors import BranchifyError

# In the order of preference.
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "segmentationclass", "annotations", "labels")
_MASK_ENDING = re.compile(r"[_. -](mask|seg|segmentation|label|gt)$")


def open_mask_folders(root: Path, task: str | None) -> LabelledData | None:
    """None if `root` has no folders of images and masks."""
    splits: dict[str, list[Sample]] = {}
    first_folders: dict[str, Path] = {}
    for split, images, masks in _folder_pairs(root):
        if (first := first_folders.setdefault(split, images)) != images:
            raise BranchifyError(f"{first} and {images} are both the {split} split. Rename one.")
        if masks is None:
            warnings.warn(f"{images} is left out: it has no masks.", stacklevel=3)
        else:
            splits[split] = _paired(root, images, masks)
    return with_masks(splits, root, task) if splits else None


def mask_folders_in(root: Path) -> list[Path]:
    """Those that lie beside a folder of images. There are none in a folder that cannot be listed."""
    with suppress(OSError):
        return [masks for _, _, masks in _folder_pairs(root) if masks]
    return []


def _folder_pairs(root: Path) -> list[tuple[str, Path, Path | None]]:
    """Each split, with its folders of images and of masks. Splits may lie above those two, or below."""
    images, masks = _child(root, _IMAGE_FOLDERS), _child(root, _MASK_FOLDERS)
    if images and masks:
        parts = [(split_named(part.name), part) for part in subfolders(images)]
        in_parts = sum(1 for split, part in parts if split for _ in images_in(part))
        if in_parts < sum(1 for _ in images_in(images)):
            return [(UNSPLIT, images, masks)]
        pairs = [(split, part, _child(masks, (name_key(part.name),))) for split, part in parts if split]
    else:
        pairs = [
            (split, own_images, _child(folder, _MASK_FOLDERS))
            for folder in subfolders(root)
            if (split := split_named(folder.name)) and (own_images := _child(folder, _IMAGE_FOLDERS))
        ]
    return pairs if any(own_masks for _, _, own_masks in pairs) else []


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    children = {name_key(child.name): child for child in subfolders(folder)}
    return next(
        (children[name] for name in names if name in children and any(images_in(children[name]))), None
    )


def _paired(root: Path, image_folder: Path, mask_folder: Path) -> list[Sample]:
    images: dict[str, Path] = {}
    for image in images_in(image_folder):
        if (first := images.setdefault(_stem(image, image_folder), image)) != image:
            raise BranchifyError(f"{first} and {image} would share a mask. Rename or remove one.")
    masks = defaultdict(list)
    for mask in images_in(mask_folder):
        stem = _stem(mask, mask_folder)
        masks[stem if stem in images else _MASK_ENDING.sub("", stem)].append(mask)

    for stem, image in images.items():
        if stem not in masks:
            expected = mask_folder / image.relative_to(image_folder).with_suffix(".png")
            raise BranchifyError(f"The image {image} has no mask. Add {expected}, or remove the image.")
    for stem, (mask, *others) in masks.items():
        if stem not in images:
            raise BranchifyError(
                f"The mask {mask} has no image in {image_folder}. Add it, or remove the mask."
            )
        if others:
            raise BranchifyError(f"{mask} and {others[0]} are both masks of {images[stem]}. Keep one.")
    return [
        Sample(image.relative_to(root).as_posix(), "", image, mask=Mask(masks[stem][0], {}))
        for stem, image in images.items()
    ]


def _stem(path: Path, folder: Path) -> str:
    return name_key(path.relative_to(folder).with_suffix("").as_posix())
