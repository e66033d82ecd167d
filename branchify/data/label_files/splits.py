"""A CSV file with a row for each image, as labelled splits."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from branchify.core.task import Task
from branchify.data.folders import UNSPLIT, split_named
from branchify.data.label_files.cell_labels import Labels, read_labels, require_values, typed_key
from branchify.data.label_files.column_roles import Roles, assign_roles
from branchify.data.label_files.listed_files import check_unique, find_files
from branchify.data.label_files.spreadsheet import Column, names_an_image, read_columns
from branchify.data.labelled import LabelledData
from branchify.data.masks import with_masks
from branchify.data.samples import Mask, Sample
from branchify.errors import BranchifyError

_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_USUAL_ROWS = 5  # where labels have this many, one with a single row stands out


def open_label_file(
    path: Path, task: str | None, label_columns: Sequence[str], classes: Sequence[str], learned: Sequence[str]
) -> LabelledData:
    if path.suffix.lower() in _WORKBOOKS:
        raise BranchifyError(f'{path} is a workbook. Save its sheet as "CSV UTF-8", and give that file.')
    if names_an_image(path.name):
        raise BranchifyError(f"{path} is one image. Give a folder of labelled images, or a CSV file.")
    roles = _without_unlabelled_test_rows(assign_roles(read_columns(path), label_columns, classes, learned))
    # First, so that a row of totals or units is called no image, and not an image without a label.
    files = find_files(roles.image, "images")
    if roles.are_masks:
        masks = [{"mask": Mask(file, {})} for file in find_files(roles.labels[0], "masks")]
        return with_masks(_splits(roles, files, masks), path.parent, task)
    labels = read_labels(roles.labels, task)
    splits = _splits(roles, files, labels.fields)
    if not classes:
        _warn_of_slips(labels, roles.labels[0])
    titles = tuple(column.title for column in roles.labels)
    return LabelledData(
        labels.classes, splits, task=Task(labels.kind), labels_are_in_names=False, label_columns=titles
    )


def _without_unlabelled_test_rows(roles: Roles) -> Roles:
    """A competition's test rows have no labels."""
    if roles.split is None:
        return roles
    is_test = [split_named(typed_key(cell)) == "test" for cell in roles.split.cells]
    test_labels = [cell for c in roles.labels for cell, test in zip(c.cells, is_test, strict=True) if test]
    if not test_labels or any(test_labels) or all(is_test):
        return roles
    warnings.warn(f"The test rows of {roles.split.file} are left out: they have no labels.", stacklevel=4)
    kept = [index for index, test in enumerate(is_test) if not test]
    labels, group = [column.only(kept) for column in roles.labels], roles.group and roles.group.only(kept)
    return Roles(roles.image.only(kept), labels, roles.are_masks, roles.split.only(kept), group)


def _warn_of_slips(labels: Labels, column: Column) -> None:
    """A mistyped name would become a class of its own."""
    names = [row.get("tags") or [row.get("class_name")] for row in labels.fields]
    counts = Counter(name for row in names for name in row if name)
    lone = [name for name, count in counts.items() if count == 1]
    if lone and median(counts[name] for row in names for name in row if name) >= _USUAL_ROWS:
        row_number = next(number for number, row in zip(column.rows, names, strict=True) if lone[0] in row)
        others = f", as are {len(lone) - 1:,} more labels" if lone[1:] else ""
        warnings.warn(
            f"{column.file}: {lone[0]!r} (row {row_number}) is in one row only{others}. "
            "Correct it if it is mistyped.",
            stacklevel=4,
        )


def _splits(roles: Roles, files: list[Path], labels: Sequence[dict[str, Any]]) -> dict[str, list[Sample]]:
    names = [Path(os.path.relpath(file, roles.image.file.parent)).as_posix() for file in files]
    check_unique(roles.image, files)
    sides = [UNSPLIT] * len(files) if roles.split is None else _sides(roles.split)
    groups = [None] * len(files) if roles.group is None else _groups(roles.group, sides)
    splits = defaultdict(list)
    # In the order of the names, so that sorting the sheet changes nothing.
    for index in sorted(range(len(files)), key=names.__getitem__):
        fields: dict[str, Any] = {"class_name": "", "group": groups[index]} | labels[index]
        splits[sides[index]].append(Sample(names[index], image=files[index], **fields))
    return {side: splits[side] for side in ("train", "val", "test", UNSPLIT) if side in splits}


def _sides(column: Column) -> list[str]:
    sides = []
    for index, cell in enumerate(column.cells):
        if (side := split_named(typed_key(cell))) is None:
            raise column.fault(
                index, f"expected train, val or test, and found {cell!r}. Correct it, or rename the column."
            )
        sides.append(side)
    return sides


def _groups(column: Column, sides: list[str]) -> Sequence[str | None]:
    require_values(column, "Give every image its group.")
    groups = [typed_key(cell) for cell in column.cells]
    first_indices: dict[str, int] = {}
    for index, group in enumerate(groups):
        first = first_indices.setdefault(group, index)
        if sides[first] != sides[index]:
            raise column.fault(
                index,
                f"{column.cells[index]!r} is in {sides[index]} here, and in {sides[first]} in row "
                f"{column.rows[first]}. Keep each group in one split, or rename the column to ignore it.",
            )
    return groups
