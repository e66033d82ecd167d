"""What the fit keeps, and what it costs."""

from benchmarks import fit, record
from benchmarks.report.pages import SETS, measured_on, table, titled


def _change(row: record.Row, name: str, scale: float, digits: int) -> str:
    mean, error = row[f"{name}_change"]
    return f"{scale * mean:+.{digits}f} ± {1.96 * scale * error:.{digits}f}"


def _start(row: record.Row) -> str:
    if row.get("control"):
        return f"Control: {row['control']}"
    return "No data" if not row["images"] else "Named split" if row["split"] else "Default"


def _line(row: record.Row) -> list[str]:
    is_fit = not row.get("control")
    return [
        _start(row),
        f"`{row['branched_from']}`" if is_fit else "",
        f"{100 * row['branched_share']:.0f}" if is_fit else "",
        _change(row, "accuracy", 100, 1),
        _change(row, "nll", 1, 3),
        f"{100 * row['agreement']:.0f}"
        + (f" ({100 * row['reported_agreement']:.0f})" if is_fit and row["images"] else ""),
        " / ".join(f"{100 * accuracy:.0f}" for accuracy in row["branch_accuracies"]) if is_fit else "",
        f"{row['cpu_seconds']:.0f}" if is_fit else "",
    ]


def kept() -> str:
    rows, groups = [row for row in record.read(fit.RESULTS) if "scored" in row], {}
    for model, task in dict.fromkeys((case.model, case.task) for case in fit.CASES):
        own = record.matching(rows, {"model": model, "task": task})
        own.sort(key=lambda row: row.get("control") or "")
        groups[f"`{model}` on {SETS[task]}: {100 * own[0]['source_accuracy']:.1f}"] = map(_line, own)
    header = ["Start", "Split", "Branched", "Accuracy", "NLL", "Agreement (as reported)", "Each branch"]
    fits = [row for row in rows if not row.get("control")]
    worst = max(abs(row[ratio] - 1) for row in fits for ratio in ("params_ratio", "macs_ratio"))
    return f"""{table(["Source, and its accuracy", *header, "CPU seconds"], titled(groups))}

The fits are within {worst:.2%} of their source's parameters and MACs. Measured with {measured_on(rows)}."""


def cost() -> str:
    rows = record.matching(record.read(fit.RESULTS), {"task": "imagenet", "split": None, "control": None})
    lines = [
        [
            f"`{row['model']}`",
            f"{row['images']:,}",
            f"{row['seconds']:.0f}" if row["threads"] == 2 else "",
            f"{row['added_bytes'] / 1e9:.1f}",
            f"{row['slowdown']:.2f}x" if "slowdown" in row else "",
        ]
        for row in sorted(rows, key=lambda row: (row["model"], row["images"]))
    ]
    return table(
        ["Network", "Images", "Seconds on two cores", "Added memory, GB", "Time of the result"], lines
    )
