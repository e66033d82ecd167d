"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import math
import re
import unicodedata

from branchify.data.label_files.spreadsheet import Column

_SPELLINGS = str.maketrans({"\u2212": "-", "\u2019": "'"})
# 12.0 and 1.2E+01. Not 1.000, which may be a thousand, nor 1E3, which may be a name.
_WHOLE_IN_DISGUISE = re.compile(r"-?\d{1,15}[.,]0{1,2}|-?\d([.,]\d+)?[eE]\+0?\d")


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping} ']\d{{3}})+)"
    return re.compile(rf"[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _value(cell: str, mark: str) -> float | None:
    cell = _in_ascii(cell)
    if not _PATTERNS[mark].fullmatch(cell):
        return None
    grouping = "," if mark == "." else "."
    return float(re.sub(f"[{grouping} ']", "", cell).replace(mark, "."))


def _in_ascii(cell: str) -> str:
    """Wide digits and narrow spaces become plain ones. A power, as in 10², is left to be refused."""
    is_raised = any(unicodedata.category(letter) == "No" for letter in cell)
    return cell if is_raised else unicodedata.normalize("NFKC", cell).translate(_SPELLINGS)


def plain_if_whole(cell: str) -> str:
    """A number that serves as a name, such as a class or a patient, in one spelling."""
    plain = _in_ascii(cell)
    if _WHOLE_IN_DISGUISE.fullmatch(plain) and (value := float(plain.replace(",", "."))).is_integer():
        return str(int(value))
    return plain if plain.isdecimal() else cell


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
