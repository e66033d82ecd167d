"""Read a CSV file as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from branchify.data.folders import SUFFIXES, name_key
from branchify.errors import BranchifyError

# Commas come last, since the cells of a file with another separator are often full of them.
_SEPARATORS = "\t;,|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[\t;,]*(?=[\r\n])', re.IGNORECASE)
_LINES_SURVEYED = 200
IMAGE_TITLES = (r"(image|img|photo|picture)?(file)?s?(name|path|id)?s?(?<!^id)(?<!^name)", "name", "id")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


class Row(NamedTuple):
    file: Path
    number: int  # as a spreadsheet numbers them

    def seen_from(self, other: "Row") -> str:
        return f"row {self.number}" + ("" if self.file == other.file else f" of {self.file}")


@dataclass(frozen=True)
class Column:
    separator: str
    title: str
    cells: tuple[str, ...]
    rows: tuple[Row, ...]

    @property
    def file(self) -> Path:
        return self.rows[0].file

    @property
    def key(self) -> str:
        return title_key(self.title)

    def fault(self, index: int, what: str) -> BranchifyError:
        file, number = self.rows[index]
        return BranchifyError(f"{file}, row {number}, column {self.title!r}: {what}")

    def only(self, indices: Sequence[int]) -> "Column":
        cells, rows = tuple(self.cells[i] for i in indices), tuple(self.rows[i] for i in indices)
        return replace(self, cells=cells, rows=rows)


def title_key(title: str) -> str:
    """The same for "File name", "file_name" and "FileName"."""
    return re.sub(r"[\s_-]+", "", name_key(title))


def is_image_title(title: str) -> bool:
    return bool(title) and any(re.fullmatch(pattern, title_key(title)) for pattern in IMAGE_TITLES)


def names_an_image(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in SUFFIXES


def read_text(path: Path) -> str:
    """UTF-8, or what its byte order mark says."""
    import webencodings  # here, so that only text files need it

    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except OSError as error:
        raise BranchifyError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BranchifyError(f'{path}, line {line}, is not UTF-8 text. Save it as "CSV UTF-8".') from error
    if "\0" in text:
        raise BranchifyError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')
    return text.translate(_INVISIBLE).rstrip("\x1a")


def read_columns(path: Path, needs_labels: bool = True) -> list[Column]:
    """Without blank rows and columns, titles above the header, and spaces around cells.

    A file that needs no labels may have a single column, and no header.
    """
    text = read_text(path)
    declared = _SEPARATOR_LINE.match(text)
    text = text[declared.end() :] if declared else text
    separator = declared[1] if declared else max(_SEPARATORS, key=lambda each: _lines_split_by(each, text))
    header, rows = _header_and_body(_rows(path, text, separator), path, needs_labels)
    for number, cells in rows.items():
        if any(cells[len(header) :]):
            raise BranchifyError(
                f"{path}, row {number}, has {len(cells)} cells, and the header {len(header)}. "
                f"Put quotes around any cell that holds {separator!r}."
            )
        cells.extend([""] * (len(header) - len(cells)))
    places = tuple(Row(path, number) for number in rows)
    columns = [
        Column(separator, title, tuple(cells[index] for cells in rows.values()), places)
        for index, title in enumerate(header)
    ]
    titles = [name_key(column.title) for column in columns if column.title]
    if repeated := next((title for title in titles if titles.count(title) > 1), None):
        raise BranchifyError(f"{path} has two columns called {repeated!r}. Rename or remove one.")
    return [column for column in columns if column.title or any(column.cells)]


def _lines_split_by(separator: str, text: str) -> int:
    lines = re.sub(r'"[^"]*"', "", text).splitlines()[:_LINES_SURVEYED]
    return sum(separator in line.strip(" " if separator == "\t" else None) for line in lines)


def _rows(path: Path, text: str, separator: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows: list[list[str]] = []
    try:
        rows.extend([cell.strip() for cell in row] for row in reader)
    except csv.Error as error:
        raise BranchifyError(f"{path}, row {len(rows) + 1}: {error}. Look for an unclosed quote.") from error
    for number, cells in enumerate(rows, 1):
        # A note may run over several lines, but not over the names of other images.
        later_lines = (line for cell in cells for line in cell.splitlines()[1:])
        if any(names_an_image(part) for line in later_lines for part in line.split(separator)[:-1]):
            raise BranchifyError(f"{path}, row {number}, has a quote that is not closed. Close or remove it.")
    return {number: cells for number, cells in enumerate(rows, 1) if any(cells) and not _is_comment(cells)}


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") and not any(map(names_an_image, cells))


def _header_and_body(
    rows: dict[int, list[str]], path: Path, needs_labels: bool
) -> tuple[list[str], dict[int, list[str]]]:
    if not rows:
        raise BranchifyError(f"{path} is empty. Add a row for each image.")
    filled = {number: sum(map(bool, cells)) for number, cells in rows.items()}
    first_image = next((number for number, cells in rows.items() if any(map(names_an_image, cells))), None)
    above = [number for number in rows if first_image is None or number < first_image]
    if needs_labels or any(filled[number] > 1 for number in above):
        above = [number for number in above if filled[number] > 1]
    elif first_image is None:
        # In a list without suffixes, only its title tells a header from the first name.
        above = [number for number in above if any(map(is_image_title, rows[number]))]
    if not above and not needs_labels:
        return [""] * max(map(len, rows.values())), rows
    if not above:
        raise BranchifyError(
            f"{path} has no header that names two columns. Make its first row one such as: image,label"
        )
    # Titles above the header fill fewer cells than it does.
    most = max(filled[number] for number in above)
    fullest = [number for number in above if filled[number] == most]
    start = above[0] if first_image is None else fullest[-1]
    body = {number: cells for number, cells in rows.items() if number > start and cells != rows[start]}
    if not body:
        raise BranchifyError(f"{path} has a header and no rows. Add a row for each image.")
    return rows[start], body
