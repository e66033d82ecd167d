"""docs/speed.md: the ensemble's time beside its source, in the engines."""

from pathlib import Path

from benchmarks import record
from benchmarks.report.pages import distinct, measured_on, table
from benchmarks.speed.__main__ import INT8, TIMES
from benchmarks.speed.networks import CASES
from benchmarks.speed.questions import BATCHES

# The most time that is aimed for.
TO_SOURCE = {"dense": 1.10, "depthwise": 1.25}
TO_ENGINE, LATENCY = 1.10, 1.05
NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "torch"}
AT_BATCHES = [f"Batch {batch}" for batch in BATCHES]


def ratio(row: record.Row, target: float) -> str:
    median = f"**{row['ratio']:.2f}**" if round(row["ratio"], 2) > target else f"{row['ratio']:.2f}"
    return f"{median} ({row['low']:.2f} to {row['high']:.2f})"


def by_model(rows: list[record.Row], question: str) -> dict[str, list[record.Row]]:
    asked = record.matching(rows, {"question": question})
    return {model: record.matching(asked, {"model": model}) for model in distinct(asked, "model")}


def exported(rows: list[record.Row], engine: str) -> str:
    lines = [
        [
            model,
            f"`{found[0]['split']}`",
            " / ".join(f"{row['reference_milliseconds']:.1f}" for row in found),
            *(ratio(row, TO_SOURCE[CASES[model].kind]) for row in found),
        ]
        for model, found in by_model(rows, engine).items()
    ]
    return table([NAMES[engine], "Split", "Source, ms", *AT_BATCHES], lines)


def optimized(rows: list[record.Row]) -> str:
    lines = [
        [
            model,
            NAMES[found[0]["engine"]],
            *(f"{ratio(row, TO_ENGINE)} of {NAMES[row['best']]}" for row in found),
        ]
        for model, found in by_model(rows, "optimize").items()
    ]
    return table(["Ensemble of", "It chose", *AT_BATCHES], lines)


def latency(rows: list[record.Row]) -> str:
    lines = [
        [
            model,
            f"`{found[0]['split']}`",
            *(f"{found[0][key]:.0%}" for key in ("params_ratio", "macs_ratio")),
            *(ratio(row, LATENCY) for row in found),
        ]
        for model, found in by_model(rows, "latency").items()
    ]
    return table([NAMES["onnxruntime"], "Split", "Parameters", "MACs", *AT_BATCHES], lines)


def int8_accuracy() -> str:
    lines = [
        [row["model"], *(f"{row[key]:.1%}" for key in ("float_accuracy", "accuracy", "agreement"))]
        for row in record.read(INT8)
    ]
    return table(["Network", "Accuracy, float32", "Accuracy, INT8", "Predictions unchanged"], lines)


def int8_time(rows: list[record.Row]) -> str:
    lines = [[model, *(ratio(row, 1) for row in found)] for model, found in by_model(rows, "int8").items()]
    return table(["Ensemble of", *AT_BATCHES], lines)


def page(docs: Path) -> str:
    rows = record.read(TIMES)
    return f"""# Speed

How long an ensemble takes on a CPU, beside the network that it was made from. Each figure is a ratio of times, so
1.05 means 5% slower. Its 95% interval is in brackets, and **bold** misses its aim. For your own hardware, use
[`branchify bench`](inference.md#bench). There is no GPU figure, because none has been measured.

## The default plan

The exported ensemble's time over its exported source's, at equal parameters and MACs. The aim is at most
{TO_SOURCE["dense"]:.2f}, and {TO_SOURCE["depthwise"]:.2f} for the depthwise networks: EfficientNet, MobileNet and ConvNeXt.

{exported(rows, "onnxruntime")}

{exported(rows, "openvino")}

Equal MACs is not quite equal time. Three branches make more and smaller calls than one network, and hold more
activations. The default plan limits both costs:

- Each group has a multiple of 16 channels, where the budget allows. Otherwise ONNX Runtime leaves its fast memory
  layout, and reorders the maps before and after the layer.
- Depthwise and densely connected networks spend their time on activations, so they branch later.

## `optimize`

The time of `optimize(ens, x)`, called on tensors, over that of the faster engine called directly on the exported
file. The example is one image. The aim is at most {TO_ENGINE:.2f}.

{optimized(rows)}

## The latency plan

What [`widths="latency"`](inference.md#equal-time-in-place-of-equal-macs) found, exported and timed again beside its
source. The aim is at most {LATENCY:.2f}, with at least 90% of the source's parameters.

{latency(rows)}

## INT8

A small ResNet and its ensemble, both [trained from scratch](accuracy.md#strong-augmentation). Each is [quantized](inference.md#int8) on 256
validation images and scored in ONNX Runtime on {record.read(INT8)[0]["inputs"]:,} test images from 20 classes of CIFAR-100. One seed.

{int8_accuracy()}

The time in INT8 over the time in float32, in ONNX Runtime. It depends much on the CPU's 8-bit instructions.

{int8_time(rows)}

## Method

- **Networks.** Three branches with groups 1, 2 and 3, in float32, timed with untrained weights. Images are 224 pixels
  wide, and 32 for WRN-28-10.
- **Timing.** The contenders take turns, nine or more, and each ratio is taken within a turn. The figure is the median
  of those ratios, and the interval comes from their ranks.
- **Machine.** {measured_on(rows)}.

```sh
pip install ".[openvino]"
rm -f benchmarks/results/speed.json
python -m benchmarks.speed export work   # writes the ONNX files
python -m benchmarks.speed time work     # on a quiet machine; it resumes
python -m benchmarks.tradeoff.networks CIFAR100 trained source branched
python -m benchmarks.speed int8 trained
python -m benchmarks.report
```
"""
