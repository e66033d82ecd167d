"""An evaluation as text for the terminal."""

from branchify.metrics.evaluation import Evaluation
from branchify.report import tables

_MOST_CLASSES = 10
_MOST_MISTAKES = 5


def summary_of(evaluation: Evaluation) -> str:
    document = evaluation.to_dict()
    columns = tables.side_by_side(document)
    overall = [make(columns) for make in (tables.scores, tables.abstaining, tables.promises, tables.novelty)]
    by_class = [tables.per_class(document, _MOST_CLASSES), tables.confusions(document, _MOST_MISTAKES)]
    parts = [str(table) for table in (*overall, *by_class) if table]
    if mistakes := tables.mistakes(document, _MOST_MISTAKES):
        parts.append(f"{tables.title_of_mistakes(document)}:\n{mistakes}")
    if comparison := tables.comparison(document):
        parts.append(str(comparison))
    return "\n\n".join(parts)
