"""The GPU suite, end to end on a CPU at toy size."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from benchmarks import gpu_suite, record

ROOT = Path(__file__).parents[2]
TOY = {"device": "cpu", "batch": 2, "side": 8, "seconds": 0}
TASKS = {("eager", 1), ("optimized", 1), ("eager", 2), ("optimized", 2), ("training step", 2)}


def test_a_model_is_timed_only_once_the_machine_is_quiet():
    said = []
    line = SimpleNamespace(add=said.append, wait_for_quiet=partial(said.append, "quiet"))
    gpu_suite.time_model("tests.support:small_net", False, line, **TOY)
    assert said[0] == "quiet" and {(row["task"], row["batch"]) for row in said[1:]} == TASKS


def test_a_job_that_runs_out_of_time_is_stopped_and_fails_the_suite(tmp_path):
    out = tmp_path / "gpu.json"
    with pytest.raises(typer.Exit):
        gpu_suite.main(out, models="resnet18", compiled="", minutes=0.005, tests=tmp_path, **TOY)
    assert [row["status"] for row in record.read(out)] == ["out of time"]


@pytest.mark.zoo
def test_a_failed_job_costs_no_other_and_what_passed_is_not_run_again(tmp_path):
    (tmp_path / "test_toy.py").write_text(
        "import pathlib, pytest\n"
        f"pytestmark = pytest.mark.cuda  # needs {'cuda'.upper()}\n"
        "mark = pathlib.Path(__file__).with_name('mark')\n"
        "def test_only_the_second_time(): assert mark.exists()\n"
        "def test_only_the_first_time(): mark.touch(exist_ok=False)\n"
    )
    toy, out, tests = "tests.support:small_net", tmp_path / "gpu.json", f"{tmp_path.name}/test_toy.py"
    with pytest.raises(typer.Exit):
        gpu_suite.main(out, models=f"no_such_model,{toy}", compiled="", tests=tmp_path, **TOY)
    rows = record.read(out)
    statuses = {row["job"]: row["status"] for row in rows if "status" in row}
    assert statuses == {tests: "failed", "no_such_model": "failed", toy: "done"}
    assert {(row["task"], row["batch"]) for row in rows if "ratio" in row} == TASKS

    gpu_suite.main(out, models=toy, compiled="", tests=tmp_path, **TOY)
    assert record.matching(record.read(out), {"job": toy}) == record.matching(rows, {"job": toy})
    assert [row["outcome"] for row in record.read(out) if "test" in row] == ["passed", "passed"]


@pytest.mark.zoo
def test_both_commands_start_without_ptflops():
    code = "import sys; sys.modules['ptflops'] = None; import benchmarks.gpu_suite, benchmarks.table1"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
