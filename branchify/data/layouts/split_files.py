"""An export with a CSV file for each split, as one sheet with a split column."""

import warnings
from dataclasses import replace
from pathlib import Path

from branchify.data.folders import by_split, image_folders, is_visible, split_named
from branchify.data.label_files.column_roles import SPLIT_KEY, find_split
from branchify.data.label_files.spreadsheet import Column, read_columns
from branchify.errors import BranchifyError

_SUFFIXES = (".csv", ".tsv")


def sheets_of_splits(root: Path, are_asked_for: bool) -> dict[str, Path]:
    """train/ANY.csv or train.csv, and the like. Class folders come first, unless columns are asked for."""
    folders = image_folders(root)
    splits = [folder for folder in folders if split_named(folder.name)]
    has_classes = any(len(image_folders(split)) > 1 for split in splits) or (len(splits) < 2 <= len(folders))
    if has_classes and not are_asked_for:
        return {}
    inside = {split: _only_sheet(folder) for split, folder in by_split(filter(_sheets_in, splits)).items()}
    sheets = inside or by_split(_sheets_in(root))
    for folder in splits if sheets else ():
        if (split := split_named(folder.name)) == "test" and split not in sheets:
            warnings.warn(f"{folder} is left out: it has no CSV file of labels.", stacklevel=4)
        elif split not in sheets:
            raise BranchifyError(f"{folder} has no CSV file of labels, as other splits do. Add one.")
    return sheets


def _sheets_in(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.suffix.lower() in _SUFFIXES and is_visible(p.name))


def _only_sheet(folder: Path) -> Path:
    sheet, *others = _sheets_in(folder)
    if others:
        raise BranchifyError(f"{sheet} and {others[0]} may both hold the labels. Keep one there.")
    return sheet


def joined_columns(sheets: dict[str, Path]) -> list[Column]:
    """Titles and their order are those of the training sheet."""
    splits = sorted(sheets, key=lambda split: split != "train")
    parts = [_with_split(read_columns(sheets[split], split != "test"), split) for split in splits]
    rows = tuple(row for part in parts for row in part[SPLIT_KEY].rows)
    joined = []
    for key in dict.fromkeys(key for part in parts for key in part):
        column = next(part[key] for part in parts if key in part)
        cells: list[str] = []
        for split, part in zip(splits, parts, strict=True):
            # A competition's test sheet has no labels.
            if key not in part and split != "test":
                raise BranchifyError(
                    f"{column.file} has the column {column.title!r}, and {sheets[split]} has not. "
                    "Give every split the same columns."
                )
            cells += part[key].cells if key in part else [""] * len(part[SPLIT_KEY].rows)
        joined.append(replace(column, cells=tuple(cells), rows=rows))
    return joined


def _with_split(columns: list[Column], split: str) -> dict[str, Column]:
    """By their keys. A sheet's own split column may set some of its rows apart."""
    own = find_split(columns)
    sides = replace(own or replace(columns[0], cells=(split,) * len(columns[0].rows)), title=SPLIT_KEY)
    if split != "train" and {split_named(cell) for cell in sides.cells} != {split}:
        raise BranchifyError(f"{sides.file} is the {split} split, and its rows name others. Correct them.")
    return {column.key: column for column in [*columns, sides]}
