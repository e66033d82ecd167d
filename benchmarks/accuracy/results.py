"""From the outcomes to the rows of the result file. A study has none until its three models are scored."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import record
from benchmarks.accuracy import jobs
from benchmarks.accuracy.differences import difference
from benchmarks.accuracy.jobs import Job, Work
from benchmarks.accuracy.studies import ARMS, BRANCHED, DEEP, PLAIN, Study

RESULTS = record.RESULTS / "accuracy.json"
_PAIRS = ((BRANCHED, PLAIN), (BRANCHED, DEEP), (DEEP, PLAIN))


def write(studies: Sequence[Study], work: Work, file: Path) -> None:
    """The file keeps its rows of the studies that `work` has not finished."""
    new = [record.rounded({"study": study.name} | row) for study in studies for row in rows_of(study, work)]
    old = record.read(file) if file.exists() else []
    if finished := {row["study"] for row in new}:
        record.write(file, {}, [row for row in old if row["study"] not in finished] + new)


def rows_of(study: Study, work: Work) -> Iterator[record.Row]:
    arms = {arm.name: jobs.seeds(study, arm, work) for arm in ARMS} | {DEEP: jobs.deep_ensemble(study, work)}
    if not all(_are_scored(runs, work) for runs in arms.values()):
        return
    for arm in ARMS:
        yield from (_scores("tuning", job, "val", work) for job in jobs.tuning(study, arm))
    for runs in arms.values():
        yield from (_scores("test", job, "test", work) for job in runs)
    for own, other in _PAIRS:
        yield _compared("difference", arms[own], arms[other], "test", work)
    for arm in study.trials:
        if _are_scored(runs := jobs.seeds(study, arm, work), work):
            yield _compared("trial", runs, arms[arm.base], "val", work)


def _are_scored(runs: list[Job], work: Work) -> bool:
    return bool(runs) and work.has_done(*runs) and all("test" in work.outcome(job) for job in runs)


def _scores(kind: str, job: Job, split: str, work: Work) -> record.Row:
    """A run that diverged has none."""
    outcome = work.outcome(job)
    label = {"kind": kind, "arm": job.arm.name, **job.setting._asdict(), "seed": job.seed}
    facts = {key: outcome[key] for key in ("split", "macs_ratio", "environment") if key in outcome}
    return label | outcome.get(split, {}).get("scores", {}) | facts


def _compared(kind: str, own: list[Job], other: list[Job], split: str, work: Work) -> record.Row:
    def by_image(runs: list[Job], score: str) -> list[list[float]]:
        return [work.outcome(job)[split]["images"][score] for job in runs]

    return {
        "kind": kind,
        "arm": own[0].arm.name,
        "against": other[0].arm.name,
        "images": len(by_image(own, "main")[0]),
        **{score: difference(by_image(own, score), by_image(other, score)) for score in ("main", "nll")},
        "environment": work.outcome(own[0])["environment"],
    }
