"""The tables of docs/deploying.md."""

from benchmarks import record
from benchmarks.report.pages import distinct, measured_on, table

RESULT = record.RESULTS / "deploy.json"
NOT_MEASURED = "Not measured yet."
SETS = {"clothing": "Clothing", "trashnet": "TrashNet", "imagenet": "ImageNet"}


def _rows() -> list[record.Row]:
    return sorted(
        record.read(RESULT) if RESULT.exists() else [],
        key=lambda row: (list(SETS).index(row["set"]), row.get("budget") or 0),
    )


def _line(row: record.Row) -> str:
    return f"deploy --budget {row['budget']}" if row.get("budget") else "deploy"


def headline() -> str:
    lines = []
    for name in distinct(_rows(), "set"):
        runs = record.matching(_rows(), {"set": name})
        arms = {arm[0].upper() + arm[1:]: own for arm, own in runs[0]["arms"].items() if arm != "deploy"}
        arms |= {f"**`{_line(run)}`**: {run['chosen']}": run["arms"]["deploy"] for run in runs}
        best = arms.get("Deep ensemble") or arms["One model"]
        for position, (title, arm) in enumerate(arms.items()):
            low, high = (f"{100 * end:+.1f}" for end in arm["against_the_best"])
            gap = f"{100 * (arm['accuracy'] - best['accuracy']):+.1f} ({low} to {high})"
            figures = f"{100 * arm['accuracy']:.1f}", "" if arm is best else gap, f"{arm['time']:.2f}x"
            lines.append(["" if position else SETS[name], title, *figures, f"{arm['bytes'] / 1e6:.0f}"])
    return (
        table(["Data", "Served", "Accuracy", "Difference (95% interval)", "Time", "MB"], lines)
        if lines
        else NOT_MEASURED
    )


def command() -> str:
    rows = [
        [
            f"{SETS[row['set']]}, `{_line(row)}`",
            f"{row['images']['choosing']} / {row['images']['calibrating']} / {row['images']['reporting']}",
            row["candidates"],
            f"{row['cpu_seconds']:.0f} s",
            f"{row['seconds']:.0f} s"
            if row["seconds"] < 1.2 * row["cpu_seconds"]
            else "the machine was busy",
            f"{row['accepted']:.0%}",
            "-" if row["risk"] is None else f"{row['risk']:.1%}",
        ]
        for row in _rows()
    ]
    header = [
        "Data",
        "Choose / calibrate / report",
        "Candidates",
        "CPU time",
        "Wall time",
        "Accepted",
        "Of those, wrong",
    ]
    return f"{table(header, rows)}\n\nMeasured on {measured_on(RESULT)}." if rows else NOT_MEASURED
