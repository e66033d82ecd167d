"""Run `export` on any machine, then `time` on a quiet one. Both resume."""

from pathlib import Path
from time import monotonic, strftime
from typing import Annotated

import torch
import typer

from benchmarks import record
from benchmarks.speed import int8_accuracy, networks
from benchmarks.speed.networks import CASES
from benchmarks.speed.questions import ENGINES, QUESTIONS

TIMES, INT8 = record.RESULTS / "speed.json", record.RESULTS / "int8.json"
CONDITIONS = ("hardware", "threads", "torch", *ENGINES)  # one file never mixes these
# The most wanted first, for a run that is cut short.
JOBS = [
    *(("onnxruntime", name) for name in CASES),
    *((question, name) for question in ("optimize", "latency") for name in ("ResNet-18", "MobileNetV3")),
    ("int8", "ResNet-18"),
    *(("openvino", name) for name in CASES),
]

app = typer.Typer()


@app.command()
def export(work: Path, only: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Write each source and its ensemble as ONNX, in the folder WORK."""
    for name in only or CASES:
        networks.export(work, name)
        print(strftime("%X"), "exported", name, flush=True)


@app.command()
def time(work: Path, file: Path = TIMES, minutes: float = float("inf"), threads: int = 2) -> None:
    """After --minutes, nothing more is started."""
    torch.set_num_threads(threads)
    about, deadline = record.environment(*ENGINES) | {"threads": threads}, monotonic() + 60 * minutes
    rows = _earlier_rows(file, about)
    for question, name in JOBS:
        label = {"question": question, "model": name}
        if not record.find(rows, label) and monotonic() < deadline:
            networks.export(work, name)
            measured = [record.rounded(label | row) for row in QUESTIONS[question](work, name)]
            record.write(file, about, rows := rows + measured)
            print(strftime("%X"), question, name, [row["ratio"] for row in measured], flush=True)


@app.command()
def int8(data: Path, file: Path = INT8) -> None:
    """Score quantized networks on DATA/imagenet, which is laid out as for `benchmarks.fit`."""
    rows = [record.rounded(row) for row in int8_accuracy.measure(data)]
    record.write(file, record.environment("onnxruntime"), rows)


def _earlier_rows(file: Path, about: record.Row) -> list[record.Row]:
    if not file.exists():
        return []
    earlier = record.environment_of(file)
    if changed := [f"{key} {earlier[key]}" for key in CONDITIONS if earlier[key] != about[key]]:
        raise typer.BadParameter(f"{file} was measured with {', '.join(changed)}. Delete it, or give --file.")
    return record.read(file)


if __name__ == "__main__":
    app()
