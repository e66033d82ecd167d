"""The report's charts as a picture, side by side."""

import io
from collections.abc import Sequence

from branchify.errors import missing_extra
from branchify.report.charts import Chart

SUFFIXES = (".png", ".svg", ".pdf")
_STYLES = {"line": "-", "marked": "o-", "dots": ".", "guide": "k--"}


def drawn(charts: Sequence[Chart], suffix: str) -> bytes:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise missing_extra("Plotting", "train") from error
    figure, content = Figure(figsize=(4.2 * len(charts), 4), layout="constrained"), io.BytesIO()
    for axes, chart in zip(figure.subplots(1, len(charts), squeeze=False)[0], charts, strict=True):
        for series in chart.series:
            axes.plot(series.x, series.y, _STYLES[series.style], label=series.name)
        axes.set(title=chart.title, xlabel=chart.x.label, ylabel=chart.y.label)
        axes.set_xticks(chart.x.ticks, list(map(chart.x.text, chart.x.ticks)))
        axes.set_yticks(chart.y.ticks, list(map(chart.y.text, chart.y.ticks)))
        if len(chart.series) > 1:
            axes.legend()
    figure.savefig(content, format=suffix[1:].lower(), dpi=150)
    return content.getvalue()
