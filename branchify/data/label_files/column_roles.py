"""Which columns of a CSV file hold the images, the labels, the splits and the groups."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from branchify.data.folders import name_key
from branchify.data.label_files.cell_labels import (
    CLASS_TITLES,
    TAG_TITLES,
    holds_numbers,
    holds_ticks,
    names_in,
)
from branchify.data.label_files.spreadsheet import Column, names_an_image, title_key
from branchify.errors import BranchifyError, did_you_mean

# Of a role's patterns, the first that fits a column wins.
_IMAGE = (r"(image|img|photo|picture)?(file)?(name|path|id)?(?<!^id)(?<!^name)", "name", "id")
_MASK = (r"mask(file)?(name|path)?",)
_SPLIT = ("split", "set|subset|partition")
_GROUP = (r"group(id)?", r"(patient|subject|participant)(id|no|number)?", r"caseid")
_LABEL_TITLES = CLASS_TITLES | TAG_TITLES | {"labels", "classes", "target"}
_BOOKKEEPING = re.compile(r"|#|id|index|row|k?fold|unnamed:\d+|notes?|comments?|remarks?")
_CHOOSE = "Choose with --label-column (label_columns= in Python)."


@dataclass(frozen=True)
class Roles:
    image: Column
    labels: list[Column]  # or the one column of masks
    are_masks: bool
    split: Column | None
    group: Column | None


def assign_roles(
    columns: list[Column], asked: Sequence[str], classes: Sequence[str], learned: Sequence[str]
) -> Roles:
    """`asked` are the label columns that the user named. `classes` and `learned` are a trained model's."""
    labels = [_called(title, columns) for title in dict.fromkeys(asked)]
    labels = labels or _named_after(learned, columns) or _named_after(classes, columns)
    others = [column for column in columns if column not in labels]
    mask = _titled(_MASK, [column for column in others if _lists_images(column)])
    image = _image_among([column for column in others if column is not mask], columns)
    split, group = _titled(_SPLIT, others), _titled(_GROUP, others)
    if not labels:
        has_no_role = [
            column
            for column in others
            if column not in (image, split, group)
            and not any(re.fullmatch(pattern, column.key) for pattern in (_BOOKKEEPING, *_GROUP))
        ]
        labels = [mask] if mask else _label_columns(has_no_role, classes, image)
    return Roles(image, labels, len(labels) == 1 and _lists_images(labels[0]), split, group)


def image_column(columns: list[Column]) -> Column:
    """For a file that need have no labels."""
    mask = _titled(_MASK, columns)
    candidates = [column for column in columns if column is not mask]
    return columns[0] if len(columns) == 1 else _image_among(candidates, columns)


def _lists_images(column: Column) -> bool:
    return 2 * sum(map(names_an_image, column.cells)) > sum(map(bool, column.cells))


def _titled(patterns: Sequence[str], columns: list[Column]) -> Column | None:
    fitting = (c for pattern in patterns for c in columns if c.key and re.fullmatch(pattern, c.key))
    return next(fitting, None)


def _called(title: str, columns: list[Column]) -> Column:
    exact = [column for column in columns if column.title == title]
    for column in exact or columns:
        if column.key == title_key(title):
            return column
    titles = [column.title for column in columns]
    raise BranchifyError(
        f"{columns[0].file} has no column {title!r}, only {', '.join(titles)}.{did_you_mean(title, titles)}"
    )


def _named_after(names: Sequence[str], columns: list[Column]) -> list[Column]:
    """A column for each name, or none at all."""
    by_title = {name_key(column.title): column for column in columns}
    named = [by_title[key] for key in map(name_key, names) if key in by_title]
    return named if len(named) == len(names) else []


def _image_among(candidates: list[Column], columns: list[Column]) -> Column:
    with_suffixes = [column for column in candidates if _lists_images(column)]
    image = _titled(_IMAGE, with_suffixes or candidates) or next(iter(with_suffixes), None)
    if image is None:
        raise BranchifyError(
            f"{columns[0].file} has no column of file names among "
            f"{', '.join(column.title for column in columns)}. Call that column image."
        )
    return image


def _label_columns(candidates: list[Column], classes: Sequence[str], image: Column) -> list[Column]:
    if not (filled := [column for column in candidates if any(column.cells)]):
        raise BranchifyError(f"{image.file} has no column with labels. Add one, and call it label.")
    if len(filled) == 1 and (len(candidates) == 1 or not holds_ticks(filled[0])):
        return filled
    known = _holding(classes, filled)
    titled = [column for column in known or filled if column.key in _LABEL_TITLES]
    if len(known) == 1:
        return known
    if len(titled) == 1:
        if rivals := [column.title for column in known if column is not titled[0]]:
            warnings.warn(
                f"{image.file}: the labels are taken from the column {titled[0].title!r}, though "
                f"{rivals[0]!r} holds the model's classes too. {_CHOOSE}",
                stacklevel=2,
            )
        return titled
    if not known and all(map(holds_ticks, filled)):
        return candidates  # an empty column is a tag that no image has
    if not known and all(holds_numbers(column) or holds_ticks(column) for column in filled):
        return filled
    raise BranchifyError(
        f"{image.file} has several columns that may be the labels: "
        f"{', '.join(column.title for column in known or filled)}. {_CHOOSE}"
    )


def _holding(classes: Sequence[str], columns: list[Column]) -> list[Column]:
    """The columns that hold the most of `classes`, and among those the fewest other names."""
    keys = set(map(name_key, classes))
    names = [names_in(column) for column in columns] if keys else []
    fits = [(len(found & keys), -len(found - keys)) for found in names]
    best = max(fits, default=(0, 0))
    return [column for column, fit in zip(columns, fits, strict=False) if fit == best and best[0]]
