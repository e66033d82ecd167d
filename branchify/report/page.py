"""One HTML file that needs no other file, no network and no script."""

from collections.abc import Sequence
from dataclasses import dataclass

from branchify._utils.text import counted, visible
from branchify.metrics.evaluation import Evaluation, headline
from branchify.metrics.wording import TITLES, number, percent
from branchify.report import tables
from branchify.report.charts import charts_of
from branchify.report.pictures import Pictures, mask_colours

_LARGEST_MATRIX = 20
_MOST_CONFUSIONS = 20


@dataclass(frozen=True)
class Matrix:
    names: list[str]
    # For each label, and each prediction: the images, and their share of the label's.
    cells: list[list[tuple[int, float]]]
    note: str


def page_of(
    evaluation: Evaluation, models: Sequence[str], data: str, pictures: Sequence[Pictures], advice: str = ""
) -> bytes:
    """`pictures` are those of the evaluation's mistakes. `advice` stands above all else."""
    document = evaluation.to_dict()
    columns = tables.side_by_side(document)
    figures = (tables.scores, tables.abstaining, tables.promises, tables.novelty)
    return rendered(
        "page.html",
        models=models,
        data=data,
        advice=advice,
        images=f"{counted(document['images'], 'image')} ({document['split']})",
        headlines=_headlines(document),
        comparison=tables.comparison(document),
        figures=[table for make in figures if (table := make(columns))],
        charts=list(charts_of(evaluation, columns)),
        per_class=tables.per_class(document),
        matrix=_matrix(document, evaluation.classes),
        confusions=tables.confusions(document, _MOST_CONFUSIONS),
        title_of_mistakes=tables.title_of_mistakes(document),
        mistakes=tables.mistakes(document),
        pictures=pictures,
        colours=mask_colours(evaluation.classes) if evaluation.pixel_tally else {},
    )


def rendered(template: str, **values: object) -> bytes:
    """A page of this package, in the one layout. Every value is escaped."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("branchify", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["visible"] = visible
    return environment.get_template(template).render(values).encode(errors="backslashreplace")


def _headlines(document: tables.Document) -> list[tuple[str, str, str]]:
    """The few figures at the top, each with its title and a remark."""
    main = headline(document)
    if "accuracy_interval" in document:
        low, high = map(percent, document["accuracy_interval"])
        found = [
            (TITLES[main], percent(document[main]), f"95% interval {low} to {high}"),
            (
                TITLES["balanced_accuracy"],
                percent(document["balanced_accuracy"]),
                "the mean recall of the classes",
            ),
        ]
    else:
        keys = [key for key in (main, "macro_f1", "iou", "mae", "r2") if key in document]
        found = [(TITLES[key], number(document[key]), "") for key in keys]
    if own := document.get("calibrated"):
        remark = "by the calibrated model" if own["risk"] is None else f"{percent(own['risk'])} of them wrong"
        found.append(("Accepted", percent(own["accepted"]), remark))
    elif "risk" in document:
        title = f"Accepted at {100 * document['risk']:g}% risk"
        found.append((title, percent(document["accepted_at_risk"]), "with the threshold chosen in hindsight"))
    if own := document.get("novelty"):
        found.append(("Novelty AUROC", f"{own['auroc']:.3f}", "0.5 is chance"))
    return found


def _matrix(document: tables.Document, classes: Sequence[str]) -> Matrix | None:
    """Of many classes, those in the most frequent confusions."""
    if "confusion_matrix" not in document:
        return None
    shown, note = list(classes), ""
    if len(classes) > _LARGEST_MATRIX:
        confused = (name for pair, _ in tables.confused_pairs(document).most_common() for name in pair)
        shown = list(dict.fromkeys(confused))[:_LARGEST_MATRIX]
        note = f"The {len(shown)} of {len(classes):,} classes that are confused most. The JSON has them all."
    cells = []
    for label in shown:
        row = document["confusion_matrix"].get(label, {})
        total = sum(row.values()) or 1
        cells.append([(row.get(guess, 0), row.get(guess, 0) / total) for guess in shown])
    return Matrix([visible(name) for name in shown], cells, note) if shown else None
