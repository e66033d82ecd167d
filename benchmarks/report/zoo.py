"""Parity across the zoo, and the cost of planning."""

from collections import Counter
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from benchmarks import record, zoo
from benchmarks.report.pages import BLUE, ORANGE, measured_on, table

PLANNING = record.RESULTS / "planning.json"
# Words of an error message, and how the page names that cause.
CAUSES = {
    "vision transformer": "a vision transformer",
    "budget cannot be met": "the budget cannot be met",
    "does not run once resized": "a layer hides its width",
}


def gap(row: record.Row) -> float:
    return max(abs(row["params_ratio"] - 1), abs(row["macs_ratio"] - 1))


def paper_gap(row: record.Row) -> float:
    return max(abs(row["paper_params_ratio"] - 1), abs(row["paper_macs_ratio"] - 1))


def span(rows: list[record.Row], key: str, digits: int) -> str:
    low, high = (f"{pick(row[key] for row in rows):.{digits}f}" for pick in (min, max))
    return low if low == high else f"{low}-{high}"


def by_family(rows: list[record.Row]) -> list[tuple[str, list[record.Row]]]:
    return [(name, [r for r in rows if r["family"] == name]) for name in sorted({r["family"] for r in rows})]


def refusals(rows: list[record.Row]) -> str:
    messages = [row["refused"] for row in rows if "refused" in row]
    causes = Counter(next((CAUSES[w] for w in CAUSES if w in message), "other") for message in messages)
    return "; ".join(f"{cause} ({count})" for cause, count in causes.most_common())


def of_kind(kind: str) -> list[record.Row]:
    return record.matching(record.read(zoo.RESULTS), {"kind": kind})


def branched(rows: list[record.Row]) -> list[record.Row]:
    return [row for row in rows if "split" in row]


def within_budget(rows: list[record.Row]) -> str:
    return f"Of {len(rows)}, {sum(gap(row) <= 0.02 for row in branched(rows))} are branched within 2%."


def totals() -> str:
    cnns = of_kind("cnn")
    done = branched(cnns)
    lines = [
        [
            name,
            *(sum(measure(row) <= limit for row in done) for limit in (0.02, 0.01)),
            f"{max(map(measure, done)):.1%}",
        ]
        for name, measure in (("branchify", gap), ("The paper's formula", paper_gap))
    ]
    return f"""{within_budget(cnns)}{f" Refused: {refusals(cnns)}." if refusals(cnns) else ""}
No branch is more than {max(row["share_gap"] for row in done):.1%} from an equal share of either cost.

{table(["Widths", "Both costs within 2%", "Within 1%", "Largest gap"], lines)}"""


def families() -> str:
    columns = (("params_ratio", 3), ("macs_ratio", 3), ("paper_params_ratio", 2), ("paper_macs_ratio", 2))
    lines = [
        [name, len(rows), *(span(rows, *column) for column in columns)]
        for name, rows in by_family(branched(of_kind("cnn")))
    ]
    return table(["Family", "Models", "Parameters", "MACs", "Formula: parameters", "Formula: MACs"], lines)


def targets() -> str:
    rows = of_kind("target")
    lines = [
        [f"`{row['model']}`", "x".join(map(str, zoo.TARGETS[row["model"]].input_size)), f"`{row['split']}`"]
        + [f"{row[key]:.3f}" for key in ("params_ratio", "macs_ratio")]
        + [f"{1 - row[key]:.0%}" for key in ("trunk_params", "trunk_macs")]
        for row in branched(rows)
    ]
    header = ["Network", "Input", "Split", "Parameters", "MACs", "Parameters in branches", "MACs in branches"]
    return f"{within_budget(rows)}\n\n{table(header, lines)}"


def backbones() -> str:
    kinds = ("pyramid", "embedding")
    rows = {row["model"]: row for kind in kinds for row in of_kind(kind)}

    def cells(row: record.Row | None) -> list[str]:
        if row is None or "refused" in row:
            return [f"refused: {refusals([row])}" if row else "not measured", ""]
        return [f"`{row['split']}`", f"{gap(row):.1%}"]

    networks = sorted({(row["family"], row["model"].split(":")[1]) for row in rows.values()})
    lines = [
        [family, f"`{name}`", *(cell for kind in kinds for cell in cells(rows.get(f"timm:{name}:{kind}")))]
        for family, name in networks
    ]
    header = ["Family", "Network", "Pyramid: split", "Largest gap", "Embedding: split", "Largest gap"]
    return f"{within_budget(list(rows.values()))}\n\n{table(header, lines)}"


def detectors_and_hugging_face() -> str:
    rows = of_kind("detector") + of_kind("hugging face")
    lines = [
        [
            f"`{row['model']}`",
            f"`{row['split']}`",
            *(f"{row[key]:.3f}" for key in ("params_ratio", "macs_ratio")),
        ]
        for row in branched(rows)
    ]
    return f"{within_budget(rows)}\n\n{table(['Network', 'Split', 'Parameters', 'MACs'], lines)}"


def left_out() -> str:
    lines = [
        [row["model"].partition(":")[2], row["refused"].partition(" Supported")[0]]
        for row in of_kind("left out")
    ]
    return table(["Kind", "The error"], lines)


def hybrids() -> str:
    rows = of_kind("hybrid")
    lines = [[name, f"{len(branched(own))} of {len(own)}", refusals(own)] for name, own in by_family(rows)]
    return f"{within_budget(rows)}\n\n{table(['Family', 'Branched', 'Refused'], lines)}"


def machine() -> str:
    return f"Measured with {measured_on(zoo.RESULTS)}."


def asked(question: str) -> list[record.Row]:
    return record.matching(record.read(PLANNING), {"question": question})


def beside_pruning() -> str:
    rows = asked("speed")
    both = [row for row in rows if "torch_pruning_seconds" in row]
    ours, theirs = (median(row[key] for row in both) for key in ("seconds", "torch_pruning_seconds"))
    ratios = sorted(row["seconds"] / row["torch_pruning_seconds"] for row in both)
    return f"""Within 30 s, Torch-Pruning gave a network that runs for {len(both)} of {len(rows)}.
On those, the median time is {ours:.2f} s for three branches against {theirs:.2f} s for its one network, or
{ours / theirs:.1f}x. Model by model the ratio runs from {ratios[0]:.1f}x to {ratios[-1]:.1f}x, with a median
of {median(ratios):.1f}x. Measured with {measured_on(PLANNING)}."""


def growth() -> str:
    lines = [
        [row["model"], row["convs"], f"{row['seconds']:.2f}", f"{1000 * row['seconds'] / row['convs']:.1f}"]
        for row in asked("growth")
    ]
    (memory,) = asked("memory")
    return f"""{table(["Model", "Convs", "Seconds", "Milliseconds a conv"], lines)}

`branchify audit {memory["model"]}` peaks at {memory["peak_bytes"] / 1e9:.2f} GB, Python and torch included."""


def draw(folder: Path) -> None:
    rows = branched(of_kind("cnn"))
    figure = Figure(figsize=(9, 4), layout="constrained")
    whole, close = figure.subplots(1, 2)
    for axes in (whole, close):
        axes.add_patch(Rectangle((0.98, 0.98), 0.04, 0.04, fill=False, linestyle="--", label="within 2%"))
        for prefix, label, colour in (
            ("paper_", "the paper's formula", ORANGE),
            ("", "branchify", BLUE),
        ):
            points = ([row[f"{prefix}{cost}_ratio"] for row in rows] for cost in ("params", "macs"))
            axes.scatter(*points, s=9, color=colour, alpha=0.6, linewidths=0, label=label)
        axes.set(xlabel="Parameters, ensemble / source", ylabel="MACs, ensemble / source")
    whole.set_title(f"{len(rows)} CNNs, three branches")
    whole.legend(loc="upper left")
    close.set(title="Near parity", xlim=(0.975, 1.025), ylim=(0.975, 1.025))
    figure.savefig(folder / "zoo.png", dpi=110)
