"""Write rows as they come, as CSV or as JSON lines."""

import csv
import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from branchify.workflows.evaluate.exports import as_text

Row = dict[str, Any]
_DIGITS = 7  # all that single precision holds


def as_json(row: Row) -> str:
    return json.dumps(_rounded(row))


def write_json_lines(file: TextIO, rows: Iterable[Row], example: Row) -> None:
    for row in rows:
        file.write(as_json(row) + "\n")


def write_csv(file: TextIO, rows: Iterable[Row], example: Row) -> None:
    """`example` is a row without an error, which shows the columns."""
    titles = [title for title, _ in _cells(example)]
    csv.writer(file, lineterminator="\n").writerow(titles)
    # Quotes tell a spreadsheet which cells are text.
    writer = csv.DictWriter(file, titles, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in rows:
        cells = _cells(_rounded(row))
        writer.writerow({title: as_text(cell) if isinstance(cell, str) else cell for title, cell in cells})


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
            yield field, ";".join(map(as_text, value)) if isinstance(value, tuple) else value


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


WRITERS = {".csv": write_csv, ".jsonl": write_json_lines, ".ndjson": write_json_lines}
