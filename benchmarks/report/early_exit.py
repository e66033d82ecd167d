"""What early exit saves, and what it loses."""

from benchmarks import record
from benchmarks.early_exit import OTHERS, RESNET50, RESULTS
from benchmarks.report.pages import SETS, measured_on, table, titled

HEADER = ("Accuracy", "Change", "Same label", "MACs", "Time", "Slowest 5%", "First stage")


def _figures(row: record.Row) -> list[str]:
    change, (low, high) = row["accuracy"] - row["reference_accuracy"], row["interval"]
    return [
        f"{100 * row['accuracy']:.1f}",
        "0" if row["agreement"] == 1 else f"{100 * change:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})",
        f"{row['agreement']:.1%}",
        *(f"{row[name]:.2f}x" for name in ("macs", "time", "slowest")),
        _first_stages(row) if row["max_drop"] is not None else "",
    ]


def _first_stages(row: record.Row) -> str:
    """The two halves may choose differently."""
    first = (route["stages"][0] if len(route["stages"]) > 1 else "none pays" for route in row["routes"])
    return "; ".join(dict.fromkeys(stage.removeprefix("the whole model at ") for stage in first))


def _title(row: record.Row) -> str:
    return row["arm"] + (f", `max_drop={row['max_drop']}`" if row["max_drop"] is not None else "")


def _table(what: str, titles: dict[str, str]) -> str:
    rows = record.read(RESULTS)
    groups = {
        title: [[_title(row), *_figures(row)] for row in record.matching(rows, {"model": model})]
        for model, title in titles.items()
    }
    return table((what, "", *HEADER), titled(groups))


def networks() -> str:
    return _table("Network", {name: f"`{name}`" for name in (RESNET50, *OTHERS)})


def stacks() -> str:
    return f"{_table('Folds of', SETS)}\n\nMeasured with {measured_on(RESULTS)}."
