"""Plain, branched and a deep ensemble, on real photos."""

from collections.abc import Iterator

from benchmarks import record
from benchmarks.accuracy import engine_time
from benchmarks.accuracy.results import RESULTS
from benchmarks.accuracy.studies import BRANCHED, DEEP, PLAIN, STUDIES, Setting, Study
from benchmarks.report.pages import SETS, measured_on, score, table, titled
from branchify.metrics.evaluation import headline

QUESTIONS = {
    "paper": "From scratch",
    "trials": "From scratch",
    "strong": "From scratch, strong augmentation",
    "finetune": "Fine-tuning",
    "masks": "Segmentation",
}


def _rows_of(study: Study, kind: str, **label: str) -> list[record.Row]:
    return record.matching(record.read(RESULTS), {"study": study.name, "kind": kind, **label})


def _finished() -> Iterator[tuple[str, Study]]:
    for question, title in QUESTIONS.items():
        for study in STUDIES:
            if study.question == question and _rows_of(study, "test"):
                yield f"{title}: {SETS[study.data]}, {study.keywords['epochs']} epochs", study


def _gaps(row: record.Row) -> list[str]:
    """Bold where the interval leaves out zero."""
    texts = []
    for key, scale, digits in (("main", 100, 1), ("nll", 1, 3)):
        middle, low, high = (f"{scale * value:+.{digits}f}" for value in row[key])
        is_clear = row[key][1] > 0 or row[key][2] < 0
        texts.append(f"{f'**{middle}**' if is_clear else middle} ({low} to {high})")
    return texts


def scores() -> str:
    def line(study: Study, arm: str) -> list[str]:
        runs = _rows_of(study, "test", arm=arm)
        mains = ["accuracy"] if "accuracy" in runs[0] else ["dice", "image_dice"]
        main = " / ".join(score(runs, key) for key in mains)
        times = record.matching(record.read(engine_time.RESULTS), {"study": study.name, "arm": arm})
        time = "1" if arm == PLAIN else " / ".join(f"{row['ratio']:.2f}" for row in times)
        return [arm, main, score(runs, "nll"), score(runs, "accepted"), time]

    groups = {title: [line(study, arm) for arm in (PLAIN, BRANCHED, DEEP)] for title, study in _finished()}
    header = ["Study", "Model", "Accuracy or Dice", "NLL", "Accepted", "Time, batch 1 / 16"]
    return f"{table(header, titled(groups))}\n\nMeasured with {measured_on(engine_time.RESULTS)}."


def _compared(kind: str, what: str) -> str:
    groups = {
        title: [[row["arm"], row["against"], *_gaps(row)] for row in _rows_of(study, kind)]
        for title, study in _finished()
    }
    return table(["Study", what, "Against", "Points", "NLL"], titled(groups))


def differences() -> str:
    return _compared("difference", "Model")


def trials() -> str:
    return _compared("trial", "Trial")


def tuning() -> str:
    """Bold is what each side chose."""

    def cell(study: Study, arm: str, setting: Setting) -> str:
        (row,) = record.matching(_rows_of(study, "tuning", arm=arm), setting._asdict())
        text = score([row], headline(row)) if "nll" in row else "diverged"
        return f"**{text}**" if record.find(_rows_of(study, "test", arm=arm), setting._asdict()) else text

    def line(study: Study, setting: Setting) -> list[str]:
        return [
            *(f"{value:g}" for value in setting),
            *(cell(study, arm, setting) for arm in (PLAIN, BRANCHED)),
        ]

    groups = {title: [line(study, setting) for setting in study.settings] for title, study in _finished()}
    return table(["Study", "Rate", "Decay", "Plain", "Branched"], titled(groups))
