"""What the tables share."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean, stdev

from benchmarks import record

BLUE, ORANGE = "#0072b2", "#e69f00"
SETS = {"clothing": "Clothing", "trashnet": "TrashNet", "imagenet": "ImageNet", "camvid": "CamVid"}
_NAMED = {"hardware": "", "torch": "torch ", "onnxruntime": "ONNX Runtime ", "openvino": "OpenVINO "}


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * (lines[0].count("|") - 1) + "|", *lines[1:]])


def titled(groups: Mapping[str, Iterable[Iterable[object]]]) -> list[list[object]]:
    """The rows of each group, with its title in a first column, once."""
    return [[title * (not at), *row] for title, rows in groups.items() for at, row in enumerate(rows)]


def measured_on(source: Path | list[record.Row]) -> str:
    """The machines and engines behind some rows, or a file's. The file has their commits and versions too."""
    environments = [
        row["environment"] for row in (record.read(source) if isinstance(source, Path) else source)
    ]
    found = {key: dict.fromkeys(each[key] for each in environments if key in each) for key in _NAMED}
    return ", ".join(_NAMED[key] + " and ".join(values) for key, values in found.items() if values)


def mean(rows: list[record.Row], key: str) -> float:
    return fmean(row[key] for row in rows)


def score(rows: list[record.Row], key: str) -> str:
    """The mean, with the standard deviation if there are several. Accuracy and ECE are in percent."""
    scale, digits = (1, 3) if key.endswith("nll") else (100, 1)
    values = [scale * row[key] for row in rows]
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def distinct(rows: list[record.Row], key: str) -> list:
    return list(dict.fromkeys(row[key] for row in rows))
