"""What `Evaluation.to_dict` holds, as tables of text. The terminal and the HTML page show the same ones."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf
from typing import Any

from branchify._utils.text import Table, counted, visible
from branchify.metrics.wording import SHARES, TITLES, number, percent, signed

Document = dict[str, Any]
Columns = Mapping[str, Document]  # each model's document, under its title
THIS, OTHER = "This model", "The other"

# The score by which classes are ranked, and its sign where higher is better.
_WEAKNESS = {"dice": 1, "f1": 1, "rmse": -1}


def side_by_side(document: Document) -> Columns:
    return {THIS: document, OTHER: document["against"]} if "against" in document else {"": document}


def scores(columns: Columns) -> Table:
    first = next(iter(columns.values()))
    keys = [key for key in TITLES if any(key in each for each in columns.values())]
    rows = [[TITLES[key], *(number(each.get(key)) for each in columns.values())] for key in keys]
    members = [each.get("member_accuracy", []) for each in columns.values()]
    members = [own if len(own) > 1 else [] for own in members]
    for index in range(max(map(len, members))):
        accuracies = (number(own[index] if index < len(own) else None) for own in members)
        rows.append([f"Accuracy of member {index}", *accuracies])
    scaled = [title for title, each in columns.items() if each.get("temperature_scaled")]
    is_uneven = 0 < len(scaled) < len(columns)
    notes = [
        f"{title} alone is scored after temperature scaling, which lowers its losses and ECE."
        for title in scaled
        if is_uneven
    ]
    if left_out := first.get("left_out"):
        notes.append(f"Left out: {counted(left_out, 'image')} that the model learned from or was chosen on.")
    return Table([f"{counted(first['images'], 'image')} ({first['split']})", *columns], rows, " ".join(notes))


def comparison(document: Document) -> Table | None:
    if "comparison" not in document:
        return None
    rows = []
    for score, gap in document["comparison"]["scores"].items():
        interval = " to ".join(signed(score, end) for end in gap["interval"] or ()) or "-"
        title = TITLES[score] + (", in points" if score in SHARES else "")
        rows.append([title, gap["outcome"], signed(score, gap["difference"]), interval])
    header = ["Against the other", THIS, "Difference", "95% interval"]
    return Table(header, rows, document["comparison"]["verdict"], text_columns=2)


def abstaining(columns: Columns) -> Table | None:
    risk = next((each["risk"] for each in columns.values() if "risk" in each), 0)
    table = _by_model(
        "Abstaining",
        columns,
        ("AURC (lower is better)", "aurc", number),
        ("AURC of a perfect ranking", "best_aurc", number),
        ("AURC of a random ranking", "random_aurc", number),
        (f"Accepted at {100 * risk:g}% risk, in hindsight", "accepted_at_risk", percent),
    )
    return table if table.rows else None


def promises(columns: Columns) -> Table | None:
    calibrated = {title: each.get("calibrated", {}) for title, each in columns.items()}
    table = _by_model(
        "Calibrated decisions",
        calibrated,
        ("Accepted", "accepted", percent),
        ("Errors among the accepted", "risk", percent),
        ("  95% interval", "risk_interval", _range),
        ("  promised at most", "promised_risk", percent),
        ("Turned away as unknown", "unknown", percent),
        ("  expected of known images", "promised_unknown", percent),
        ("Sets that hold the true class", "coverage", percent),
        ("  95% interval", "coverage_interval", _range),
        ("  promised at least", "promised_coverage", percent),
        ("Classes in a set", "set_size", "{:.2f}".format),
        ("NLL after scaling", "nll", number),
        ("ECE after scaling", "ece", number),
    )
    notes = (note for title, own in calibrated.items() if own for note in _on_promises(title or THIS, own))
    return Table(table.header, table.rows, " ".join(notes)) if table.rows else None


def _on_promises(model: str, own: Document) -> Iterator[str]:
    if own["on_calibration_data"]:
        yield f"{model} was calibrated on some or all of these images, so they cannot test its promises."
    if own["risk_interval"] and own["promised_risk"] and own["risk_interval"][0] > own["promised_risk"]:
        yield f"{model} clearly exceeds its promised risk here. Calibrate it on images like these."
    if own["coverage_interval"][1] < own["least_coverage"]:
        yield f"{model} clearly misses its promised coverage here."
    if own["unknown_interval"] and own["unknown_interval"][0] > own["most_unknown"]:
        yield f"{model} clearly turns away more than it promised here. Calibrate it on images like these."


def accepted_by_risk(calibration: Document) -> Table | None:
    """Of a predictor's record."""
    rows = calibration["accepted_by_risk"]
    risks, shares = [f"{100 * row['risk']:g}%" for row in rows], [f"{row['accepted']:.0%}" for row in rows]
    return Table(["At a risk of", *risks], [["It would accept", *shares]]) if rows else None


def novelty(columns: Columns) -> Table | None:
    results = {title: each["novelty"] for title, each in columns.items() if "novelty" in each}
    if not results:
        return None
    return _by_model(
        counted(next(iter(results.values()))["images"], "novel image"),
        results,
        ("AUROC", "auroc", number),
        ("Known images flagged at 95% recall", "fpr_at_95_recall", percent),
        ("Novel images turned away as unknown", "unknown", percent),
        ("Novel images accepted", "accepted", percent),
        ("Score", "score", str),
    )


def per_class(document: Document, most: int | None = None) -> Table:
    """From the weakest. A class that neither the labels nor the model name is left out."""
    classes = document["per_class"]
    key = next(key for key in _WEAKNESS if key in classes[0])
    present = [row for row in classes if row[key] is not None]
    ranked = sorted(present, key=lambda row: (_WEAKNESS[key] * row[key], -row.get("support", inf)))
    keys = [name for name in classes[0] if name != "name"]
    rows = [[visible(row["name"]), *(number(row[name]) for name in keys)] for row in ranked[:most]]
    notes = [f"The {len(rows)} weakest of {len(present):,}."] * (len(rows) < len(present))
    if absent := len(classes) - len(present):
        notes.append(f"Neither in the labels nor predicted: {absent:,} more.")
    unit = {"regression": "Output", "multilabel": "Tag"}.get(document["task"], "Class")
    return Table([unit, *(TITLES[name] for name in keys)], rows, " ".join(notes))


def confused_pairs(document: Document) -> Counter[tuple[str, str]]:
    """How often each label was taken for each other class."""
    matrix = document.get("confusion_matrix", {})
    cells = ((label, guess, count) for label, row in matrix.items() for guess, count in row.items())
    return Counter({(label, guess): count for label, guess, count in cells if label != guess})


def confusions(document: Document, most: int) -> Table | None:
    rows = []
    for (label, guess), count in confused_pairs(document).most_common(most):
        share = count / sum(document["confusion_matrix"][label].values())
        rows.append([visible(label), visible(guess), number(count), percent(share)])
    return Table(["Label", "Taken for", "Images", "Of the label"], rows, text_columns=2) if rows else None


def mistakes(document: Document, most: int | None = None) -> Table | None:
    if not (worst := document["mistakes"][:most]):
        return None
    header = [TITLES[key] for key in worst[0]]
    text_columns = 3 if "label" in worst[0] and document["task"] != "regression" else 1
    return Table(header, [[_cell(value) for value in row.values()] for row in worst], "", text_columns)


def title_of_mistakes(document: Document) -> str:
    if document["task"] == "regression":
        return "Largest errors"
    return "Worst masks" if "dice" in document else "Most confident mistakes"


def _by_model(title: str, columns: Columns, *lines: tuple[str, str, Callable[[Any], str]]) -> Table:
    """A row for each (label, key, way to write the value) that any model has a value for."""
    rows = [
        [label, *("-" if each.get(key) is None else write(each[key]) for each in columns.values())]
        for label, key, write in lines
        if any(each.get(key) is not None for each in columns.values())
    ]
    return Table([title, *columns], rows)


def _range(ends: Sequence[float]) -> str:
    return " to ".join(map(percent, ends))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return visible(value) if isinstance(value, str) else number(value)
