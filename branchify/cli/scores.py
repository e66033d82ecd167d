"""Evaluations as text."""

import sys
from collections.abc import Mapping

from rich.cells import cell_len

from branchify.metrics.evaluation import Evaluation
from branchify.report import tables

_MOST_CLASSES = 10
_MOST_MISTAKES = 5


def print_scores(evaluations: Mapping[str, Evaluation]) -> None:
    """The main scores, side by side."""
    _print(_as_text(tables.scores({title: each.to_dict() for title, each in evaluations.items()})))


def print_summary(evaluation: Evaluation) -> None:
    document = evaluation.to_dict()
    columns = tables.side_by_side(document)
    overall = [make(columns) for make in (tables.scores, tables.abstaining, tables.promises, tables.novelty)]
    by_class = [tables.per_class(document, _MOST_CLASSES), tables.confusions(document, _MOST_MISTAKES)]
    parts = [_as_text(table) for table in (*overall, *by_class) if table]
    if mistakes := tables.mistakes(document, _MOST_MISTAKES):
        parts.append(f"{tables.title_of_mistakes(document)}:\n{_as_text(mistakes)}")
    if comparison := tables.comparison(document):
        parts.append(_as_text(comparison))
    _print("\n\n".join(parts))


def _as_text(table: tables.Table) -> str:
    rows = [table.header, *table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def aligned(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < table.text_columns else padding + cell

    lines = ("  ".join(aligned(*each) for each in enumerate(row)).rstrip() for row in rows)
    return "\n".join([*lines, table.note]).rstrip()


def _print(text: str) -> None:
    """A class may have a name that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
