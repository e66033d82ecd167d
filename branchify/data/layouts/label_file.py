"""A CSV file with a row for each image, as labelled splits."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from branchify.core.info import ModelInfo
from branchify.core.task import Task
from branchify.data.folders import UNSPLIT, split_named
from branchify.data.label_files.cell_labels import Labels, read_labels, require_values, typed_key
from branchify.data.label_files.column_roles import Roles, assign_roles
from branchify.data.label_files.listed_files import check_unique, find_files
from branchify.data.label_files.spreadsheet import Column, names_an_image, read_columns
from branchify.data.labelled import LabelledData
from branchify.data.layouts.split_files import joined_columns
from branchify.data.masks import with_masks
from branchify.data.options import LabelOptions
from branchify.data.samples import Mask, Sample
from branchify.errors import BranchifyError, did_you_mean

_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_USUAL_ROWS = 5  # where labels have this many, one with a single row stands out
_MOST_COMPARED = 100


def open_label_file(path: Path, options: LabelOptions, model: ModelInfo) -> LabelledData:
    if path.suffix.lower() in _WORKBOOKS:
        raise BranchifyError(f'{path} is a workbook. Save its sheet as "CSV UTF-8", and give that file.')
    if names_an_image(path.name):
        raise BranchifyError(f"{path} is one image. Give a folder of labelled images, or a CSV file.")
    return _labelled(read_columns(path), path.parent, options, model)


def open_label_files(
    root: Path, sheets: dict[str, Path], options: LabelOptions, model: ModelInfo
) -> LabelledData:
    return _labelled(joined_columns(sheets), root, options, model)


def _labelled(columns: list[Column], root: Path, options: LabelOptions, model: ModelInfo) -> LabelledData:
    asked = options.label_columns or ()
    roles = assign_roles(columns, asked, model.class_names or (), model.label_columns or ())
    roles = _without_unlabelled_test_rows(roles)
    # First, so that a row of totals or units is called no image, and not an image without a label.
    files = find_files(roles.image, "images", root / options.images if options.images else None)
    if roles.are_masks:
        masks = find_files(roles.labels[0], "masks", root / options.masks if options.masks else None)
        splits = _splits(roles, root, files, [{"mask": Mask(file, {})} for file in masks])
        dataset = with_masks(splits, root, options, model)
    else:
        labels = read_labels(roles.labels, options.task)
        splits = _splits(roles, root, files, labels.fields)
        if not model.class_names and not options.task and len(roles.labels) == 1:
            _check_for_slips(labels, roles.labels[0])
        titles = tuple(column.title for column in roles.labels)
        dataset = LabelledData(
            labels.classes, splits, task=Task(labels.kind), labels_are_in_names=False, label_columns=titles
        )
    return replace(dataset, split_is_untitled=roles.split_is_untitled)


def _without_unlabelled_test_rows(roles: Roles) -> Roles:
    """A competition's test rows have no labels."""
    if roles.split is None:
        return roles
    is_test = [split_named(typed_key(cell)) == "test" for cell in roles.split.cells]
    test_labels = [cell for c in roles.labels for cell, test in zip(c.cells, is_test, strict=True) if test]
    if not test_labels or any(test_labels) or all(is_test):
        return roles
    warnings.warn(
        f"The test rows of {roles.split.rows[is_test.index(True)].file} are left out: they have no labels.",
        stacklevel=4,
    )
    kept = [index for index, test in enumerate(is_test) if not test]
    labels, group = [column.only(kept) for column in roles.labels], roles.group and roles.group.only(kept)
    return Roles(roles.image.only(kept), labels, roles.are_masks, roles.split.only(kept), group)


def _check_for_slips(labels: Labels, column: Column) -> None:
    """A mistyped name would become a class of its own."""
    names = [row.get("tags") or [row.get("class_name")] for row in labels.fields]
    counts = Counter(name for row in names for name in row if name)
    if not counts or median(counts[name] for row in names for name in row if name) < _USUAL_ROWS:
        return
    lone = [(index, name) for index, row in enumerate(names) for name in row if name and counts[name] == 1]
    common = [name for name, count in counts.items() if count >= _USUAL_ROWS and not name.isdigit()]
    for index, name in lone[:_MOST_COMPARED]:
        if (hint := did_you_mean(name, common)) or any(usual in name for usual in common):
            advice = f"Correct it, or give task={labels.kind!r} to learn the labels as they are."
            raise column.fault(index, f"no other row has {name!r}.{hint} {advice}")
    if lone:
        (index, name), more = lone[0], f", as are {len(lone) - 1:,} more labels" if lone[1:] else ""
        warnings.warn(str(column.fault(index, f"{name!r} is in one row only{more}.")), stacklevel=4)


def _splits(
    roles: Roles, root: Path, files: list[Path], labels: Sequence[dict[str, Any]]
) -> dict[str, list[Sample]]:
    names = [Path(os.path.relpath(file, root)).as_posix() for file in files]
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
                f"{column.cells[index]!r} is in {sides[index]} here, and in {sides[first]} in "
                f"{column.rows[first].seen_from(column.rows[index])}. "
                "Keep each group in one split, or rename the column to ignore it.",
            )
    return groups
