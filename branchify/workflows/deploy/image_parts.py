"""Which images choose the model, which calibrate it, and which report on it. None has two of these jobs."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from branchify.core.info import ModelInfo
from branchify.data.folders import UNSPLIT, images_in, split_named
from branchify.data.labelled import LabelledData
from branchify.data.samples import Sample
from branchify.errors import BranchifyError
from branchify.workflows.held_out import images_to_fit_on, independent, unseen_by
from branchify.workflows.stack.labelled_images import apart_from

FEWEST = 20  # to choose, and to report
_MOST_TO_CHOOSE = 1000  # every candidate runs on each
_FOR_KNOWN = 45  # beside those that the risk needs
_NO_CLASS = "unlabelled"


@dataclass(frozen=True)
class ImageParts:
    choosing: list[Sample]
    calibrating: list[Sample]
    reporting: list[Sample]
    left_out: int  # seen by a model, or a copy of another, or in a group with another

    def counts(self) -> dict[str, int]:
        return {name: part if isinstance(part, int) else len(part) for name, part in vars(self).items()}


def unlabelled_images(data: str | os.PathLike[str], is_stated: bool) -> LabelledData | None:
    """Unless the user says so, only a folder with no subfolder or table that could hold labels."""
    folder = Path(data).expanduser()
    if is_stated and not folder.is_dir():
        raise BranchifyError(f"{data} is no folder. With unlabelled=True, give a folder of images.")
    files = list(images_in(folder)) if folder.is_dir() else []
    is_flat = all(file.parent == folder for file in files) and not any(folder.glob("*.[cCtT][sS][vV]"))
    if is_stated and not files:
        raise BranchifyError(f"There are no images in {data}. Give a folder that holds some.")
    if not files or not (is_stated or is_flat):
        return None
    samples = [Sample(file.relative_to(folder).as_posix(), _NO_CLASS, file) for file in files]
    return LabelledData((_NO_CLASS,), {UNSPLIT: samples})


def divide(
    dataset: LabelledData,
    data: str | os.PathLike[str],
    models: Sequence[tuple[str, ModelInfo]],
    split: str | None,
    to_calibrate: int | None,
) -> ImageParts:
    """A test split reports. `to_calibrate` is the fewest that the promises need, or None for no promise."""
    held_out = [images_to_fit_on(dataset, data, info, title, split) for title, info in models]
    new_to_all = set.intersection(*({sample.name for sample in each.samples} for each in held_out))
    pool = independent([sample for sample in held_out[0].samples if sample.name in new_to_all])
    random.Random(0).shuffle(pool)
    left_out = len(held_out[0].samples) + held_out[0].left_out - len(pool)

    tests: list[Sample] = []
    if "test" in dataset.splits and split_named(held_out[0].split) != "test":
        tests = independent(apart_from(pool, unseen_by([info for _, info in models], dataset, "test")))
        left_out += len(dataset.splits["test"]) - len(tests)
    others = FEWEST if len(tests) >= FEWEST else 2 * FEWEST
    if len(pool) < others + (to_calibrate or 0):
        raise _too_few(data, len(pool), left_out, to_calibrate, others)

    calibrating = 0
    if to_calibrate is not None:
        usual = round(len(pool) * (0.5 if others == FEWEST else 0.4))
        calibrating = min(max(usual, to_calibrate + _FOR_KNOWN), len(pool) - others)
    rest = len(pool) - calibrating
    reporting = 0 if others == FEWEST else max(rest // 3, FEWEST)
    choosing = min(rest - reporting, _MOST_TO_CHOOSE)
    end = choosing if to_calibrate is None else len(pool) - reporting
    return ImageParts(pool[:choosing], pool[choosing:end], pool[end:] + tests, left_out)


def _too_few(
    data: object, count: int, left_out: int, to_calibrate: int | None, others: int
) -> BranchifyError:
    jobs = [f"{FEWEST} to choose", *[f"{FEWEST} to report"] * (others > FEWEST)]
    jobs += [f"{to_calibrate:,} to calibrate"] if to_calibrate else []
    besides = f" ({left_out:,} more were seen by a model, or are copies or share a group)" * bool(left_out)
    return BranchifyError(
        f"{data} has {count:,} images that are new to every model{besides}, and deploy needs at least "
        f"{others + (to_calibrate or 0):,}: {', '.join(jobs)}. Add images. Several hundred choose far better."
    )
