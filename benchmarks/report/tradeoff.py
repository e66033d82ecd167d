"""docs/tradeoff.md, and its plot."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import record
from benchmarks.report.pages import BLUE, GREY, ORANGE, measured_on, table

ACCURACY, TIMES = record.RESULTS / "tradeoff-accuracy.json", record.RESULTS / "tradeoff-time.json"
TITLES = {
    "source-0": "Source",
    "narrow": "Plain, 3/4 width",
    "half": "Plain, 1/2 width",
    "cascade": "Cascade of two plain",
    "packed": "Packed-Ensembles",
    "deep ensemble": "Deep ensemble of 3",
    "branched": "Branched",
    "latency": 'Branched, widths="latency"',
    "distilled": "Branched, alpha=3",
}
OURS = ("branched", "latency", "distilled")


def contenders() -> list[record.Row]:
    """Each accuracy row with its times, under the keys 1 and 16."""
    rows, times = record.read(ACCURACY), record.read(TIMES)
    ordered = [row for name in TITLES for row in record.matching(rows, {"name": name})]
    label = ("name", "max_drop")
    return [
        row | {time["batch"]: time for time in record.matching(times, {key: row[key] for key in label})}
        for row in ordered
    ]


def title(row: record.Row) -> str:
    if row["max_drop"] is None:
        return TITLES[row["name"]]
    return f"{TITLES[row['name']]}, {'early exit at ' if row['name'] in OURS else ''}{row['max_drop']}"


def ratio(time: record.Row) -> str:
    return f"{time['ratio']:.2f} ({time['low']:.2f} to {time['high']:.2f})"


def plot(rows: list[record.Row], file: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(TITLES, "*^vDPsoXh", strict=True):
        if own := record.matching(rows, {"name": name}):
            points = sorted((row[1]["ratio"], 100 * row["test_accuracy"]) for row in own)
            colour = BLUE if name in OURS else GREY if name in ("source-0", "narrow", "half") else ORANGE
            exits = ", without and with early exit" if name in OURS and len(own) > 1 else ""
            axes.plot(
                *zip(*points, strict=True),
                marker=marker,
                ms=8,
                lw=1,
                color=colour,
                label=TITLES[name] + exits,
            )
    axes.axvline(1, color=GREY, lw=0.5, zorder=0)
    axes.set(xscale="log", xlabel="Time for one image, as a multiple of the source's", ylabel="Accuracy (%)")
    axes.set_xticks([0.5, 0.75, 1, 1.5, 2, 3], ["0.5", "0.75", "1", "1.5", "2", "3"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, loc="lower right")
    figure.savefig(file, dpi=130)


def page(docs: Path) -> str:
    rows = contenders()
    plot(rows, docs / "tradeoff.png")
    seeds = [
        f"{row['test_accuracy']:.1%}" for row in record.read(ACCURACY) if row["name"].startswith("source")
    ]
    times = table(
        ["", "Accuracy", "Time, batch 1", "Slowest 5%", "Time, batch 16"],
        (
            [
                title(row),
                f"{row['test_accuracy']:.1%}",
                ratio(row[1]),
                f"{row[1]['slowest_ratio']:.2f}",
                ratio(row[16]),
            ]
            for row in rows
        ),
    )
    exits = table(
        ["", "MACs", "Clean", "Blurred", "Noisy"],
        (
            [title(row), f"{row['macs']:.2f}", *(f"{share:.0%}" for share in row["exits"].values())]
            for row in rows
            if "exits" in row
        ),
    )
    return f"""# Accuracy against time

What does each way to spend a millisecond buy? Every point is an ONNX file that was both scored and timed.

![Accuracy against time](tradeoff.png)

{times}

Times are multiples of the source's, which takes {rows[0][1]["milliseconds"]:.2f} ms for one image. They are means over the test images, with
a 95% interval. "Slowest 5%" compares the 95th percentiles at batch 1: for [early exit](early-exit.md), that is the
worst case, in which every branch runs. The number in a name is `max_drop`.

## Early exit under shift

The share of test images that leave after the first branch, and the mean MACs as a multiple of the source's:

{exits}

## Method

- **Data.** Every fifth class of CIFAR-100 (Krizhevsky, 2009): 2,000 training, 4,000 validation and 2,000 test images.
  The blur has a standard deviation of one pixel, and the noise one of 0.08.
- **Networks.** The source is a ResNet with five blocks and 32 to 128 channels. All contenders train from scratch for 25
  epochs with one recipe, which was tuned for none of them. `alpha` is the weight of distillation.
- **Baselines.** The cascade runs the half-width network, and adds the source where that is in doubt; its threshold passes
  the same tests on validation data as early exit's. Packed-Ensembles (arXiv 2210.09184) have twice the width in four groups.
- **Noise.** Each row is one seed. The source's three seeds score {", ".join(seeds)}, and 2,000 images
  leave about ±2 points on any one accuracy. [Accuracy](accuracy.md) has comparisons over five seeds.
- **Timing.** ONNX Runtime on one thread of a quiet machine. The contenders take turns of 80 images.
  [Speed](speed.md) has full-size networks.

```sh
python -m benchmarks.tradeoff.networks CIFAR WORK
python -m benchmarks.tradeoff export WORK
python -m benchmarks.tradeoff time WORK
```

Measured on {measured_on(TIMES)}.
"""
