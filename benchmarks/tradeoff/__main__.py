"""Accuracy against time in ONNX Runtime. Run `networks`, then `export`, then `time` on a quiet machine."""

from pathlib import Path

import typer

from benchmarks import record
from benchmarks.tradeoff import exporting, timing

app = typer.Typer()
ACCURACY, TIMES = record.RESULTS / "tradeoff-accuracy.json", record.RESULTS / "tradeoff-time.json"


@app.command()
def export(work: Path, file: Path = ACCURACY, only: list[str] | None = None) -> None:
    """Fit the exits on validation data, write each contender as ONNX, and score those files."""
    rows = record.read(file) if file.exists() else []
    for label in exporting.labels():
        if not record.find(rows, label) and (not only or label["name"] in only):
            rows.append(record.rounded(label | exporting.export_and_score(work, **label)))
            record.write(file, record.environment("onnxruntime"), rows)


@app.command()
def time(work: Path, accuracy: Path = ACCURACY, file: Path = TIMES, seconds: float = 99) -> None:
    rows = timing.measure(work, record.read(accuracy), seconds)
    record.write(file, record.environment("onnxruntime"), [*map(record.rounded, rows)])


if __name__ == "__main__":
    app()
