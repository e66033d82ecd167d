"""docs/predicting-results.md."""

from collections.abc import Callable
from pathlib import Path

from benchmarks import record
from benchmarks.predicting import BATCH, RESULTS, ROUNDS
from benchmarks.report.pages import distinct, measured_on, table


def page(docs: Path) -> str:
    rows = record.read(RESULTS)

    def section(kind: str, write: Callable[[list[record.Row]], str]) -> str:
        own, command = record.matching(rows, {"kind": kind}), f"`python -m benchmarks.predicting {kind}`"
        return f"{write(own)}\n\n{command}; {measured_on(own)}."

    return f"""# The memory and speed of predict

[`predict`](predicting.md) reads a few batches ahead and writes each row as it comes. It holds the file names of one folder at a time.

## Memory

{section("memory", _memory)}

## Speed

{section("speed", _speed)}
"""


def _memory(rows: list[record.Row]) -> str:
    return f"""The peak resident memory of a whole process, with torch, that labels one flat folder of small JPEGs into a CSV file with a narrow ResNet-10.

{table(["Images", "Peak (MiB)"], ([f"{row['images']:,}", f"{row['peak_mib']:.0f}"] for row in rows))}"""


def _speed(rows: list[record.Row]) -> str:
    def line(model: str) -> list[str]:
        own = record.matching(rows, {"model": model})
        photos = "{images:,} of {photo[0]} x {photo[1]}".format(**own[0])
        return [f"{model} at {own[0]['side']} px", photos, *(f"{row['per_second']:,.1f}" for row in own)]

    return f"""Images a second, from JPEG files to a CSV file with the top three classes, in batches of {BATCH} with the same model.
Each is the median of {ROUNDS} alternating rounds, with its start-up. The timm loop is timm's `ImageDataset` and transform in a `DataLoader`.

{table(["Model", "Photos", *distinct(rows, "way")], map(line, distinct(rows, "model")))}"""
