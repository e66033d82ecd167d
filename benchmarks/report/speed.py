"""The ensemble's time beside its source, in the engines."""

from benchmarks import record
from benchmarks.report.pages import distinct, measured_on, table
from benchmarks.speed.__main__ import INT8, TIMES
from benchmarks.speed.questions import BATCHES

NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "torch"}
AT_BATCHES = [f"Batch {batch}" for batch in BATCHES]


def ratio(row: record.Row) -> str:
    return f"{row['ratio']:.2f} ({row['low']:.2f}-{row['high']:.2f})"


def by_model(question: str) -> dict[str, list[record.Row]]:
    asked = record.matching(record.read(TIMES), {"question": question})
    return {model: record.matching(asked, {"model": model}) for model in distinct(asked, "model")}


def exported() -> str:
    engines = {NAMES[engine]: by_model(engine) for engine in ("onnxruntime", "openvino")}
    lines = [
        [model, f"`{found[0]['split']}`", *(ratio(row) for rows in engines.values() for row in rows[model])]
        for model, found in by_model("onnxruntime").items()
    ]
    return table(
        ["Network", "Split", *(f"{name}, batch {batch}" for name in engines for batch in BATCHES)], lines
    )


def optimized() -> str:
    lines = [
        [
            model,
            NAMES[found[0]["engine"]],
            *(f"{ratio(row)} of {NAMES[row['best']]}" for row in found),
        ]
        for model, found in by_model("optimize").items()
    ]
    return table(["Ensemble of", "It chose", *AT_BATCHES], lines)


def latency() -> str:
    lines = [
        [
            model,
            f"`{found[0]['split']}`",
            *(f"{found[0][key]:.0%}" for key in ("params_ratio", "macs_ratio")),
            *map(ratio, found),
        ]
        for model, found in by_model("latency").items()
    ]
    return table([NAMES["onnxruntime"], "Split", "Parameters", "MACs", *AT_BATCHES], lines)


def int8_accuracy() -> str:
    lines = [
        [f"`{row['model']}`", *(f"{row[key]:.1%}" for key in ("float_accuracy", "accuracy", "agreement"))]
        for row in record.read(INT8)
    ]
    return table(["Network", "Accuracy, float32", "Accuracy, INT8", "Predictions unchanged"], lines)


def int8_time() -> str:
    lines = [[model, *map(ratio, found)] for model, found in by_model("int8").items()]
    return table(["Ensemble of", *AT_BATCHES], lines)


def machine() -> str:
    return f"The times were measured with {measured_on(TIMES)}."
