"""Find the files that a column of a CSV file names."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from branchify.data.folders import SUFFIXES, name_key, split_named, subfolders
from branchify.data.label_files.spreadsheet import Column
from branchify.errors import BranchifyError

_ROWS_SURVEYED = 64


def find_files(column: Column, usual_folder: str, given: Path | None = None) -> list[Path]:
    """A sheet's files are sought from one folder: the given one, its own, one inside, or the one around."""
    sheets = defaultdict(list)
    for index, row in enumerate(column.rows):
        sheets[row.file].append(index)
    return [file for rows in sheets.values() for file in _of_sheet(column.only(rows), usual_folder, given)]


def _of_sheet(column: Column, usual_folder: str, given: Path | None) -> list[Path]:
    finder = _Finder()
    base = given or _base_folder(column, usual_folder, finder)
    matches = [finder.find(base, cell) for cell in column.cells]
    for index, (cell, found) in enumerate(zip(column.cells, matches, strict=True)):
        if not cell:
            raise column.fault(index, "the cell is empty. Give a file name, or remove the row.")
        if not found:
            others = matches.count([]) - 1
            more = f", nor are the files of {others:,} more rows" if others else ""
            raise column.fault(index, f"{cell!r} is not in {base}{more}. Correct or remove the row.")
        if len(found) > 1:
            raise column.fault(index, f"{cell!r} may be {found[0]} or {found[1]}. Give the whole name.")
    return [found[0] for found in matches]


def check_unique(column: Column, files: list[Path]) -> None:
    first_indices: dict[str, int] = {}
    for index, file in enumerate(files):
        if (first := first_indices.setdefault(os.path.normpath(file), index)) != index:
            earlier = column.rows[first].seen_from(column.rows[index])
            raise column.fault(
                index,
                f"{column.cells[index]!r} is a duplicate of {earlier}. "
                "Keep one row for each image; several tags go in one cell, as in cat;dog.",
            )


class _Finder:
    """Forgives backslashes, letter case and a missing suffix."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, base: Path, cell: str) -> list[Path]:
        wanted = Path(cell.replace("\\", "/"))
        found = [Path(wanted.anchor) if wanted.anchor else base]
        for part in wanted.parts[bool(wanted.anchor) :]:
            found = [folder / name for folder in found for name in self._names(folder, part)]
        return [path for path in found if path.is_file()]

    def _names(self, folder: Path, wanted: str) -> list[str]:
        if wanted == "..":
            return [wanted]
        if folder not in self._listings:
            self._listings[folder] = _listing(folder)
        names = self._listings[folder].get(name_key(wanted), [])
        return [wanted] if wanted in names and Path(wanted).suffix.lower() in SUFFIXES else names


def _listing(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(OSError):
        for path in sorted(folder.iterdir()):
            names[name_key(path.name)].append(path.name)
            if path.suffix.lower() in SUFFIXES:
                names[name_key(path.stem)].append(path.name)
    return names


def _base_folder(column: Column, usual_folder: str, finder: _Finder) -> Path:
    home = Path(os.path.abspath(column.file)).parent  # noqa: PTH100 (a link to the file keeps its own folder)
    surveyed = column.cells[:: max(len(column.cells) // _ROWS_SURVEYED, 1)]

    def files_found(folder: Path) -> int:
        return sum(bool(finder.find(folder, cell)) for cell in surveyed)

    if 2 * files_found(home) > len(surveyed):
        return home
    inner: list[Path] = []
    with suppress(OSError):
        inner = subfolders(home)
    counts = {folder: files_found(folder) for folder in (home, *inner, home.parent)}
    most = max(counts.values())
    if counts[home] == most:
        return home
    # The usual folder wins even with a file missing, since the others may hold masks or thumbnails.
    for name in (name_key(column.file.stem), usual_folder):
        for folder in inner:
            is_its_split = split_named(name) and split_named(name) == split_named(folder.name)
            if (name_key(folder.name) == name or is_its_split) and 2 * counts[folder] > most:
                return folder
    best = [folder for folder, count in counts.items() if count == most]
    if len(best) > 1:
        raise BranchifyError(
            f"The files in the column {column.title!r} of {column.file} are in both {best[0]} and {best[1]}. "
            f"Name the folder with `{usual_folder}`."
        )
    return best[0]
