"""Train and score every study, the most important first. A second call goes on where the first stopped."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from pathlib import Path

import typer

from benchmarks.accuracy import jobs, results
from benchmarks.accuracy.folders import folder_of
from benchmarks.accuracy.jobs import Job, Work
from benchmarks.accuracy.pool import work_through
from benchmarks.accuracy.studies import STUDIES, Study
from benchmarks.accuracy.training import perform, prepare_process


def run(studies: Sequence[Study], data: Path, work: Work, out: Path, processes: int, seconds: float) -> bool:
    """Whether every study is finished."""

    def ready() -> Iterator[tuple[Job, Callable[[], None]]]:
        for job in jobs.ready([study for study in studies if (data / study.data).exists()], work):
            yield job, partial(perform, job, folder_of(job.study.data, data, work.path), Work(work.path))

    for _ in work_through(ready, prepare_process, processes, seconds):
        results.write(studies, work, out)
    results.write(studies, work, out)
    return not any(jobs.ready(studies, work))


def main(
    data: Path,
    work: Path,
    only: list[str] | None = None,
    processes: int = os.cpu_count() or 1,
    minutes: float = inf,
    out: Path = results.RESULTS,
) -> None:
    """DATA holds clothing/, trashnet/ and camvid/. WORK keeps the runs. --only picks studies by name."""
    studies = [study for study in STUDIES if any(part in study.name for part in only or [""])]
    if not studies:
        raise typer.BadParameter(f"The studies are {', '.join(study.name for study in STUDIES)}.")
    if not run(studies, data, Work(work), out, processes, 60 * minutes):
        missing = sorted({study.data for study in studies if not (data / study.data).exists()})
        print(f"{data} lacks {', '.join(missing)}." if missing else "Not finished. Call again to go on.")
        raise typer.Exit(1)
    print("Finished.")


if __name__ == "__main__":
    typer.run(main)
