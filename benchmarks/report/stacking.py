"""The stacking paper's table and figure, and the cost of combining checkpoints."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from benchmarks import record
from benchmarks.report.pages import distinct, mean, measured_on, score, table
from benchmarks.snapshots import BUDGET, RESULTS

COST = record.RESULTS / "stacking-cost.json"
# Its Table I: accuracy of ResNet-18 on all of CIFAR-10.
PAPER = {
    "single": 89.49,
    "independent": 91.9,
    "min, equal": 89.9,
    "min, stacked": 90.5,
    "mid, equal": 89.9,
    "mid, stacked": 90.8,
    "offset, equal": 89.0,
    "offset, stacked": 89.55,
    "min, SWA equal": 89.17,
    "min, SWA stacked": 89.23,
}


def by_data() -> dict[str, list[record.Row]]:
    rows = record.read(RESULTS)
    return {name: record.matching(rows, {"data": name}) for name in distinct(rows, "data")}


def draw(folder: Path) -> None:
    found = by_data()
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (name, rows) in zip(
        figure.subplots(1, len(found), squeeze=False)[0], found.items(), strict=True
    ):
        seeds = [row["accuracy_by_tau"] for row in record.matching(rows, {"arm": "min, by size"})]
        for tau, shade in zip(seeds[0], np.linspace(0, 0.9, len(seeds[0])), strict=True):
            curve = 100 * np.mean([seed[tau] for seed in seeds], 0)
            axes.plot(range(1, len(curve) + 1), curve, color=colormaps["viridis"](shade), label=tau)
        axes.set(title=name, xlabel="Latest snapshots in the stack", ylabel="Test accuracy, %")
    figure.legend(*axes.get_legend_handles_labels(), title="tau", loc="outside right center")
    figure.savefig(folder / "stacking.png", dpi=110)


def data_section(name: str, rows: list[record.Row]) -> str:
    scored = [row for row in rows if "accuracy" in row]
    arms = {arm: record.matching(scored, {"arm": arm}) for arm in distinct(scored, "arm")}
    lines = [
        [
            arm,
            f"{mean(seeds, 'cost'):.3g}",
            *(score(seeds, key) for key in ("accuracy", "nll", "ece")),
            PAPER.get(arm, ""),
        ]
        for arm, seeds in arms.items()
    ]

    def gain(arm: str, over: str, key: str = "accuracy") -> float:
        return mean(arms[arm], key) - mean(arms[over], key)

    kept = [
        gain("min, budget", "min, last", k) / gain("min, fitted", "min, last", k) for k in ("accuracy", "nll")
    ]
    return f"""### {name}

Over {len(arms["single"])} seeds, stacking at the minima is {100 * gain("min, stacked", "min, equal"):+.1f} points from equal weights,
{100 * gain("min, stacked", "min, last"):+.1f} from the last snapshot and {100 * gain("min, stacked", "single"):+.1f} from the single model.
Of the fitted stack's gain over the last snapshot, {BUDGET} members keep {kept[0]:.0%} in accuracy and {kept[1]:.0%} in NLL.

{table(["Model", "Cost", "Accuracy", "NLL", "ECE", "The paper, CIFAR-10"], lines)}
"""


def cost() -> str:
    rows = record.read(COST)
    lines = [
        [
            f"`{task}`",
            *(row[key] for key in ("seconds", "models") for row in record.matching(rows, {"task": task})),
        ]
        for task in distinct(rows, "task")
    ]
    counts = distinct(rows, "checkpoints")
    header = ["Task", *(f"{what}, {count} files" for what in ("Seconds", "Memory") for count in counts)]
    return f"{table(header, lines)}\n\nMeasured with {measured_on(COST)}."


def snapshots() -> str:
    sections = [data_section(*item) for item in by_data().items()]
    return "\n".join([*sections, f"Measured with {measured_on(RESULTS)}."])
