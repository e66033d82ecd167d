"""The GPU suite, end to end on a CPU at toy size."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import typer

from benchmarks import gpu_suite, record
from branchify import BranchifyError
from tests.support import with_quick

ROOT = Path(__file__).parents[2]


def run_here(job, seconds):
    """Saves each job the import of torch."""
    try:
        job()
    except SystemExit as end:
        return "failed" if end.code else "done"
    except BranchifyError:
        return "failed"
    return "done"


@pytest.mark.parametrize("run", with_quick([run_here, gpu_suite.run_apart], run_here))
def test_it_tests_then_times_and_a_failed_job_costs_no_other(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gpu_suite, "run_apart", run)
    toy, out = "tests.support:small_net", tmp_path / "gpu.json"
    options = {
        "device": "cpu",
        "batch": 2,
        "side": 8,
        "seconds": 0,
        "tests": ROOT / "tests/bench/test_speed.py",
    }
    with pytest.raises(typer.Exit):
        gpu_suite.main(out, models=f"no_such_model,{toy}", **options)
    rows = record.read(out)
    statuses = {row["job"]: row["status"] for row in rows if "status" in row}
    assert statuses == {"tests": "done", "no_such_model": "failed", toy: "done"}
    assert [row["test"].rpartition("[")[2] for row in rows if "test" in row] == ["cuda]"]
    timed = {(row["task"], row["batch"]) for row in rows if "ratio" in row}
    assert timed == {("eager", 1), ("optimized", 1), ("eager", 2), ("optimized", 2), ("training step", 2)}

    gpu_suite.main(out, models=f"{toy},resnet18", minutes=0, **options)
    assert "resnet18: not started" in capsys.readouterr().out
    assert record.read(out) == rows


def test_a_job_that_hangs_is_stopped():
    assert gpu_suite.run_apart(partial(time.sleep, 600), seconds=0.1) == "out of time"


@pytest.mark.zoo
def test_both_commands_start_without_ptflops():
    code = "import sys; sys.modules['ptflops'] = None; import benchmarks.gpu_suite, benchmarks.table1"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
