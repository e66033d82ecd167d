"""The tables of docs/fit.md."""

from dataclasses import asdict

from benchmarks import fit, record
from benchmarks.report.pages import measured_on, table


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
    rows = [row for row in record.read(fit.RESULTS) if "scored" in row]
    lines = []
    for model, task in dict.fromkeys((row["model"], row["task"]) for row in rows):
        own = sorted(
            record.matching(rows, {"model": model, "task": task}), key=lambda row: bool(row.get("control"))
        )
        source = f"`{model}` on {task}: {100 * own[0]['source_accuracy']:.1f}"
        lines += [[source * (index == 0), *_line(row)] for index, row in enumerate(own)]
    header = [
        "Source, and its accuracy",
        "Start",
        "Split",
        "Branched",
        "Accuracy",
        "NLL",
        "Agreement (as reported)",
    ]
    fits = [row for row in rows if not row.get("control")]
    worst = max(abs(row[ratio] - 1) for row in fits for ratio in ("params_ratio", "macs_ratio"))
    missing = [case for case in fit.CASES if not record.find(rows, asdict(case))]
    sources = dict.fromkeys(f"`{case.model}` on {case.task}" for case in missing)
    unmeasured = (
        f"\n{len(missing)} of its {len(fit.CASES)} rows have not been run yet, of {', '.join(sources)}."
        * bool(missing)
    )
    return f"""{table([*header, "Each branch", "CPU seconds"], lines)}

All have groups (1, 2, 3), and are within {worst:.2%} of the source's parameters and MACs. Accuracy and NLL are changes from the
source, each with its paired 95% interval over the images, from one seed. Accuracy, agreement and the share of the
parameters that is branched are in percent.

- ImageNet: fitted on 1,000 training images, and scored on 1,300 validation images, which are easier than the whole set.
- Clothing and TrashNet: a logistic regression on the network's features at {fit.PROBE_SIDE} px, fitted on the 1,000 photos that it learned from, and scored on 713 and 1,527 others.
- Torch-Pruning narrows the last stage, by magnitude, to the MACs of the default's trunk and one branch. Neither control is trained again.

Measured by `python -m benchmarks.fit DATA WORK` with {measured_on(rows)}.{unmeasured}"""


def cost() -> str:
    rows = [row for row in record.read(fit.RESULTS) if row["task"] == "imagenet" and not row.get("control")]
    lines = [
        [
            f"`{row['model']}`" + (f" from `{row['split']}`" if row["split"] else ""),
            f"{row['images']:,}",
            row["threads"],
            f"{row['seconds']:.0f}",
            f"{row['cpu_seconds']:.0f}",
            f"{row['added_bytes'] / 1e9:.1f}",
            f"{row['slowdown']:.2f}x" if "slowdown" in row else "",
        ]
        for row in sorted(rows, key=lambda row: (row["model"], row["split"] or "", row["images"]))
    ]
    header = [
        "Network",
        "Images",
        "Threads",
        "Seconds",
        "CPU seconds",
        "Added to peak memory, GB",
        "Time of the result",
    ]
    return f"""{table(header, lines)}

The times include reading the images and the search. Other work shared the cores, so go by the CPU seconds. The last
column is the ensemble's time over its source's in ONNX Runtime, taken in turns, at the worse of batch 1 and a larger batch."""
