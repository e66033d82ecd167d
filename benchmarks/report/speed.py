"""docs/speed.md: time beside the source and the alternatives, and accuracy against time."""

from pathlib import Path
from statistics import stdev

from matplotlib.figure import Figure

from benchmarks import record
from benchmarks.contenders import CASES
from benchmarks.report.accuracy import on_test
from benchmarks.report.pages import BLUE, GREY, ORANGE, distinct, mean, measured_on, table
from benchmarks.speed import ALTERNATIVES, RUNTIMES, results_file

# The most time allowed, by kind of network.
TO_OPTIMIZED = {"dense": 1.05, "depthwise": 1.25}
TO_EAGER = {"dense": 0.8, "depthwise": 0.9}
TRAINING = {"dense": 1.25, "depthwise": float("inf")}
LATENCY = 1.05
TITLES = {"eager": "Eager PyTorch", "onnx": "ONNX Runtime", "compile": "`torch.compile`"}
# An arm of the accuracy benchmark, and the arm that times it.
TIMED_AS = {"plain": ("source", GREY), "ensemble": ("ensemble", BLUE), "deep ensemble": ("looped", ORANGE)}


def plot(rows: list[record.Row], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    titles = {"scratch": "Small ResNet, from scratch", "finetune": "ResNet-18, fine-tuned"}
    for axes, (protocol, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for arm, seeds in on_test(protocol).items():
            timed_as, colour = TIMED_AS[arm]
            timed = record.matching(rows, {"model": protocol, "arm": timed_as})[-1]
            point = timed["milliseconds"] / timed["batch"], 100 * mean(seeds, "accuracy")
            spread = 100 * stdev(row["accuracy"] for row in seeds) if len(seeds) > 1 else None
            axes.errorbar(*point, spread, fmt="o", color=colour, capsize=3)
            axes.annotate(arm, point, (8, -3), textcoords="offset points", color=colour)
        axes.set(
            title=title,
            xlabel=f"Milliseconds an image, optimized, batch {timed['batch']}",
            ylabel="Test accuracy, %",
        )
        axes.set_xlim(0, 1.5 * axes.get_xlim()[1])
    figure.savefig(path, dpi=110)


def ratio(row: record.Row | None, key: str = "ratio", target: float = float("inf")) -> str:
    if row is None:
        return "-"
    median = round(row[key]["median"], 2)
    shown = f"**{median:.2f}**" if median > target else f"{median:.2f}"
    return f"{shown} ±{(row[key]['high'] - row[key]['low']) / 2:.2f}"


def targets(rows: list[record.Row], batches: list[int]) -> str:
    lines, narrowed = [], []
    for model in distinct(rows, "model"):
        kind, label = CASES[model].kind, {"model": model, "runtime": "optimized"}
        if not (ours := record.matching(rows, label | {"arm": "ensemble"})):
            continue
        step = record.find(rows, {"model": model, "runtime": "training", "arm": "ensemble"})
        optimized = (ratio(row, target=TO_OPTIMIZED[kind]) for row in ours)
        eager = ratio(ours[0], "to_eager"), ratio(ours[-1], "to_eager", TO_EAGER[kind])
        lines.append([model, *optimized, *eager, ratio(step, target=TRAINING[kind])])
        if latency := record.matching(rows, label | {"arm": "latency"}):
            costs = (f"{latency[0][key]:.2f}" for key in ("params_ratio", "macs_ratio"))
            narrowed.append([model, *(ratio(row, target=LATENCY) for row in latency), *costs])
    optimized, eager = (
        [f"To {what} source, batch {size}" for size in batches] for what in ("optimized", "eager")
    )
    return f"""{table(["Optimized ensemble", *optimized, *eager, "Training step"], lines)}

{table(['With `widths="latency"`', *optimized, "Parameters", "MACs"], narrowed)}"""


def profile(rows: list[record.Row]) -> str:
    lines = []
    for ours in record.matching(rows, {"runtime": "optimized", "arm": "ensemble"}):
        source = record.find(
            rows, {key: ours[key] for key in ("model", "runtime", "batch")} | {"arm": "source"}
        )
        both = source["profile"], ours["profile"]
        calls = " → ".join(str(sum(part["calls"] for part in kinds.values())) for kinds in both)
        times = (
            " → ".join(f"{kinds[kind]['milliseconds']:.1f}" if kind in kinds else "-" for kinds in both)
            if any(kind in kinds for kinds in both)
            else ""
            for kind in ("mixing", "depthwise", "other")
        )
        joined = "{faster} of {sets}; {best_ratio:.2f}".format(**ours["siblings"])
        lines.append([ours["model"], ours["batch"], calls, *times, joined])
    return table(["Model", "Batch", "Calls", "Mixing", "Depthwise", "Other", "Joined"], lines)


def alternatives(rows: list[record.Row], runtime: str) -> str:
    rows, lines = record.matching(rows, {"runtime": runtime}), []
    for source in record.matching(rows, {"arm": "source"}):
        label = {key: source[key] for key in ("model", "batch")}
        others = (ratio(record.find(rows, label | {"arm": arm})) for arm in ALTERNATIVES[1:])
        lines.append([*label.values(), f"{source['milliseconds']:.1f}", *others])
    absent = [
        name
        for name, case in CASES.items()
        if case.kind != "accuracy" and name not in distinct(rows, "model")
    ]
    note = f"\n\nNot measured: {', '.join(absent)}." if absent else ""
    return table([TITLES[runtime], "Batch", "source, ms", *ALTERNATIVES[1:]], lines) + note


def parity(rows: list[record.Row]) -> str:
    arms = ("ensemble", "paper", "looped", "packed")
    lines = []
    for model in distinct(rows := record.matching(rows, {"runtime": "eager"}), "model"):
        found = (record.find(rows, {"model": model, "arm": arm}) for arm in arms)
        lines.append(
            [model, *("{params_ratio:.2f}, {macs_ratio:.2f}".format(**r) if r else "-" for r in found)]
        )
    return table(["Parameters, MACs", *arms], lines)


def files_of(device: str) -> dict[str, Path]:
    return {runtime: file for runtime in RUNTIMES if (file := results_file(device, runtime)).exists()}


def backbones(device: str) -> list[record.Row]:
    rows = (row for file in files_of(device).values() for row in record.read(file))
    return [row for row in rows if CASES[row["model"]].kind != "accuracy"]


def machines(device: str) -> str:
    runtimes: dict[str, list[str]] = {}
    for runtime, file in files_of(device).items():
        runtimes.setdefault(measured_on(file), []).append(f"`{runtime}`")
    return "\n".join(f"- {', '.join(names)}: measured with {about}." for about, names in runtimes.items())


def gpu_section() -> str:
    if not (rows := backbones("cuda")):
        return "**It has not been run on a GPU**, so there is no figure."
    tables = targets(rows, distinct(rows, "batch")), alternatives(rows, "eager")
    return "\n\n".join([machines("cuda"), *tables])


def page(docs: Path) -> str:
    plot(record.read(results_file("cpu", "optimized")), docs / "accuracy-time.png")
    rows = backbones("cpu")
    runtimes = "\n\n".join(alternatives(rows, runtime) for runtime in TITLES)
    return f"""# Speed

![Accuracy against measured time](accuracy-time.png)

**On a CPU, equal MACs is not equal time.** The ensemble is much faster than a deep ensemble, but slower than its source
run the same way, most of all at batch 1. Where time is the budget, use
[`widths="latency"`](inference.md#equal-time-in-place-of-equal-macs), which gives up parameters for it.

The plot's accuracy is that of [these runs](accuracy.md). Every figure below is a ratio of times, taken within turns in
which each contender runs once: the median, with half the distance between the quartiles. Ensembles have three
branches. For your own hardware, use [`branchify bench`](inference.md#bench).

{machines("cpu")}

```sh
pip install ".[benchmarks]"
rm benchmarks/results/speed-cpu-*.json
python -m benchmarks.speed   # on a quiet machine; it resumes
python -m benchmarks.report
```

## Against the source

The aims are {TO_OPTIMIZED["dense"]}x the optimized source, {TO_EAGER["dense"]}x the eager source at the larger batch and {TRAINING["dense"]}x for a
training step. For the last three networks, which are depthwise, they are {TO_OPTIMIZED["depthwise"]}x, or {LATENCY}x with
`widths="latency"`, and {TO_EAGER["depthwise"]}x. **Bold** misses its aim.

{targets(rows, distinct(rows, "batch"))}

## Where the time goes

Milliseconds by kind of call, optimized source → optimized ensemble, from a run apart from the ratios above. "Mixing" is every conv and linear layer
that is not depthwise, with what is fused into it. At equal MACs the branches make more and smaller calls, and
hold more activations, on which depthwise convs, gates and norms spend their time.

"Joined" tries each set of sibling convs as one call: the sets in which that is faster, and the share of their time
that would be left if those were joined. Siblings differ in the width of a group, so the one call is dense, and
its inputs and outputs must be copied. `optimize` joins only the layers that read one tensor.
Aligning widths to 16 or 32 in place of 8 gives no steady gain, and a thread for each branch is slower.

{profile(rows)}

## Beside the alternatives

Time against the source on the same runtime. "paper" is `widths="paper"`; "looped" and "vmap" are a deep ensemble
of three; "packed" is TorchUncertainty's Packed-Ensembles ResNet with four members, alpha 2 and gamma 2.

{runtimes}

{parity(rows)}

## On a GPU

```sh
python -m benchmarks.speed --device cuda --dtype float16 --runtimes optimized,eager,training --minutes 8
```

It needs no network, starts nothing after eight minutes, and resumes.
{gpu_section()}
"""
