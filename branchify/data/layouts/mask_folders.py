"""Pair the images in one folder with the masks in another."""

import os
import re
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from branchify.data.folders import SPLIT_WORDS, UNSPLIT, by_split, image_folders, images_in, name_key
from branchify.data.options import LabelOptions
from branchify.data.samples import Mask, Sample
from branchify.errors import BranchifyError

Pairs = dict[str, tuple[Path, Path | None]]  # each split's folders of images and of masks

_USUAL_NAMES = {
    "images": ("images", "image", "imgs", "img", "jpegimages"),
    "masks": ("masks", "mask", "segmentationclass", "annotations", "labels"),
}
_MASK_ENDING = re.compile(r"[_. -](mask|seg|segmentation|label|gt)$")
_TRAIN = re.compile("train(ing)?", re.IGNORECASE)


def samples_with_masks(root: Path, options: LabelOptions) -> dict[str, list[Sample]]:
    """Each split's. There are no splits if `root` has no folders of images and masks."""
    pairs = _named_pairs(root, options) if options.images or options.masks else _usual_pairs(root)
    splits = {}
    for split, (images, masks) in pairs.items():
        if masks is not None:
            splits[split] = _paired(root, images, masks)
        elif split == "test":
            warnings.warn(f"{images} is left out: it has no masks.", stacklevel=3)
        else:
            raise BranchifyError(f"{images} has no folder of masks. Add one, named like the others.")
    used = {sample.mask.path for samples in splits.values() for sample in samples if sample.mask}
    for images, masks in pairs.values():
        if masks and (lone := next((mask for mask in images_in(masks) if mask not in used), None)):
            raise BranchifyError(f"The mask {lone} has no image in {images}. Add it, or remove the mask.")
    return splits


def mask_folders_in(root: Path) -> list[Path]:
    """Those that lie beside a folder of images. There are none where the layout cannot be read."""
    with suppress(OSError, BranchifyError):
        return [masks for _, masks in _usual_pairs(root).values() if masks]
    return []


def _usual_pairs(root: Path) -> Pairs:
    """Splits may lie above the two folders, or below."""
    if (images := _usual(root, "images")) and (masks := _usual(root, "masks")):
        return _splits_below(images, masks)
    parents = [folder for folder in image_folders(root) if _usual(folder, "images")]
    pairs = {
        split: (own_images, _usual(folder, "masks"))
        for split, folder in by_split(parents).items()
        if (own_images := _usual(folder, "images"))
    }
    return pairs if any(own_masks for _, own_masks in pairs.values()) else {}


def _usual(parent: Path, role: str) -> Path | None:
    found = [folder for folder in image_folders(parent) if name_key(folder.name) in _USUAL_NAMES[role]]
    if len(found) > 1:
        raise BranchifyError(f"{found[0]} and {found[1]} may both hold the {role}. Name one with `{role}`.")
    return found[0] if found else None


def _named_pairs(root: Path, options: LabelOptions) -> Pairs:
    """Where the names say train, the other splits are sought under the same names with their own word."""
    images, masks = _named(root, "images", options.images), _named(root, "masks", options.masks)
    if images == masks:
        raise BranchifyError(f"`images` and `masks` both name {images}. Keep them in two folders.")
    pairs: Pairs = {"train": (images, masks)}
    for word, split in SPLIT_WORDS.items() if _TRAIN.search(str(options.images)) else ():
        if split != "train" and (other := _renamed(root, str(options.images), word)):
            if split in pairs:
                raise BranchifyError(f"{pairs[split][0]} and {other} are both the {split} split. Rename one.")
            pairs[split] = other, _renamed(root, str(options.masks), word) if options.masks else masks
    return pairs if len(pairs) > 1 else _splits_below(images, masks)


def _named(root: Path, role: str, name: str | os.PathLike[str] | None) -> Path:
    folder = root / name if name else _usual(root, role)
    if folder is None or not folder.is_dir() or not any(images_in(folder)):
        cause = f"{folder} is no folder of pictures" if name else f"{root} has no folder called {role}"
        found = ", ".join(each.name for each in image_folders(root)[:12]) or "none"
        raise BranchifyError(f"{cause}. Give `{role}` as a path from {root}, whose folders are: {found}.")
    return folder


def _renamed(root: Path, name: str, word: str) -> Path | None:
    folders = (root / _TRAIN.sub(spelling, name) for spelling in (word, word.capitalize(), word.upper()))
    return next((folder for folder in folders if folder.is_dir() and any(images_in(folder))), None)


def _splits_below(images: Path, masks: Path) -> Pairs:
    parts, mask_parts = by_split(image_folders(images)), by_split(image_folders(masks))
    outside = (image for image in images_in(images) if set(parts.values()).isdisjoint(image.parents))
    if (stray := next(outside, None)) is None:
        return {split: (part, mask_parts.get(split)) for split, part in parts.items()}
    if len(parts) > 1:
        raise BranchifyError(f"{images} has splits, and {stray} is in none. Move it into one, or away.")
    return {UNSPLIT: (images, masks)}


def _paired(root: Path, image_folder: Path, mask_folder: Path) -> list[Sample]:
    images: dict[str, Path] = {}
    for image in images_in(image_folder):
        if (first := images.setdefault(_stem(image, image_folder), image)) != image:
            raise BranchifyError(f"{first} and {image} would share a mask. Rename or remove one.")
    masks = defaultdict(list)
    for mask in images_in(mask_folder):
        stem = _stem(mask, mask_folder)
        masks[stem if stem in images else _MASK_ENDING.sub("", stem)].append(mask)

    samples = []
    for stem, image in images.items():
        if not masks[stem]:
            expected = mask_folder / image.relative_to(image_folder).with_suffix(".png")
            raise BranchifyError(
                f"The image {image} has no mask. Add {expected}, or remove the image. "
                "If the masks are named otherwise, pair them in a CSV file with the columns image and mask."
            )
        mask, *others = masks[stem]
        if others:
            raise BranchifyError(f"{mask} and {others[0]} are both masks of {image}. Keep one.")
        samples.append(Sample(Path(os.path.relpath(image, root)).as_posix(), "", image, mask=Mask(mask, {})))
    return samples


def _stem(path: Path, folder: Path) -> str:
    return name_key(path.relative_to(folder).with_suffix("").as_posix())
