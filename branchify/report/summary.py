"""An evaluation as text for the terminal."""

from collections.abc import Iterator

from branchify.decide.calibrate import next_provable_risk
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


def promises_in_words(calibration: tables.Document) -> str:
    """Of a predictor's record."""
    return "\n".join([*promises(calibration), "", str(tables.accepted_by_risk(calibration))])


def why_nothing_is_accepted(calibration: tables.Document) -> str:
    if calibration["accepted"] or not calibration["risk"]:
        return ""
    row = next_provable_risk(calibration)
    instead = f" A risk of {100 * row['risk']:g}% would accept {row['accepted']:.0%}." if row else ""
    return f"It accepts no image, since these do not prove a risk of {100 * calibration['risk']:g}%.{instead}"


def promises(calibration: tables.Document) -> Iterator[str]:
    if refusal := why_nothing_is_accepted(calibration):
        yield refusal
    elif risk := calibration["risk"]:
        yield (
            f"It accepts {calibration['accepted']:.0%} of its calibration images. With 95% confidence, "
            f"at most {100 * risk:g}% of what it accepts is wrong."
        )
    if share := calibration["turn_away"]:
        yield (
            f"It turns away the most unusual images as unknown, which costs up to {share:.1%} of known ones. "
            "To see how well that tells other things apart, give evaluate some as novel images."
        )
    else:
        yield "It turns no image away as unknown. That takes more images, and a share to turn away."
    if coverage := calibration["coverage"]:
        yield (
            f"Its sets have {calibration['set_size']:.1f} classes on average, and hold the true one for "
            f"{100 * coverage:g}% of images{' in each class' * calibration['per_class']}."
        )
    yield "The promises are for new images from the same source."
