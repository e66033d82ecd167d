"""All that needs a GPU in one command: the CUDA tests, then the time of inference and of training.

It needs no network, saves each result as it comes, and stops in time. Run again, it does what is left.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from time import monotonic

import pytest
import torch
import typer

import branchify
from benchmarks import record
from benchmarks.speed.networks import CASES, like_trained
from branchify._utils.introspect import default_input_size
from branchify.workflows.bench.side_by_side import describe_device, measure
from branchify.zoo.by_name import build_for_timing

TESTS = Path(__file__).parents[1] / "tests"
MODELS = ",".join(case.spec for case in CASES.values())
COMPILED = "timm:resnet18,timm:resnet50"
_SHARE_TO_PREPARE = 0.7  # of the time, at most
_READY = "ready"


@dataclass(eq=False)
class Line:
    """From a job's process to the suite."""

    connection: Connection

    def add(self, row: record.Row) -> None:
        self.connection.send(row)

    def wait_for_quiet(self) -> None:
        """Returns when no other job is using the machine."""
        self.connection.send(_READY)
        self.connection.recv()


Job = Callable[[Line], None]


class Results:
    def __init__(self, file: Path) -> None:
        self.file, self.about = file, record.environment()
        self.rows = record.read(file) if file.exists() else []

    def add(self, job: str, row: record.Row) -> None:
        self.rows.append(record.rounded({"job": job} | row))
        record.write(self.file, self.about, self.rows)

    def restart(self, job: str) -> None:
        """Only the tests that passed are kept."""
        self.rows = [row for row in self.rows if row["job"] != job or row.get("outcome") == "passed"]

    def status(self, job: str) -> str:
        ends = (row["status"] for row in record.matching(self.rows, {"job": job}) if "status" in row)
        return next(ends, "not started")


@dataclass(eq=False)
class _Outcomes:
    """A pytest plugin."""

    line: Line
    passed: set[str]

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid not in self.passed]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.line.add({"test": report.nodeid, "outcome": report.outcome})


def run_tests(file: Path, passed: set[str], line: Line) -> None:
    code = pytest.main(["-q", "--tb=short", "-m", "cuda", str(file)], plugins=[_Outcomes(line, passed)])
    sys.exit(code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED))


def time_model(
    spec: str, compile: bool, line: Line, device: str, batch: int, side: int | None, seconds: float
) -> None:
    place = torch.device(device)
    dtype = torch.float16 if place.type == "cuda" else torch.float32
    torch.manual_seed(0)
    source = build_for_timing(spec, None, None)
    size = (3, side, side) if side else default_input_size(source)
    models = {"source": source, "ensemble": branchify.transform(source, input_size=size)}
    placed = {name: like_trained(model.to(place), size).to(dtype) for name, model in models.items()}
    measurements = measure(placed, size, batch, seconds, train=not compile, engine="torch", compile=compile)
    about = {"device": describe_device(place), "dtype": str(dtype), "input_size": size}
    torch.cuda.empty_cache()
    line.wait_for_quiet()
    for measurement in measurements:
        line.add(measurement.to_dict() | about)


def _in_its_process(job: Job, connection: Connection) -> None:
    torch.set_num_threads(1)
    job(Line(connection))


def run_together(jobs: Mapping[str, Job], results: Results, seconds: float) -> None:
    """The jobs test and prepare at once, and are then timed one by one.

    Each has a process of its own, so that a hang or a CUDA fault costs no other.
    """
    start, context = monotonic(), multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    processes = {}
    for name, job in jobs.items():
        results.restart(name)
        ours, theirs = context.Pipe()
        processes[ours] = context.Process(target=_in_its_process, args=(job, theirs), name=name)
        processes[ours].start()
        theirs.close()

    def follow(busy: set[Connection], deadline: float) -> list[Connection]:
        """Until each has ended or waits for quiet. Gives those that wait."""
        waiting = []
        while busy and (speaking := wait(busy, deadline - monotonic())):
            for connection in speaking:
                process = processes[connection]
                try:
                    message = connection.recv()
                except EOFError:
                    process.join()
                    results.add(process.name, {"status": "failed" if process.exitcode else "done"})
                    busy.remove(connection)
                    continue
                if message == _READY:
                    waiting.append(connection)
                    busy.remove(connection)
                else:
                    results.add(process.name, message)
        for connection in busy:
            processes[connection].kill()
            processes[connection].join()
            results.add(processes[connection].name, {"status": "out of time"})
        return waiting

    for connection in follow(set(processes), start + _SHARE_TO_PREPARE * seconds):
        connection.send("go")
        follow({connection}, start + seconds)


def main(
    out: Path = record.RESULTS / "gpu.json",
    device: str = "cuda",
    models: str = MODELS,
    compiled: str = COMPILED,
    batch: int = 128,
    side: int | None = None,
    seconds: float = 1.5,
    minutes: float = 9,
    tests: Path = TESTS,
    processes: int = os.cpu_count() or 1,
) -> None:
    """Each timing takes --seconds, at the model's own image size or --side.

    The --compiled models are timed with compile=True. Exits with 1 unless every job is done.
    """
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise typer.BadParameter("torch sees no GPU. To try the suite itself, give --device cpu --batch 2.")
    deadline = monotonic() + 60 * minutes
    out.parent.mkdir(parents=True, exist_ok=True)
    results = Results(out)
    passed = {row["test"] for row in record.matching(results.rows, {"outcome": "passed"})}
    # Only these files: others import packages that a GPU machine may lack.
    files = [tests] if tests.is_file() else sorted(tests.rglob("test_*.py"))
    jobs: dict[str, Job] = {
        f"{file.parent.name}/{file.name}": partial(run_tests, file, passed)
        for file in files
        if "needs CUDA" in file.read_text(encoding="utf-8")
    }
    timed = partial(time_model, device=device, batch=batch, side=side, seconds=seconds)
    jobs |= {spec: partial(timed, spec, False) for spec in models.split(",") if spec}
    jobs |= {f"{spec} compiled": partial(timed, spec, True) for spec in compiled.split(",") if spec}

    left = [name for name in jobs if results.status(name) != "done"]
    while left and monotonic() < deadline:
        run_together({name: jobs[name] for name in left[:processes]}, results, deadline - monotonic())
        left = left[processes:]
    print(*(f"{name}: {results.status(name)}" for name in jobs), f"The results are in {out}.", sep="\n")
    if any(results.status(name) != "done" for name in jobs):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
