"""Which columns of a CSV file hold the images, the labels, the splits and the groups."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from branchify.data.folders import SPLIT_WORDS, name_key, split_named
from branchify.data.label_files.cell_labels import (
    CLASS_TITLES,
    TAG_TITLES,
    holds_numbers,
    holds_ticks,
    names_in,
    read_ticks,
    typed_key,
)
from branchify.data.label_files.spreadsheet import IMAGE_TITLES, Column, names_an_image, title_key
from branchify.errors import BranchifyError, did_you_mean

# Of a role's patterns, the first that fits a column wins.
_MASK = (r"mask(file)?(name|path)?",)
SPLIT_KEY = "split"
_SPLIT = (SPLIT_KEY, "set|subset|partition")
_VAL_FLAG = ("is(val|valid|validation)",)
_OTHER_FLAG = re.compile(rf"(is|in|for)?({'|'.join(SPLIT_WORDS)}|holdout|heldout)(set|split|image)?")
_GROUP = (r"group(id)?", r"(patient|subject|participant)(id|no|number)?", r"caseid")
_LABEL_TITLES = CLASS_TITLES | TAG_TITLES | {"labels", "classes", "target"}
_BOOKKEEPING = re.compile(r"|#|id|index|row|k?fold|unnamed:\d+|notes?|comments?|remarks?")
_CHOOSE = "Choose with `label_columns`."


@dataclass(frozen=True)
class Roles:
    image: Column
    labels: list[Column]  # or the one column of masks
    are_masks: bool
    split: Column | None
    group: Column | None

    @property
    def split_is_untitled(self) -> bool:
        return self.split is not None and not _titled(_SPLIT, [self.split])


def assign_roles(
    columns: list[Column], asked: Sequence[str], classes: Sequence[str], learned: Sequence[str]
) -> Roles:
    """`asked` are the label columns that the user named. `classes` and `learned` are a trained model's."""
    labels = [_called(title, columns) for title in dict.fromkeys(asked)]
    labels = labels or _named_after(learned, columns) or _named_after(classes, columns)
    others = [column for column in columns if column not in labels]
    mask = _titled(_MASK, [column for column in others if _lists_images(column)])
    image = _image_among([column for column in others if column is not mask], columns)
    others = [column for column in others if column is not image]
    splitting = [column for column in others if _may_split(column, columns)]
    groups = [column for pattern in _GROUP for column in others if re.fullmatch(pattern, column.key)]
    if not labels:
        has_no_role = [c for c in others if c not in splitting + groups and not _BOOKKEEPING.fullmatch(c.key)]
        labels = [mask] if mask else _label_columns(has_no_role, classes, image)
    are_masks = len(labels) == 1 and _lists_images(labels[0])
    return Roles(image, labels, are_masks, _split_among(splitting), _widest(groups))


def find_split(columns: list[Column]) -> Column | None:
    return _split_among([column for column in columns if _may_split(column, columns)])


def _may_split(column: Column, columns: list[Column]) -> bool:
    """By its title or by its cells, since a split that went unnoticed would be trained on."""
    if _titled(_SPLIT, [column]):
        return True
    if _OTHER_FLAG.fullmatch(column.key) and holds_ticks(column):
        is_a_vehicle = column.key == "train" and sum(map(holds_ticks, columns)) > 2
        return not is_a_vehicle
    sides = {split_named(typed_key(cell)) for cell in set(column.cells)}
    return {"train"} < sides and None not in sides


def _split_among(columns: list[Column]) -> Column | None:
    """With train, val or test in each cell. Of several, one called split decides."""
    if not columns:
        return None
    chosen = _titled(_SPLIT, columns) or columns[0]
    if not _OTHER_FLAG.fullmatch(chosen.key):
        return chosen
    marks = read_ticks(chosen)
    # Where it marks most rows, it may as well say that they are sound.
    if len(columns) > 1 or not _titled(_VAL_FLAG, [chosen]) or 2 * sum(marks) > len(marks):
        raise BranchifyError(
            f"{chosen.file}: the column {chosen.title!r} may mark a split. If so, add a column called split, "
            "with train, val or test. If it is a label, name it in `label_columns`. Else rename it."
        )
    return replace(chosen, cells=tuple("val" if is_marked else "train" for is_marked in marks))


def _widest(groups: list[Column]) -> Column | None:
    """The one that keeps the others' groups whole too, as patients do their cases."""

    def keeps_whole(outer: Column, inner: Column) -> bool:
        pairs = {(typed_key(a), b) for a, b in zip(outer.cells, inner.cells, strict=True) if b}
        return len(pairs) == len({b for _, b in pairs})

    for column in groups:
        if all(keeps_whole(column, other) for other in groups):
            return column
    if groups:
        raise BranchifyError(
            f"{groups[0].file}: the columns {' and '.join(column.title for column in groups)} group the "
            "images in different ways. Rename all but the one whose groups must not be split."
        )
    return None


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
    image = _titled(IMAGE_TITLES, with_suffixes or candidates) or next(iter(with_suffixes), None)
    if image is None:
        raise BranchifyError(
            f"{columns[0].file} has no column of file names among "
            f"{', '.join(column.title for column in columns)}. Call it image, in a header."
        )
    return image


def _label_columns(candidates: list[Column], classes: Sequence[str], image: Column) -> list[Column]:
    if not (filled := [column for column in candidates if any(column.cells)]):
        raise BranchifyError(f"{image.file} has no column with labels. Add one, and call it label.")
    if len(filled) == 1 and (len(candidates) == 1 or not holds_ticks(filled[0])):
        return filled
    known = _holding(classes, filled)
    titled = [column for column in known or filled if column.key in _LABEL_TITLES]
    chosen = known if len(known) == 1 else titled
    if len(chosen) == 1:
        if rival := next((column for column in filled if _contradicts(column, chosen[0])), None):
            raise BranchifyError(
                f"{image.file}: the columns {chosen[0].title!r} and {rival.title!r} both hold the classes, "
                f"and they differ. {_CHOOSE}"
            )
        return chosen
    if not known and all(map(holds_ticks, filled)):
        return candidates  # an empty column is a tag that no image has
    if not known and all(holds_numbers(column) or holds_ticks(column) for column in filled):
        return filled
    raise BranchifyError(
        f"{image.file} has several columns that may be the labels: "
        f"{', '.join(column.title for column in known or filled)}. {_CHOOSE}"
    )


def _contradicts(other: Column, labels: Column) -> bool:
    """Whether it gives some image another of the same classes, as a column of corrections does."""
    if (holds_ticks(other) or holds_numbers(other)) and not any(word in other.key for word in _LABEL_TITLES):
        return False  # any count or flag would seem to
    own, classes = names_in(other), names_in(labels)
    pairs = zip(other.cells, labels.cells, strict=True)
    differs = any(cell and typed_key(cell) != typed_key(label) for cell, label in pairs)
    return differs and 2 * len(own & classes) >= len(own)


def _holding(classes: Sequence[str], columns: list[Column]) -> list[Column]:
    """The columns that hold the most of `classes`, and among those the fewest other names."""
    keys = set(map(name_key, classes))
    names = [names_in(column) for column in columns] if keys else []
    fits = [(len(found & keys), -len(found - keys)) for found in names]
    best = max(fits, default=(0, 0))
    return [column for column, fit in zip(columns, fits, strict=False) if fit == best and best[0]]
