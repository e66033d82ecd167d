"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import math
import re

from branchify.data.label_files.spreadsheet import Column

_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping} ']\d{{3}})+)"
    return re.compile(rf"[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _value(cell: str, mark: str) -> float | None:
    cell = cell.translate(_SPELLINGS)
    if not _PATTERNS[mark].fullmatch(cell):
        return None
    grouping = "," if mark == "." else "."
    return float(re.sub(f"[{grouping} ']", "", cell).replace(mark, "."))


def is_number(cell: str) -> bool:
    return any(_value(cell, mark) is not None for mark in _PATTERNS)


def read_numbers(column: Column) -> list[float]:
    readings = {mark: [_value(cell, mark) for cell in column.cells] for mark in _PATTERNS}
    mark = _decimal_mark(column, readings)
    numbers = []
    for index, (cell, number) in enumerate(zip(column.cells, readings[mark], strict=True)):
        if not cell:
            raise column.fault(index, "the cell is empty. Fill it in, or remove the row.")
        if number is None and is_number(cell):
            raise column.fault(index, f"{cell!r} does not use {mark!r} for decimals, as other rows do.")
        if number is None or not math.isfinite(number) or abs(number) > 1e38:
            raise column.fault(
                index, f"{cell!r} is not a plain number. Write one such as 12.5, with no unit."
            )
        numbers.append(number)
    return numbers


def _decimal_mark(column: Column, readings: dict[str, list[float | None]]) -> str:
    """The one that reads more cells. Only a column of the likes of 1,234 leaves it open."""
    unread = {mark: numbers.count(None) for mark, numbers in readings.items()}
    if unread["."] != unread[","]:
        return min(unread, key=unread.__getitem__)
    usual = "," if column.separator == ";" else "."
    for index, (cell, with_point, with_comma) in enumerate(
        zip(column.cells, *readings.values(), strict=True)
    ):
        if with_point != with_comma and None not in (with_point, with_comma) and usual not in cell:
            raise column.fault(
                index,
                f"{cell!r} may be {with_point:g} or {with_comma:g}. "
                "Save the column without thousands separators, or with another number of decimals.",
            )
    return usual
