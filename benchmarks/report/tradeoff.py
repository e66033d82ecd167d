"""docs/tradeoff.md, and its plot."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks import record
from benchmarks.paired import difference
from benchmarks.report.pages import BLUE, GREY, ORANGE, distinct, mean, measured_on, score, table
from benchmarks.shifts import BLUR, NOISE, SHIFTS
from benchmarks.tradeoff.__main__ import ACCURACY, TIMES
from benchmarks.tradeoff.timing import TURN

# Each one's title, colour and marker.
KINDS = {
    "source": ("Source", GREY, "*"),
    "narrow": ("Plain, 3/4 width", GREY, "^"),
    "half": ("Plain, 1/2 width", GREY, "v"),
    "cascade": ("Cascade of two plain", ORANGE, "D"),
    "packed": ("Packed-Ensembles", ORANGE, "P"),
    "deep ensemble": ("Deep ensemble of 3", ORANGE, "s"),
    "branched": ("Branched", BLUE, "o"),
    "latency": ('Branched, widths="latency"', BLUE, "h"),
    "legacy": ('Branched, widths="legacy"', BLUE, "p"),
    "distilled": ("Branched, alpha=3", BLUE, "X"),
}


@dataclass(frozen=True)
class Point:
    name: str
    max_drop: float | None
    seeds: list[record.Row]
    times: dict[int, record.Row]  # by batch size

    @property
    def exits_early(self) -> bool:
        return "exits" in self.seeds[0]

    @property
    def title(self) -> str:
        title = KINDS[self.name][0]
        if self.max_drop is None:
            return title
        return (
            f"{title}, early exit at {self.max_drop}" if self.exits_early else f"{title} at {self.max_drop}"
        )


def read_points() -> list[Point]:
    rows, times = record.read(ACCURACY), record.read(TIMES)
    points = []
    for name in KINDS:
        for max_drop in distinct(record.matching(rows, {"name": name}), "max_drop"):
            label = {"name": name, "max_drop": max_drop}
            by_batch = {time["batch"]: time for time in record.matching(times, label)}
            points.append(Point(name, max_drop, record.matching(rows, label), by_batch))
    return points


def plot(points: list[Point], file: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(point.name for point in points):
        title, colour, marker = KINDS[name]
        own = [point for point in points if point.name == name]
        places = sorted((point.times[1]["ratio"], 100 * mean(point.seeds, "test_accuracy")) for point in own)
        if any(point.exits_early for point in own):
            title += " (early exit to the left)"
        axes.plot(*zip(*places, strict=True), marker=marker, ms=8, lw=1, color=colour, label=title)
    axes.axvline(1, color=GREY, lw=0.5, zorder=0)
    axes.set(xscale="log", xlabel="Time for one image, as a multiple of the source's", ylabel="Accuracy (%)")
    ticks = [0.3, 0.5, 0.75, 1, 1.5, 2, 3]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, loc="lower right")
    figure.savefig(file, dpi=130)


def ratio(time: record.Row) -> str:
    return f"{time['ratio']:.2f} ({time['low']:.2f} to {time['high']:.2f})"


def gain(point: Point, source: Point) -> str:
    """Paired by seed. A single run is set beside the source's mean."""
    if len(point.seeds) > 1:
        return difference(point.seeds, source.seeds, "test_accuracy").text()
    return f"{100 * (mean(point.seeds, 'test_accuracy') - mean(source.seeds, 'test_accuracy')):+.1f}"


def accuracy_and_time(points: list[Point]) -> str:
    source = points[0]
    header = ["", "Seeds", "Accuracy", "Over the source", "Time, batch 1", "Slowest 5%", "Time, batch 16"]
    lines = [
        [
            point.title,
            len(point.seeds),
            score(point.seeds, "test_accuracy"),
            "" if point is source else gain(point, source),
            ratio(point.times[1]),
            f"{point.times[1]['slowest_ratio']:.2f}",
            ratio(point.times[16]),
        ]
        for point in points
    ]
    return table(header, lines)


def exits_under_shift(points: list[Point]) -> str:
    lines = [
        [
            point.title,
            *(f"{fmean(row['exits'][shift] for row in point.seeds):.0%}" for shift in SHIFTS),
            f"{mean(point.seeds, 'macs'):.2f}",
        ]
        for point in points
        if point.exits_early
    ]
    return table(["", *map(str.capitalize, SHIFTS), "MACs"], lines)


def kept_by_latency(points: list[Point]) -> float:
    params = {point.name: point.seeds[0].get("params") for point in points}
    return params["latency"] / params["source"]


def page(docs: Path) -> str:
    points = read_points()
    plot(points, docs / "tradeoff.png")
    return f"""# Accuracy against time

What does each way to spend a millisecond buy? Every point is an ONNX file that was both scored and timed.

![Accuracy against time](tradeoff.png)

**With early exit, the branched network matches its source's accuracy in about four fifths of the time.** It is not clearly more
accurate. A plain network of three quarters the width is about as good a buy as the earlier exit, and a cascade of plain networks needs
more time for the same accuracy. Only the deep ensemble is clearly better than the source.

Three times the distillation, `alpha=3`, lets more images leave early, at no cost in accuracy in its one run. The default plan takes half the time of
`widths="legacy"`, for much the same accuracy. `widths="latency"` gave up {1 - kept_by_latency(points):.0%} of the parameters to reach the source's time.

This network is small, so a call's overhead weighs more than in most. Its source has strong augmentation, which
[leaves branching little to gain](accuracy.md#from-scratch).

{accuracy_and_time(points)}

Accuracy is in percent, with the standard deviation over seeds. Its difference from the source is paired by seed. Times are
multiples of the source's, which takes {points[0].times[1]["milliseconds"]:.2f} ms for one image. Brackets hold 95% intervals. "Slowest 5%" compares the
95th percentiles at batch 1. Where [early exit](early-exit.md) runs every branch for over 5% of the images, that is its worst case. The
number in a name is `max_drop`.

## Early exit under shift

The share of test images that leave after the first branch, and the mean MACs on validation images as a multiple of the source's:

{exits_under_shift(points)}

## Method

- **Networks.** The source and the branched network are the runs of [the from-scratch benchmark](accuracy.md#strong-augmentation).
  The others are trained in the same way.
- **Data.** Thresholds are fitted on 4,000 validation images, and scores are on 2,000 test images. The blur has a standard
  deviation of {BLUR:g} pixel, and the noise one of {NOISE}.
- **Baselines.** The cascade runs the half-width network, and adds the source where that is in doubt (arXiv 2012.01988). Its threshold
  passes the same tests on validation data as early exit's. Packed-Ensembles (arXiv 2210.09184) have twice the width in four groups.
  The deep ensemble is the source's three seeds.
- **Timing.** ONNX Runtime on one thread of a quiet machine. The contenders take turns of {TURN} test images, and the figure is the ratio
  of their mean times. [Speed](speed.md) has full-size networks.

```sh
python -m benchmarks.tradeoff.networks CIFAR WORK
python -m benchmarks.tradeoff export WORK
python -m benchmarks.tradeoff time WORK   # on a quiet machine
```

Measured with {measured_on(TIMES)}.
"""
