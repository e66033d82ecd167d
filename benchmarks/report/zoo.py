"""docs/zoo.md: parity across the zoo, and the cost of planning."""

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
    "no classifier": "no classifier",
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


def plot(rows: list[record.Row], path: Path) -> None:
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
    figure.savefig(path, dpi=110)


def cnn_section(cnns: list[record.Row]) -> str:
    done = [row for row in cnns if "split" in row]
    totals = [
        [
            name,
            *(sum(measure(row) <= limit for row in done) for limit in (0.02, 0.01)),
            f"{max(map(measure, done)):.1%}",
        ]
        for name, measure in (("branchify", gap), ("The paper's formula", paper_gap))
    ]
    columns = (("params_ratio", 3), ("macs_ratio", 3), ("paper_params_ratio", 2), ("paper_macs_ratio", 2))
    families = [
        [name, len(rows), *(span(rows, *column) for column in columns)] for name, rows in by_family(done)
    ]
    return f"""## CNNs

Of {len(cnns)} CNNs, {len(done)} are branched with `n=3, groups=(1, 2, 3)` and default options.
Refused: {refusals(cnns)}.
No branch is more than {max(row["share_gap"] for row in done):.1%} from an equal share of either cost.

{table(["Widths", "Both costs within 2%", "Within 1%", "Largest gap"], totals)}

![Parameter and MAC ratios of every CNN](zoo.png)

A family is a file of timm or torchvision. The formula's ratios are from its plan.

{table(["Family", "Models", "Parameters", "MACs", "Formula: parameters", "Formula: MACs"], families)}
"""


def target_section(targets: list[record.Row]) -> str:
    lines = [
        [f"`{row['model']}`", "x".join(map(str, zoo.TARGETS[row["model"]].input_size)), f"`{row['split']}`"]
        + [f"{row[key]:.3f}" for key in ("params_ratio", "macs_ratio")]
        + [f"{1 - row[key]:.0%}" for key in ("trunk_params", "trunk_macs")]
        for row in targets
        if "split" in row
    ]
    working = sum("split" in row and gap(row) <= 0.02 for row in targets)
    header = ["Network", "Input", "Split", "Parameters", "MACs", "Parameters in branches", "MACs in branches"]
    return f"""## Beyond classifiers

Of {len(targets)} networks for masks, videos, signals and several heads, {working} are branched within 2%. `smp` is
segmentation_models_pytorch, and those marked `own` are in `benchmarks/targets.py`.

{table(header, lines)}
"""


def provenance(rows: list[record.Row]) -> str:
    """A sweep can be repeated in part, so rows differ in their commit and in how they were counted."""
    lines = []
    for commit in dict.fromkeys(row["environment"]["commit"] for row in rows):
        own = [row for row in rows if row["environment"]["commit"] == commit]
        planned = sum(not row.get("audited", True) for row in own)
        lines.append([measured_on(own), len(own) - planned, planned])
    return table(["Measured with", "Networks built and [audited](audit.md)", "Counted from the plan"], lines)


def hybrid_section(hybrids: list[record.Row]) -> str:
    families = [
        [name, f"{sum('split' in row for row in rows)} of {len(rows)}", refusals(rows)]
        for name, rows in by_family(hybrids)
    ]
    working = sum("split" in row and gap(row) <= 0.02 for row in hybrids)
    return f"""## Hybrids

Of {len(hybrids)} models with attention and five convs or more, {working} are branched within 2%. The rest are
refused with the cause. Stages are found from feature maps, so check `plan.split` on a network of tokens.

{table(["Family", "Branched", "Refused"], families)}
"""


def speed_section(rows: list[record.Row]) -> str:
    asked = {name: [row for row in rows if row["question"] == name] for name in ("speed", "growth", "memory")}
    both = [row for row in asked["speed"] if "torch_pruning_seconds" in row]
    ours, theirs = (median(row[key] for row in both) for key in ("seconds", "torch_pruning_seconds"))
    ratios = sorted(row["seconds"] / row["torch_pruning_seconds"] for row in both)
    growth = [
        [row["model"], row["convs"], f"{row['seconds']:.2f}", f"{1000 * row['seconds'] / row['convs']:.1f}"]
        for row in asked["growth"]
    ]
    (memory,) = asked["memory"]
    return f"""## Time and memory

Measured with {measured_on(PLANNING)}.

On the smallest CNN of each family, with real weights, `transform` and Torch-Pruning (half of every width, by
magnitude) took turns. Within 30 s, Torch-Pruning gave a network that runs for {len(both)} of {len(asked["speed"])}.
On those, the median time is {ours:.2f} s for three branches against {theirs:.2f} s for its one network, or
{ours / theirs:.1f}x. Model by model the ratio runs from {ratios[0]:.1f}x to {ratios[-1]:.1f}x, with a median
of {median(ratios):.1f}x.

Without weights, the time follows the size of the graph:

{table(["Model", "Convs", "Seconds", "Milliseconds a conv"], growth)}

`branchify audit {memory["model"]}` peaks at {memory["peak_bytes"] / 1e9:.2f} GB, Python and torch included.
"""


def page(docs: Path) -> str:
    rows = record.read(zoo.RESULTS)
    cnns, hybrids, targets = (record.matching(rows, {"kind": kind}) for kind in ("cnn", "hybrid", "target"))
    plot([row for row in cnns if "split" in row], docs / "zoo.png")
    opening = """# The model zoo

This page shows how close each ensemble comes to its source's parameters and MACs. It covers every convolutional
classifier of timm and torchvision, and [networks for other tasks](#beyond-classifiers).
"""
    method = f"""## Method

{provenance(cnns + hybrids + targets)}

```sh
pip install ".[benchmarks]"
python -m benchmarks.zoo --jobs 2   # resumes from benchmarks/results/zoo.json; delete that to start anew
python -m benchmarks.planning
python -m benchmarks.report
make test-zoo
```

`make test-zoo` checks the smallest working model of each family, CNN or hybrid, up to {zoo.MOST_PARAMS // 10**6} M parameters, with real weights: one branch
with copied weights gives the source's outputs, every parameter gets a gradient, both modes behave, a few
steps lower the loss, and a saved file gives the same logits. For the networks beyond classifiers it also checks
`init="fit"`, `optimize`, `export` and stacking.
"""
    results = cnn_section(cnns), target_section(targets), hybrid_section(hybrids)
    return "\n".join([opening, *results, speed_section(record.read(PLANNING)), method])
