"""The memory and speed of `predict`."""

from benchmarks import record
from benchmarks.predicting import RESULTS
from benchmarks.report.pages import distinct, measured_on, table


def _rows(kind: str) -> list[record.Row]:
    return record.matching(record.read(RESULTS), {"kind": kind})


def memory() -> str:
    rows = _rows("memory")
    lines = [[f"{row['images']:,}", f"{row['peak_mib']:.0f}"] for row in rows]
    return f"{table(['Images', 'Peak (MiB)'], lines)}\n\nMeasured with {measured_on(rows)}."


def speed() -> str:
    rows = _rows("speed")

    def line(model: str) -> list[str]:
        own = record.matching(rows, {"model": model})
        photos = "{images:,} of {photo[0]} x {photo[1]}".format(**own[0])
        return [f"{model} at {own[0]['side']} px", photos, *(f"{row['per_second']:,.1f}" for row in own)]

    header = ["Model", "Photos", *distinct(rows, "way")]
    return f"{table(header, map(line, distinct(rows, 'model')))}\n\nMeasured with {measured_on(rows)}."
