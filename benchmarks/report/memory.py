"""The memory of a training step."""

from benchmarks import record
from benchmarks.report.pages import measured_on, table
from benchmarks.training_memory import RESULTS


def training_step() -> str:
    lines = [
        [
            f"`{row['model']}`",
            "x".join(map(str, row["input_size"])),
            f"{row['source_bytes'] / 1e9:.2f}",
            *(f"{row[key] / row['source_bytes']:.2f}x" for key in ("bytes", "checkpointed_bytes")),
        ]
        for row in record.read(RESULTS)
    ]
    header = ["Network", "Input", "Source, GB", "Branched", "With checkpointing"]
    return f"{table(header, lines)}\n\nMeasured with {measured_on(RESULTS)}."
