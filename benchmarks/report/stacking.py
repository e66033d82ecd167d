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
OURS = ("min, last", "min, fitted", "min, budget", "branched, min, stacked")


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


def by_arm(rows: list[record.Row]) -> dict[str, list[record.Row]]:
    scored = [row for row in rows if "accuracy" in row]
    return {arm: record.matching(scored, {"arm": arm}) for arm in distinct(scored, "arm")}


def kept_by_budget(arms: dict[str, list[record.Row]], key: str) -> float:
    last, budget, fitted = (mean(arms[f"min, {arm}"], key) for arm in ("last", "budget", "fitted"))
    return (budget - last) / (fitted - last)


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
    sets = {name: by_arm(rows) for name, rows in by_data().items()}
    lines = [
        [
            arm,
            *(score(arms[arm], key) for arms in sets.values() for key in ("accuracy", "nll")),
            PAPER.get(arm, ""),
        ]
        for arm in (*PAPER, *OURS)
    ]
    header = ["Model", *(title for name in sets for title in (name, "NLL")), "The paper, CIFAR-10"]
    kept = " and ".join(f"{kept_by_budget(arms, 'accuracy'):.0%}" for arms in sets.values())
    return f"""{table(header, lines)}

Of the fitted stack's gain in accuracy over the last snapshot, {BUDGET} members keep {kept}. Measured with {measured_on(RESULTS)}."""
