"""Write rows as they come, as CSV or as JSON lines."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TextIO

from branchify._utils.text import visible

Row = dict[str, Any]
SUFFIXES = (".csv", ".jsonl", ".ndjson")
_DIGITS = 7  # all that single precision holds


def json_line(row: Row) -> str:
    return json.dumps(_rounded(row))


def write_rows(file: BinaryIO, suffix: str, rows: Iterable[Row], example: Row) -> None:
    """In the format of one of `SUFFIXES`."""
    text = io.TextIOWrapper(
        file, "utf-8", "backslashreplace", newline=""
    )  # a file name need not be valid text
    try:
        if suffix.lower() == ".csv":
            write_csv(text, rows, example)
        else:
            text.writelines(json_line(row) + "\n" for row in rows)
    finally:
        text.detach()


def write_csv(file: TextIO, rows: Iterable[Row], example: Row) -> None:
    """`example` is a row without an error, which shows the columns."""
    shown = visible if file.isatty() else str
    titles = [title for title, _ in _cells(example)]
    csv.writer(file, lineterminator="\n").writerow(map(shown, titles))
    # Quotes tell a spreadsheet which cells are text.
    writer = csv.DictWriter(file, titles, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in rows:
        cells = _cells(_rounded(row))
        writer.writerow(
            {title: shown(_as_text(cell)) if isinstance(cell, str) else cell for title, cell in cells}
        )


def _cells(row: Row) -> Iterator[tuple[str, Any]]:
    for field, value in row.items():
        if value is None and field != "error":
            continue
        if field == "top":
            for rank, (name, probability) in enumerate(value.items(), 1):
                yield from ((f"top{rank}", name), (f"top{rank}_probability", probability))
        elif isinstance(value, dict):
            if field == "prediction":
                yield field, "; ".join(f"{name}={number}" for name, number in value.items())
            yield from ((f"{field}_{name}", number) for name, number in value.items())
        else:
            yield field, _joined(value) if isinstance(value, tuple) else value


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    starts_a_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if starts_a_formula else cell


def _joined(names: tuple[str, ...]) -> str:
    return ";".join(_as_text(name.replace("\\", "\\\\").replace(";", "\\;")) for name in names)
