import pytest
import typer

from benchmarks import record, speed
from benchmarks.contenders import CASES, Case


def test_it_resumes_only_on_the_machine_it_started_on(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "SECONDS", 0.01)
    for name in ("first", "second"):
        monkeypatch.setitem(CASES, name, Case("tests.support:small_net", "dense", (3, 16, 16)))
    file = speed.results_file("cpu", "training", tmp_path)
    speed.main(runtimes="training", models="first", out=tmp_path)
    first = record.read(file)
    assert [row["arm"] for row in first] == ["source", "ensemble"]

    with monkeypatch.context() as elsewhere, pytest.raises(typer.BadParameter, match="with hardware"):
        elsewhere.setattr(record, "processor", lambda: "another")
        speed.main(runtimes="training", models="first,second", out=tmp_path)
    assert record.read(file) == first

    speed.main(runtimes="training", models="first,second", out=tmp_path)
    assert record.read(file)[:2] == first
    assert [row["model"] for row in record.read(file)[2:]] == ["second", "second"]
