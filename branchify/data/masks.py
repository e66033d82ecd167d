"""Read masks, and check that their values are classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps

from branchify.core.info import ModelInfo
from branchify.core.task import Task
from branchify.data.labelled import LabelledData
from branchify.data.legend import learned_legend, read_legend
from branchify.data.options import LabelOptions
from branchify.data.pixels.decoding import opened
from branchify.data.samples import Mask, Sample
from branchify.errors import BranchifyError

UNLABELLED = 255
NAMES_FILE = "classes.txt"
_SHADES_APART = 16  # values that are meant to be told apart by eye lie at least this far apart
_SEARCHED_FOR_BLENDS = 32  # masks
_ONE_VALUE_A_CLASS = "Give each class one value, and resize masks with nearest-neighbour sampling."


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


def with_masks(
    splits: dict[str, list[Sample]], folder: Path, options: LabelOptions, model: ModelInfo
) -> LabelledData:
    """Checks every sample's mask, and gives them all one legend."""
    if options.task == "regression":
        raise BranchifyError("Masks hold classes, so the task cannot be regression. Leave the task out.")
    surveys = {s.name: _survey(s, s.mask.path) for samples in splits.values() for s in samples if s.mask}
    ignored = model.ignored_value if options.ignore_index is None else options.ignore_index
    legend = _legend(list(surveys.values()), folder / NAMES_FILE, ignored, model)
    classes, values = tuple(legend.values()), tuple(legend)
    if options.task == "multilabel":
        if len(legend.keys() - {0}) != 1:
            raise BranchifyError(
                f"A model with one output needs masks of 0 and one other value; these have {list(legend)}."
            )
        classes, values = classes[-1:], values[-1:]
    masks = {name: Mask(survey.path, legend, survey.values) for name, survey in surveys.items()}
    return LabelledData(
        classes,
        {split: [replace(s, mask=masks[s.name]) for s in samples] for split, samples in splits.items()},
        task=Task("multilabel" if options.task == "multilabel" else "multiclass", ignore_index=UNLABELLED),
        labels_are_in_names=False,
        mask_values=values,
        ignored_value=ignored,
    )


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


def _legend(
    surveys: list[_Survey], names_file: Path, ignored: int | None, model: ModelInfo
) -> dict[int, str]:
    _check_palettes(surveys)
    values = sorted(frozenset().union(*(survey.values for survey in surveys)) - {ignored})
    learned = model.mask_values if model.class_names else None
    # 255 is a class among shades of grey, such as 0 and 255. Beside 0, 1, 2... it is unlabelled.
    if UNLABELLED in values and not are_shades(values) and UNLABELLED not in (learned or ()):
        _check_white_is_unlabelled(surveys, values)
        values.remove(UNLABELLED)
    if not values:
        raise BranchifyError(
            f"Every pixel of the masks is {ignored}, and so unlabelled. Check `ignore_index`."
        )
    if learned:
        return learned_legend(values, names_file, ignored, model)
    if values[-1] >= _SHADES_APART and len(values) > 2 and not names_file.is_file():
        _check_for_blends([survey for survey in surveys if not survey.colours], values)
    return read_legend(values, names_file, ignored)


def _check_white_is_unlabelled(surveys: list[_Survey], values: list[int]) -> None:
    nearly_white = {value for value in values if UNLABELLED - _SHADES_APART < value < UNLABELLED}
    if blurred := next((survey for survey in surveys if survey.values & nearly_white), None):
        raise BranchifyError(
            f"The mask {blurred.path} has shades next to white, as smoothed edges do. {_ONE_VALUE_A_CLASS}"
        )
    with_white = [survey for survey in surveys if UNLABELLED in survey.values]
    if values == [0, 1, UNLABELLED] and not any(1 in survey.values for survey in with_white):
        with_one = next(survey for survey in surveys if 1 in survey.values)
        raise BranchifyError(
            f"{with_one.path} marks its object with 1, and {with_white[0].path} seems to with 255. "
            "Use one value in all the masks, or give ignore_index=255 if that marks unlabelled pixels."
        )


def _check_for_blends(surveys: list[_Survey], values: list[int]) -> None:
    """Averaging leaves rare shades that lie only on edges, between a darker pixel and a lighter one."""
    richest = sorted(surveys, key=lambda survey: -len(survey.values))[:_SEARCHED_FOR_BLENDS]
    in_all, on_edges = np.zeros((2, 256), np.int64)
    for survey in richest:
        pixels = read_mask(survey.path)
        filters = ImageFilter.MinFilter(3), ImageFilter.MaxFilter(3)
        darkest, lightest = (np.asarray(Image.fromarray(pixels).filter(each)) for each in filters)
        in_all += np.bincount(pixels.ravel(), minlength=256)
        on_edges += np.bincount(pixels[(darkest < pixels) & (pixels < lightest)], minlength=256)
    blends = [v for v in values if on_edges[v] > 0.9 * in_all[v] and in_all[v] < np.sort(in_all)[-2]]
    if 3 * len(blends) >= len(values):
        raise BranchifyError(
            f"Masks such as {richest[0].path} have shades such as {blends[0]} only along their edges, as "
            f"smoothed ones do. {_ONE_VALUE_A_CLASS} If they are classes, name them all in {NAMES_FILE}."
        )
