"""All that needs a GPU in one command: the CUDA tests, then the time of inference and of training.

It needs no network, saves each result as it comes, and stops in time. Run again, it does what is left.
"""

import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic

import pytest
import torch
import typer

import branchify
from benchmarks import record
from benchmarks.speed.networks import CASES
from branchify._utils.introspect import default_input_size
from branchify.workflows.bench import describe_device, measure
from branchify.zoo.by_name import build_for_timing

TESTS = Path(__file__).parents[1] / "tests"
MODELS = ",".join(case.spec for case in CASES.values())
_SHARE_FOR_TESTS = 0.4  # of the time, at most


@dataclass(frozen=True)
class Log:
    """The rows of one job in the results file."""

    file: Path
    job: str

    def _all(self) -> list[record.Row]:
        return record.read(self.file) if self.file.exists() else []

    def add(self, row: record.Row) -> None:
        record.write(self.file, record.environment(), [*self._all(), record.rounded({"job": self.job} | row)])

    def clear(self) -> None:
        record.write(self.file, {}, [row for row in self._all() if row["job"] != self.job])

    def is_done(self) -> bool:
        return record.find(self._all(), {"job": self.job, "status": "done"}) is not None


@dataclass(eq=False)
class _Outcomes:
    """A pytest plugin."""

    log: Log

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            detail = {"error": report.longreprtext[-2000:]} if report.failed else {}
            self.log.add({"test": report.nodeid, "outcome": report.outcome} | detail)


def run_tests(tests: Path, log: Log) -> None:
    # Only these files: others import packages that a GPU machine may lack.
    files = [tests] if tests.is_file() else sorted(tests.rglob("test_*.py"))
    with_cuda = [str(file) for file in files if "cuda" in file.read_text(encoding="utf-8")]
    sys.exit(pytest.main(["-q", "-m", "cuda", *with_cuda], plugins=[_Outcomes(log)]))


def time_model(spec: str, device: str, batch: int, side: int | None, seconds: float, log: Log) -> None:
    place = torch.device(device)
    dtype = torch.float16 if place.type == "cuda" else torch.float32
    torch.backends.cudnn.benchmark = place.type == "cuda"
    torch.manual_seed(0)
    source = build_for_timing(spec, None, None)
    size = (3, side, side) if side else default_input_size(source)
    models = {"source": source, "ensemble": branchify.transform(source, input_size=size)}
    about = {"device": describe_device(place), "dtype": str(dtype), "input_size": size}
    placed = {name: model.to(place, dtype) for name, model in models.items()}
    for measurement in measure(placed, size, batch, seconds, train=True, engine="torch"):
        log.add(measurement.to_dict() | about)
        times = f"{measurement.ratio.median:.2f}x the source's time"
        print(f"{spec}, {measurement.task}, batch {measurement.batch}: {times}", flush=True)


def run_apart(job: Callable[[], None], seconds: float) -> str:
    """In a process of its own, so that a hang or a CUDA fault costs no other job."""
    process = multiprocessing.get_context("spawn").Process(target=job)  # CUDA does not survive a fork
    process.start()
    process.join(seconds)
    if process.is_alive():
        process.kill()
        process.join()
        return "out of time"
    return "failed" if process.exitcode else "done"


def main(
    out: Path = record.RESULTS / "gpu.json",
    device: str = "cuda",
    models: str = MODELS,
    batch: int = 128,
    side: int | None = None,
    seconds: float = 2,
    minutes: float = 9,
    tests: Path = TESTS,
) -> None:
    """Each timing takes --seconds, at the model's own image size or --side. Exits with 1 if a job fails."""
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise typer.BadParameter("torch sees no GPU. To try the suite itself, give --device cpu --batch 2.")
    deadline, statuses = monotonic() + 60 * minutes, {}
    jobs = {"tests": partial(run_tests, tests)}
    jobs |= {spec: partial(time_model, spec, device, batch, side, seconds) for spec in models.split(",")}
    out.parent.mkdir(parents=True, exist_ok=True)
    for name, job in jobs.items():
        log, left = Log(out, name), deadline - monotonic()
        if log.is_done() or left <= 0:
            statuses[name] = "done" if log.is_done() else "not started"
            continue
        log.clear()
        statuses[name] = run_apart(partial(job, log), left * (_SHARE_FOR_TESTS if name == "tests" else 1))
        log.add({"status": statuses[name]})
    print(*(f"{name}: {status}" for name, status in statuses.items()), f"The results are in {out}.", sep="\n")
    if "failed" in statuses.values():
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
