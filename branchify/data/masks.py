"""Masks: which class each pixel value stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from branchify.core.task import Task
from branchify.data.folders import name_key
from branchify.data.label_files.spreadsheet import read_text
from branchify.data.labelled import LabelledData
from branchify.data.pixels.decoding import opened
from branchify.data.samples import Mask, Sample
from branchify.errors import BranchifyError

UNLABELLED = 255
NAMES_FILE = "classes.txt"
_SHADES_APART = 16  # values that are meant to be told apart by eye lie at least this far apart


def read_mask(path: Path) -> NDArray[np.uint8]:
    """Each pixel's grey level, or its index in the palette."""
    with opened(path) as file:
        return _values(file, path)


def _values(file: Image.Image, path: Path) -> NDArray[np.uint8]:
    if file.format in ("JPEG", "MPO"):
        raise BranchifyError(f"The mask {path} is a JPEG, which alters values. Export the masks as PNG.")
    upright = ImageOps.exif_transpose(file)
    values = np.asarray(upright.convert("L") if file.mode == "1" else upright)
    if values.ndim == 3:
        colours = values[..., :-1] if file.mode in ("LA", "RGBA") else values
        if (colours != colours[..., :1]).any():
            raise BranchifyError(
                f"The mask {path} is in colour. Save it as an indexed or grey PNG, with one value a class."
            )
        values = colours[..., 0]
    if ((as_bytes := values.astype(np.uint8)) != values).any():
        raise BranchifyError(f"The mask {path} has values other than 0 to 255. Number the classes from 0.")
    return as_bytes


def values_of(classes: Sequence[str]) -> list[int]:
    """Pixel values for a model that records none. Classes without names are called by their values."""
    if all(name.isascii() and name.isdigit() and int(name) <= 255 for name in classes):
        return [int(name) for name in classes]
    return [1] if len(classes) == 1 else list(range(len(classes)))


def are_shades(values: Sequence[int]) -> bool:
    """Whether the values are meant to be told apart by eye, as 0, 128 and 255 are."""
    return all(b - a >= _SHADES_APART for a, b in pairwise(sorted(values)))


def with_masks(splits: dict[str, list[Sample]], folder: Path, task: str | None) -> LabelledData:
    """Checks every sample's mask, and gives them all one legend."""
    if task == "regression":
        raise BranchifyError("Masks hold classes, so the task cannot be regression. Leave the task out.")
    surveys = [_survey(s, s.mask.path) for samples in splits.values() for s in samples if s.mask]
    _check_palettes(surveys)
    legend = _legend(_class_values(surveys), folder / NAMES_FILE)
    classes, values = tuple(legend.values()), tuple(legend)
    if task == "multilabel":
        if len(legend.keys() - {0}) != 1:
            raise BranchifyError(
                f"A model with one output needs masks of 0 and one other value; these have {list(legend)}."
            )
        classes, values = classes[-1:], values[-1:]
    labelled = {
        split: [replace(sample, mask=Mask(sample.mask.path, legend)) for sample in samples if sample.mask]
        for split, samples in splits.items()
    }
    pixel_task = Task("multilabel" if task == "multilabel" else "multiclass", ignore_index=UNLABELLED)
    return LabelledData(classes, labelled, task=pixel_task, labels_are_in_names=False, mask_values=values)


@dataclass(frozen=True)
class _Survey:
    path: Path
    values: frozenset[int]
    colours: dict[int, tuple[int, ...]]  # of those values, if the mask is indexed


def _survey(sample: Sample, path: Path) -> _Survey:
    with opened(path) as file:
        pixels = _values(file, path)
        palette = file.getpalette() if file.mode == "P" else None
    (height, width), image_size = pixels.shape, sample.size()
    if (width, height) != image_size:
        turned = " Images are turned as their EXIF data says." if (height, width) == image_size else ""
        raise BranchifyError(
            f"The mask {path} is {width} x {height} pixels, and its image {sample.image} is "
            f"{image_size[0]} x {image_size[1]}.{turned} Export the mask at the size of the image."
        )
    values = np.flatnonzero(np.bincount(pixels.ravel())).tolist()
    colours = {value: tuple(palette[3 * value : 3 * value + 3]) for value in values} if palette else {}
    return _Survey(path, frozenset(values), colours)


def _check_palettes(surveys: list[_Survey]) -> None:
    """A PNG optimiser numbers the colours of each file anew."""
    first: dict[int, _Survey] = {}
    for survey in surveys:
        for value, colour in survey.colours.items():
            if (other := first.setdefault(value, survey)).colours[value] != colour:
                raise BranchifyError(
                    f"The index {value} has one colour in {other.path} and another in {survey.path}, so it "
                    "may not be one class. Save all the masks with one palette, or in grey."
                )


def _class_values(surveys: list[_Survey]) -> list[int]:
    """255 is a class among shades of grey, such as 0 and 255. Beside 0, 1, 2... it is unlabelled."""
    values = sorted(frozenset().union(*(survey.values for survey in surveys)))
    if values[-1] != UNLABELLED or are_shades(values):
        return values
    nearly_white = set(range(UNLABELLED - _SHADES_APART + 1, UNLABELLED))
    if blurred := next((survey for survey in surveys if survey.values & nearly_white), None):
        raise BranchifyError(
            f"The mask {blurred.path} has shades next to white, as smoothed edges do. "
            "Give each class one value, and resize masks with nearest-neighbour sampling."
        )
    with_white = [survey for survey in surveys if UNLABELLED in survey.values]
    if values == [0, 1, UNLABELLED] and not any(1 in survey.values for survey in with_white):
        with_one = next(survey for survey in surveys if 1 in survey.values)
        raise BranchifyError(
            f"{with_one.path} marks its object with 1, and {with_white[0].path} seems to with 255. "
            "Use one value in all the masks."
        )
    return values[:-1]


def _legend(values: list[int], names_file: Path) -> dict[int, str]:
    if not names_file.is_file():
        return {value: str(value) for value in values}
    names = [line.strip() for line in read_text(names_file).rstrip().splitlines()]
    if "" in names or len(set(map(name_key, names))) < len(names) or len(names) > UNLABELLED:
        raise BranchifyError(f"{names_file} must have a different name on each line, and at most 255 lines.")
    if values[-1] < len(names):
        return dict(enumerate(names))
    if len(values) == len(names):
        return dict(zip(values, names, strict=True))
    raise BranchifyError(
        f"{names_file} names {len(names)} classes, and the masks have the values {values}. "
        "Give a line to each value, starting from 0."
    )
