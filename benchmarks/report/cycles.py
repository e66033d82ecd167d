"""Whether snapshots beat one long cycle."""

from itertools import product

from benchmarks import cycles, record
from benchmarks.paired import difference
from benchmarks.report.pages import distinct, measured_on, score, table


def schedules() -> str:
    rows, lines = record.read(cycles.RESULTS), []
    for protocol, name in product(cycles.PROTOCOLS, distinct(rows, "data")):
        own = record.matching(rows, {"protocol": protocol, "data": name})
        baseline = record.matching(own, {"schedule": "one cycle"})
        lines.append(
            [f"{protocol}, {name}", "one cycle", "", score(baseline, "accuracy"), score(baseline, "nll"), ""]
        )
        for schedule, arm in product(list(cycles.SCHEDULES)[1:], ("stack", "average")):
            runs = record.matching(own, {"schedule": schedule, "arm": arm})
            gain = difference(runs, baseline, "accuracy").text()
            lines.append(["", schedule, arm, score(runs, "accuracy"), score(runs, "nll"), gain])
    header = ["Run", "Schedule", "Combined as", "Accuracy", "NLL", "Over one cycle"]
    return f"{table(header, lines)}\n\nMeasured with {measured_on(rows)}."
