"""`deploy` beside what a user would serve without it."""

from benchmarks import record
from benchmarks.report.pages import SETS, distinct, measured_on, table, titled

RESULT = record.RESULTS / "deploy.json"


def _rows() -> list[record.Row]:
    return sorted(record.read(RESULT), key=lambda row: (list(SETS).index(row["set"]), row.get("budget") or 0))


def _line(row: record.Row) -> str:
    return f"deploy --budget {row['budget']}" if row.get("budget") else "deploy"


def headline() -> str:
    groups: dict[str, list[list[str]]] = {}
    for name in distinct(_rows(), "set"):
        runs = record.matching(_rows(), {"set": name})
        arms = {arm[0].upper() + arm[1:]: own for arm, own in runs[0]["arms"].items() if arm != "deploy"}
        arms |= {f"**`{_line(run)}`**: {run['chosen']}": run["arms"]["deploy"] for run in runs}
        best = arms.get("Deep ensemble") or arms["One model"]
        for title, arm in arms.items():
            low, high = (f"{100 * end:+.1f}" for end in arm["against_the_best"])
            gap = f"{100 * (arm['accuracy'] - best['accuracy']):+.1f} ({low} to {high})"
            figures = f"{100 * arm['accuracy']:.1f}", "" if arm is best else gap, f"{arm['time']:.2f}x"
            groups.setdefault(SETS[name], []).append([title, *figures, f"{arm['bytes'] / 1e6:.0f}"])
    return table(["Data", "Served", "Accuracy", "Difference", "Time", "MB"], titled(groups))


def command() -> str:
    rows = [
        [
            f"{SETS[row['set']]}, `{_line(row)}`",
            " / ".join(str(row["images"][job]) for job in ("choosing", "calibrating", "reporting")),
            f"{row['cpu_seconds']:.0f}",
            f"{row['accepted']:.0%}",
            "-" if row["risk"] is None else f"{row['risk']:.1%}",
        ]
        for row in _rows()
    ]
    header = ["Run", "Choose / calibrate / report", "CPU seconds", "Accepted", "Of those, wrong"]
    return f"{table(header, rows)}\n\nMeasured with {measured_on(RESULT)}."
