"""How well `known` finds the unknown, and what it costs."""

from benchmarks import record
from benchmarks.report.pages import SETS, measured_on, table

RESULT = record.RESULTS / "unknown.json"
_SCORES = {"novelty": "`novelty`", "energy": "Energy", "nearest": "Nearest", "mahalanobis": "Mahalanobis"}


def separation() -> str:
    rows = [
        [
            f"{SETS[row['set']]}, {row['classes']} classes",
            f"{SETS.get(row['novel'], row['novel'].capitalize())} ({row['images']})",
            *(f"{row[key]:.3f}" for key in _SCORES),
            f"{row['novel_turned_away']:.0%} / {row['known_turned_away']:.1%}",
        ]
        for row in record.read(RESULT)
        if row["set"] != "cost"
    ]
    return table(["Known", "Novel (photos)", *_SCORES.values(), "Turned away: novel / known"], rows)


def cost() -> str:
    rows = [
        [
            f"`{row['model']}`, {row['side']} px, {row['classes']:,} classes",
            f"{row['added_bytes'] / 1e6:.1f} MB",
            f"{row['added_ms']:.2f} ms on {row['network_ms']:.1f} ({row['added_ms'] / row['network_ms']:.1%})",
        ]
        for row in record.matching(record.read(RESULT), {"set": "cost"})
    ]
    shown = table(["Network in float32", "Size added", "Time added"], rows)
    return f"{shown}\n\nMeasured with {measured_on(RESULT)}."
