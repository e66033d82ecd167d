"""The jobs of a study, and which of them can start. A finished job leaves a file with its outcome."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.accuracy.studies import ARMS, DEEP, PLAIN, SEEDS, Arm, Setting, Study
from branchify._utils.atomic import write_atomically

Outcome = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """One run of `train`. A deep ensemble's only scores its `members`, and a taught one learns from them."""

    study: Study
    arm: Arm
    setting: Setting
    seed: int = SEEDS[0]
    members: tuple["Job", ...] = ()

    @property
    def name(self) -> str:
        return f"{self.study.name} {self.arm.name} {self.setting.lr} {self.setting.weight_decay} {self.seed}"


class Work:
    """The folder with the runs and their outcomes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._outcomes: dict[str, Outcome] = {}
        (path / "outcomes").mkdir(parents=True, exist_ok=True)

    def run_of(self, job: Job) -> Path:
        return self.path / "runs" / job.name

    def outcome(self, job: Job) -> Outcome:
        if job.name not in self._outcomes:
            self._outcomes[job.name] = json.loads(self._file_of(job).read_text())
        return self._outcomes[job.name]

    def keep(self, job: Job, outcome: Outcome) -> None:
        write_atomically(self._file_of(job), json.dumps(outcome).encode())

    def has_done(self, *jobs: Job) -> bool:
        return all(self._file_of(job).exists() for job in jobs)

    def _file_of(self, job: Job) -> Path:
        return self.path / "outcomes" / f"{job.name}.json"


def tuning(study: Study, arm: Arm) -> list[Job]:
    return [Job(study, arm, setting) for setting in study.settings]


def chosen(study: Study, arm_name: str, work: Work) -> Setting | None:
    """The best on validation images. None until all have been tried."""
    jobs = tuning(study, Arm(arm_name, arm_name))
    return min(jobs, key=lambda job: work.outcome(job)["rank"]).setting if work.has_done(*jobs) else None


def seeds(study: Study, arm: Arm, work: Work) -> list[Job]:
    """None, while the arm waits for its setting or its teacher."""
    setting = chosen(study, arm.base, work)
    members = _finished_plain(study, work) if arm.is_taught else ()
    if setting is None or (arm.is_taught and not members):
        return []
    return [Job(study, arm, setting, seed, members) for seed in SEEDS]


def deep_ensemble(study: Study, work: Work) -> list[Job]:
    members = _finished_plain(study, work)
    return [Job(study, Arm(DEEP, PLAIN), members[0].setting, members=members)] if members else []


def _finished_plain(study: Study, work: Work) -> tuple[Job, ...]:
    jobs = seeds(study, Arm(PLAIN, PLAIN), work)
    return tuple(jobs) if work.has_done(*jobs) else ()


def ready(studies: Sequence[Study], work: Work) -> Iterator[Job]:
    """Those that can start now, the most important first. The trials come after all the questions."""

    def wanted() -> Iterator[Job]:
        for study in studies:
            for arm in ARMS:
                yield from tuning(study, arm) + seeds(study, arm, work)[1:]
            yield from deep_ensemble(study, work)
        for study in studies:
            for arm in study.trials:
                yield from seeds(study, arm, work)

    return (job for job in wanted() if not work.has_done(job))
