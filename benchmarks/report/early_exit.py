"""The tables of docs/early-exit.md."""

from benchmarks import record
from benchmarks.report.pages import measured_on, table

RESULTS = record.RESULTS / "early-exit.json"
STACK = "three folds"
HEADER = ("Accuracy", "Change (95% interval)", "Same label", "MACs", "Time", "Slowest 5%", "First stage")


def _figures(row: record.Row) -> list[str]:
    change, (low, high) = row["accuracy"] - row["reference_accuracy"], row["interval"]
    return [
        f"{100 * row['accuracy']:.1f}",
        "0" if row["agreement"] == 1 else f"{100 * change:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})",
        f"{row['agreement']:.1%}",
        *(f"{row[name]:.2f}x" if name in row else "not timed" for name in ("macs", "time", "slowest")),
        _first_stages(row) if row["max_drop"] is not None else "",
    ]


def _first_stages(row: record.Row) -> str:
    """The two halves may choose differently."""
    first = (route["stages"][0] if len(route["stages"]) > 1 else "none pays" for route in row["routes"])
    return "; ".join(dict.fromkeys(stage.removeprefix("the whole model at ") for stage in first))


def _title(row: record.Row) -> str:
    return row["arm"] + (f", `max_drop={row['max_drop']}`" if row["max_drop"] is not None else "")


def _rows() -> list[record.Row]:
    """By model, with the controls last."""
    rows = record.read(RESULTS)
    models = [row["model"] for row in rows]
    arms = [row["arm"] for row in rows]
    return sorted(
        rows,
        key=lambda row: (
            models.index(row["model"]),
            row["arm"].startswith("control"),
            row["max_drop"] is not None,
            arms.index(row["arm"]),
            row["max_drop"] or 0,
        ),
    )


def networks() -> str:
    rows = [row for row in _rows() if row["model"] != STACK]
    return table(
        ("Network", "", *HEADER), ([f"`{row['model']}`", _title(row), *_figures(row)] for row in rows)
    )


def stack() -> str:
    rows = record.matching(_rows(), {"model": STACK})
    return table(("", *HEADER), ([_title(row), *_figures(row)] for row in rows))


def machine() -> str:
    rounded = " The outputs that were scored were computed in bfloat16 (`--bf16`)."
    return f"Measured with {measured_on(RESULTS)}." + rounded * any(
        row["bf16"] for row in record.read(RESULTS)
    )
