"""Plain, branched and a deep ensemble, on real photos."""

from benchmarks import record
from benchmarks.accuracy import engine_time
from benchmarks.accuracy.results import RESULTS
from benchmarks.accuracy.studies import BRANCHED, DEEP, PLAIN, STUDIES, Study
from benchmarks.report.pages import measured_on, score, table

NAMES = {"clothing": "Clothing", "trashnet": "TrashNet", "camvid": "CamVid"}


def rows_of(study: Study, kind: str, **label: str) -> list[record.Row]:
    return record.matching(record.read(RESULTS), {"study": study.name, "kind": kind, **label})


def finished(question: str | None = None) -> list[Study]:
    return [study for study in STUDIES if question in (None, study.question) and rows_of(study, "test")]


def _gaps(row: record.Row) -> list[str]:
    """Bold where the interval leaves out zero."""
    texts = []
    for key, scale, digits in (("main", 100, 1), ("nll", 1, 3)):
        middle, low, high = (f"{scale * value:+.{digits}f}" for value in row[key])
        is_clear = row[key][1] > 0 or row[key][2] < 0
        texts.append(f"{f'**{middle}**' if is_clear else middle} ({low} to {high})")
    return texts


def _time(study: Study, arm: str) -> str:
    if arm == PLAIN:
        return "1"
    rows = record.matching(record.read(engine_time.RESULTS), {"study": study.name, "arm": arm})
    return " / ".join(f"{row['ratio']:.2f}" for row in rows)


def _answer(question: str, main: str = "accuracy") -> str:
    """Each model's scores on the test images, and then their differences."""
    scores, differences = [], []
    for study in finished(question):
        for arm in (PLAIN, BRANCHED, DEEP):
            runs = rows_of(study, "test", arm=arm)
            figures = (score(runs, key) for key in (main, "nll", "accepted"))
            scores.append([NAMES[study.data], arm.capitalize(), *figures, _time(study, arm)])
        differences += [
            [NAMES[study.data], f"{row['arm']} less {row['against']}".capitalize(), *_gaps(row)]
            for row in rows_of(study, "difference")
        ]
    title = "Accuracy" if main == "accuracy" else "Dice"
    accepted = f"Accepted at {finished(question)[0].risk:.0%} risk"
    return "\n\n".join(
        [
            table(["Data", "Model", title, "NLL", accepted, "Time, batch 1 / 16"], scores),
            table(["Data", "Difference", f"{title}, points", "NLL"], differences),
        ]
    )


def quick() -> str:
    return _answer("quick")


def paper() -> str:
    return _answer("paper")


def strong() -> str:
    return _answer("strong")


def finetune() -> str:
    return _answer("finetune")


def masks() -> str:
    return _answer("masks", "image_dice")


def tuning() -> str:
    lines = []
    for study in finished():
        for setting in study.settings:
            cells = []
            for arm in (PLAIN, BRANCHED):
                (row,) = record.matching(rows_of(study, "tuning", arm=arm), setting._asdict())
                main = next((key for key in ("accuracy", "dice") if key in row), None)
                text = f"{score([row], main)} / {score([row], 'nll')}" if main else "diverged"
                is_chosen = record.find(rows_of(study, "test", arm=arm), setting._asdict())
                cells.append(f"**{text}**" if is_chosen else text)
            lines.append([f"`{study.name}`", *(f"{value:g}" for value in setting), *cells])
    return table(["Study", "Rate", "Weight decay", "Plain", "Branched"], lines)


def trials() -> str:
    lines = [
        [f"`{study.name}`", row["arm"], row["against"], *_gaps(row)]
        for study in finished()
        for row in rows_of(study, "trial")
    ]
    return table(["Study", "Trial", "Against", "Accuracy or Dice, points", "NLL"], lines)


def machines() -> str:
    return f"Trained with {measured_on(RESULTS)}.\nTimed with {measured_on(engine_time.RESULTS)}."
