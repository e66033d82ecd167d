"""A report as a table for the terminal, as plain text and as Markdown."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from branchify._utils.introspect import format_size
from branchify.cost.figures import Figures, Row
from branchify.nn.plan import Cost, describe_deviations, describe_groups, describe_widths

Cells = Sequence[str]


@dataclass(frozen=True)
class Sheet:
    """What is shown, whatever the medium. The first `labels` columns are text and the rest numbers."""

    title: str
    columns: Cells
    labels: int
    sections: Sequence[Sequence[Cells]]
    verdict: str
    ok: bool
    notes: Sequence[str] = field(default_factory=list)

    def __rich__(self) -> RenderableType:
        columns = (
            Column(
                name, justify="left" if index < self.labels else "right", overflow="fold", no_wrap=index > 0
            )
            for index, name in enumerate(self.columns)
        )
        table = Table(*columns, box=box.HORIZONTALS, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
        for section in self.sections:
            for cells in section:
                table.add_row(*map(Text, cells), style="dim" if "source" in cells[:2] else "")
            table.add_section()
        notes = ["", "Deviations", *(f"- {note}" for note in self.notes)] if self.notes else []
        verdict = Text(f"\n{self.verdict}", style="bold green" if self.ok else "bold red")
        return Group(Text(f"{self.title}\n", style="bold"), table, *map(Text, notes), verdict)

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=110, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def markdown(self) -> str:
        def line(cells: Iterable[str]) -> str:
            return f"| {' | '.join(cells)} |"

        rule = ["---"] * self.labels + ["--:"] * (len(self.columns) - self.labels)
        body = (line(map(_escape, cells)) for section in self.sections for cells in section)
        blocks = [_escape(self.title), "\n".join([line(self.columns), line(rule), *body])]
        if self.notes:
            blocks += ["Deviations:", "\n".join(f"- {_escape(note)}" for note in self.notes)]
        return "\n\n".join([*blocks, f"**{_escape(self.verdict)}**"])


def _escape(text: str) -> str:
    """Names come from the user's model and files. An underscore inside a word is not markup."""
    return re.sub(r"[\\`*\[\]<>|&#~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _short(number: int) -> str:
    unit, name = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if number >= pair[0]), (1, ""))
    return f"{number / unit:.2f} {name}" if name else str(number)


def _bytes(number: int) -> str:
    return f"{_short(number)}{'B' if number >= 1000 else ' B'}"


def _amounts(report: Figures, cost: Cost) -> Cells:
    return _short(cost.params), _short(cost.macs), _bytes(cost.activations * report.bytes_per_value)


def _stage_section(report: Figures, rows: list[Row]) -> list[Cells]:
    # A stage that the trunk took over as it was needs one line.
    if len(rows) == 2 and (rows[0].layers, rows[0].cost) == (rows[1].layers, rows[1].cost):
        rows = rows[1:]
    return [
        (
            "" if index else row.stage,
            row.part,
            describe_widths(row.layers),
            describe_groups(row.layers),
            *_amounts(report, row.cost),
        )
        for index, row in enumerate(rows)
    ]


def sheet(report: Figures, name: str = "") -> Sheet:
    plan = report.plan
    sections = [_stage_section(report, list(rows)) for _, rows in groupby(report.rows, lambda row: row.stage)]
    parts: dict[str, Cost] = defaultdict(Cost)
    for row in report.rows:
        parts[row.part] += row.cost
    parts.pop("source", None)
    sections.append(
        [
            ("" if i else "all stages", part, "", "", *_amounts(report, parts[part]))
            for i, part in enumerate(parts)
        ]
    )
    params, macs, memory = pairs = report.params, report.macs, report.activation_bytes
    sections.append(
        [
            (
                "total",
                "source",
                "",
                "",
                _short(params.original),
                _short(macs.original),
                _bytes(memory.original),
            ),
            ("", "ensemble", "", "", _short(params.ensemble), _short(macs.ensemble), _bytes(memory.ensemble)),
            ("", "ratio", "", "", *(f"{pair.ratio:.3f}x" for pair in pairs)),
        ]
    )
    title = f"{name or 'Cost'} at {format_size(report.input_size)}"
    verdict = (
        f"{'PASS: within' if report.ok else 'FAIL: outside'} the tolerance of {report.tolerance * 100:g}%.\n"
        f"Parameters {params.original:,} -> {params.ensemble:,} ({params.ratio - 1:+.2%}),\n"
        f"MACs {macs.original:,} -> {macs.ensemble:,} ({macs.ratio - 1:+.2%})."
    )
    return Sheet(
        title=f"{title}:\n{plan.summary()}\n{plan.describe_start()}" if plan else title,
        columns=("Stage", "Part", "Widths", "Groups", "Params", "MACs", "Activations"),
        labels=4,
        sections=sections,
        verdict=verdict,
        ok=report.ok,
        notes=describe_deviations(plan.deviations, most_places=3) if plan else [],
    )


def summary_sheet(reports: Mapping[str, Figures | None]) -> Sheet:
    """One line for each model. None stands for a model that could not be audited."""

    def line(name: str, report: Figures | None) -> Cells:
        if report is None:
            return name, "", "ERROR", "", "", "", ""
        amounts = ((_short(pair.original), f"{pair.ratio:.3f}x") for pair in (report.params, report.macs))
        verdict = "PASS" if report.ok else "FAIL"
        return name, report.plan.split if report.plan else "", verdict, *(c for pair in amounts for c in pair)

    passed = sum(report is not None and report.ok for report in reports.values())
    return Sheet(
        title="Each source's cost, and its ensemble's as a ratio",
        columns=("Model", "Split", "Verdict", "Params", "Ratio", "MACs", "Ratio"),
        labels=3,
        sections=[[line(*pair) for pair in reports.items()]],
        verdict=f"{passed} of {len(reports)} within the tolerance.",
        ok=passed == len(reports),
    )
