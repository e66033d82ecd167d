"""Plain, branched and a deep ensemble, on real photos."""

from pathlib import Path

from benchmarks import record
from benchmarks.accuracy import engine_time
from benchmarks.accuracy.results import RESULTS
from benchmarks.accuracy.studies import BRANCHED, DEEP, PLAIN, STUDIES, Setting, Study
from benchmarks.report.pages import measured_on, score, table
from branchify.metrics.evaluation import headline
from branchify.metrics.wording import TITLES


def rows_of(study: Study, kind: str, **label: str) -> list[record.Row]:
    return record.matching(_read(RESULTS), {"study": study.name, "kind": kind, **label})


def _read(file: Path) -> list[record.Row]:
    return record.read(file) if file.exists() else []


def _gaps(row: record.Row) -> list[str]:
    """Bold where the interval leaves out zero."""
    texts = []
    for key, scale, digits in (("main", 100, 1), ("nll", 1, 3)):
        middle, low, high = (f"{scale * value:+.{digits}f}" for value in row[key])
        is_clear = row[key][1] > 0 or row[key][2] < 0
        texts.append(f"{f'**{middle}**' if is_clear else middle} ({low} to {high})")
    return texts


def _scores(study: Study) -> str:
    lines = []
    for arm in (PLAIN, BRANCHED, DEEP):
        runs = rows_of(study, "test", arm=arm)
        main = "accuracy" if "accuracy" in runs[0] else "image_dice"
        times = record.matching(_read(engine_time.RESULTS), {"study": study.name, "arm": arm})
        time = "1" if arm == PLAIN else " / ".join(f"{row['ratio']:.2f}" for row in times)
        lines.append([arm, *(score(runs, key) for key in (main, "nll", "accepted")), time])
    accepted = f"Accepted at {study.risk:.0%} risk, in hindsight"
    return table(["On test images", TITLES[main], "NLL", accepted, "Time, batch 1 / 16"], lines)


def _differences(study: Study, kind: str, title: str) -> str:
    lines = [[row["arm"], row["against"], *_gaps(row)] for row in rows_of(study, kind)]
    return table([title, "Against", "Points", "NLL"], lines) if lines else ""


def _tuning(study: Study) -> str:
    """Bold is what each side chose."""

    def cell(arm: str, setting: Setting) -> str:
        (row,) = record.matching(rows_of(study, "tuning", arm=arm), setting._asdict())
        text = score([row], headline(row)) if "nll" in row else "diverged"
        return f"**{text}**" if record.find(rows_of(study, "test", arm=arm), setting._asdict()) else text

    header = ["Rate and decay, on validation", *(f"{lr:g}, {decay:g}" for lr, decay in study.settings)]
    return table(header, [[arm, *(cell(arm, each) for each in study.settings)] for arm in (PLAIN, BRANCHED)])


def studies() -> str:
    """A section for each that is finished."""
    parts = []
    for study in STUDIES:
        if runs := rows_of(study, "test"):
            parts += [
                f"### `{study.name}`",
                _scores(study),
                _differences(study, "difference", "On test images"),
                _tuning(study),
                _differences(study, "trial", "Trial, on validation"),
                f"Trained with {measured_on(runs)}.",
            ]
    if times := _read(engine_time.RESULTS):
        parts.append(f"Timed with {measured_on(times)}.")
    return "\n\n".join(filter(None, parts)) or "No study has been run to its end yet."
