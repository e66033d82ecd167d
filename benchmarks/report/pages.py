"""What the tables share."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, stdev

from benchmarks import record

BLUE, ORANGE = "#0072b2", "#e69f00"


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * (lines[0].count("|") - 1) + "|", *lines[1:]])


def measured_on(source: Path | list[record.Row]) -> str:
    """Every commit, machine and library version behind some rows, or behind a file's."""
    rows = record.read(source) if isinstance(source, Path) else source
    values: dict[str, dict[str, None]] = {}
    for row in rows:
        for key, value in row["environment"].items():
            values.setdefault(key, {})[str(value)] = None
    listed = {key: " and ".join(found) for key, found in values.items()}
    return ", ".join(text if key == "hardware" else f"{key} {text}" for key, text in listed.items())


def mean(rows: list[record.Row], key: str) -> float:
    return fmean(row[key] for row in rows)


def score(rows: list[record.Row], key: str) -> str:
    """The mean, with the standard deviation if there are several. Accuracy and ECE are in percent."""
    scale, digits = (1, 3) if key.endswith("nll") else (100, 1)
    values = [scale * row[key] for row in rows]
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def distinct(rows: list[record.Row], key: str) -> list:
    return list(dict.fromkeys(row[key] for row in rows))
