"""Parity across the zoo, and the cost of planning."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from benchmarks import record, zoo
from benchmarks.report.pages import BLUE, ORANGE, measured_on, table, titled

PLANNING = record.RESULTS / "planning.json"
KINDS = {
    "cnn": "CNN classifiers",
    "pyramid": "Feature pyramids",
    "embedding": "Embeddings",
    "target": "Masks, videos, signals and several heads",
    "detector": "Detectors",
    "hugging face": "Hugging Face CNNs",
    "hybrid": "Hybrids",
}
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


def outcome(rows: list[record.Row]) -> str:
    """The largest gap, unless all were refused."""
    if not rows:
        return ""
    return f"{max(map(gap, branched(rows))):.1%}" if branched(rows) else "refused"


def totals() -> str:
    def line(title: str, rows: list[record.Row]) -> list[object]:
        return [title, len(rows), sum(gap(row) <= 0.02 for row in branched(rows)), refusals(rows)]

    lines = [line(title, of_kind(kind)) for kind, title in KINDS.items()]
    return table(["Kind", "Networks", "Branched within 2%", "Refused"], lines)


def classifiers() -> str:
    rows = branched(of_kind("cnn"))
    return f"""{sum(gap(row) <= 0.01 for row in rows)} are within 1%, and no branch is more than {max(row["share_gap"] for row in rows):.1%} from an equal share of either cost.
The paper's formula brings {sum(paper_gap(row) <= 0.02 for row in rows)} within 2%, and misses by up to {max(map(paper_gap, rows)):.0%}."""


def families() -> str:
    pyramids, embeddings = (dict(by_family(of_kind(kind))) for kind in ("pyramid", "embedding"))
    lines = [
        [name, len(rows), outcome(rows), outcome(pyramids.get(name, [])), outcome(embeddings.get(name, []))]
        for name, rows in by_family(of_kind("cnn"))
    ]
    return table(["Family", "Classifiers", "Gap", "Pyramid", "Embedding"], lines)


def others() -> str:
    def by_library(kind: str) -> Iterator[list[object]]:
        libraries = defaultdict(list)
        for row in of_kind(kind):
            libraries[row["model"].partition(":")[0]].append(row)
        for library, rows in libraries.items():
            yield [library, ", ".join(row["model"].partition(":")[2] for row in rows), outcome(rows)]

    groups = {KINDS[kind]: by_library(kind) for kind in ("target", "detector", "hugging face")}
    return table(["Kind", "Library", "Networks", "Gap"], titled(groups))


def refused_hybrids() -> str:
    counts = [
        f"{name} ({refused} of {len(rows)})"
        for name, rows in by_family(of_kind("hybrid"))
        if (refused := len(rows) - len(branched(rows)))
    ]
    return f"The refused ones are of {', '.join(counts)}."


def left_out() -> str:
    kinds = [row["model"].partition(":")[2] for row in of_kind("left out") if "refused" in row]
    return f"Refused, with an error that says what is supported: {'; '.join(kinds)}."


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
    rows, (memory,) = asked("growth"), asked("memory")
    milliseconds = [1000 * row["seconds"] / row["convs"] for row in rows]
    return f"""Without weights, {len(rows)} ResNets and DenseNets take {min(milliseconds):.1f} to {max(milliseconds):.1f} ms for each conv.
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
