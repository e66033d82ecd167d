import pytest
import torch
import typer

from benchmarks import record
from benchmarks.speed import __main__ as speed
from benchmarks.speed import questions
from benchmarks.speed.networks import CASES, Case


def test_the_interval_of_nine_turns_leaves_out_the_two_extremes():
    found = questions.compared([2 * ratio for ratio in (9, 1, 2, 3, 4, 5, 6, 7, 8)], [2] * 9)
    assert (found["low"], found["ratio"], found["high"]) == (2, 5, 8)


@pytest.mark.zoo
def test_it_resumes_only_on_the_machine_it_started_on(tmp_path, monkeypatch):
    def measure(*asked):
        monkeypatch.setattr(speed, "JOBS", [(question, "tiny") for question in asked])
        speed.time(tmp_path, tmp_path / "speed.json", threads=torch.get_num_threads())
        return record.read(tmp_path / "speed.json")

    monkeypatch.setattr(questions, "SECONDS", 0)
    monkeypatch.setitem(CASES, "tiny", Case("tests.support:small_net", (3, 16, 16)))
    first = measure("onnxruntime")
    assert [(row["batch"], row["split"]) for row in first] == [(1, "stage2"), (16, "stage2")]

    with monkeypatch.context() as elsewhere, pytest.raises(typer.BadParameter, match="with hardware"):
        elsewhere.setattr(record, "processor", lambda: "another")
        measure("onnxruntime", "openvino")

    both = measure("onnxruntime", "openvino")
    assert both[:2] == first and [row["question"] for row in both[2:]] == ["openvino"] * 2
