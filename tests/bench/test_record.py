from benchmarks import record
from benchmarks.report.pages import measured_on


def test_a_row_keeps_the_machine_and_commit_that_measured_it(tmp_path):
    file = tmp_path / "results.json"
    first, second = {"commit": "aaa", "hardware": "old"}, {"commit": "bbb", "hardware": "new"}
    record.write(file, first, [{"seed": 0}])
    record.write(file, second, [*record.read(file), {"seed": 1}])
    assert record.read(file) == [{"seed": 0, "environment": first}, {"seed": 1, "environment": second}]
    assert measured_on(file) == "old and new"


def test_a_machine_without_git_still_gets_its_results(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "commit" not in record.environment() and "torch" in record.environment()
